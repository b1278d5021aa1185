"""Workers on other machines: the host's side, the agent at the far end, and their messages."""
