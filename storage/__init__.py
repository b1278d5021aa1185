"""The bottom layer: what is stored, and the store that keeps it. Not public API."""
