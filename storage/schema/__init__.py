"""The stored format: events, records, graphs and values, and nothing else."""
