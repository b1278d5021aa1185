"""Identifiers that callers do not supply."""

import os
import time


def new_ids(count: int) -> list[str]:
    """New run ids. They sort by time, so that one commit's ids share pages of the index."""
    stem = f"{time.time_ns() // 1000:014x}{os.urandom(6).hex()}"
    return [f"{stem}{position:06x}" for position in range(count)]


def new_call_id() -> bytes:
    """A random id, by which the engine tells a call that was sent twice from two calls."""
    return os.urandom(12)
