"""The operating system's plumbing: forks, wake-ups and framed streams."""
