"""Background work on the store: deleting, expiring, compacting and backing up."""
