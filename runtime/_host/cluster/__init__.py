"""Hosting a store in PostgreSQL: several replicas, of which one at a time is the owner."""
