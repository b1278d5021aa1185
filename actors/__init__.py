"""The middle layer: actors, their state machines and the turn loop. Not public API."""
