"""The tests of public behaviour that make sense only for a directory. --on-postgres omits them."""

# By the reason, the starts of their ids.
DIRECTORY_ONLY = {}


def keep_those_for_postgres(config, items):
    """Tests that open no store would only repeat themselves."""
    listed = tuple(f"tests/{start}" for starts in DIRECTORY_ONLY.values() for start in starts)
    kept, dropped = [], []
    for item in items:
        has_store = "postgres" in item.nodeid or "directory" in item.fixturenames
        (kept if has_store and not item.nodeid.startswith(listed) else dropped).append(item)
    config.hook.pytest_deselected(items=dropped)
    items[:] = kept
