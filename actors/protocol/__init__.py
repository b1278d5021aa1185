"""All that crosses into or out of the engine: calls, tasks, views and errors."""
