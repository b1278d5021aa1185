"""Worker processes on this machine, as their pool sees them."""
