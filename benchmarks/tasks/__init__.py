"""What is timed. A task takes a `Trial`, checks every result that it gets, and returns metrics."""
