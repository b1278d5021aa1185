"""The test kit: a system in memory whose clock skips, and a context for calling one step."""
