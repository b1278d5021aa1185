"""What runs in a worker process, apart from the step itself."""
