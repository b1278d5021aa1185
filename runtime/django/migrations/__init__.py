"""The migrations of the outbox table."""
