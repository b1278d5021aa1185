"""Showing stored values and explaining stuck runs, for the command line and the dashboard."""
