"""The operating system's plumbing: forks, processes, polling and framed streams."""
