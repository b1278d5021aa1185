"""The pure state machines of a run. Nothing here reads a clock or does I/O."""
