"""Shows stored values without unpickling them, for the command line and the dashboard."""
