"""What actors run on, with no knowledge of workflows: supervision, time and commits."""
