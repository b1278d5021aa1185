"""Owning a directory, and driving its engine."""
