"""Where a host's calls arrive: commands are routed, and queries answered."""
