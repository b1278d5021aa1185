"""Keeps, for a short while, work that the next update of a page can go on from."""

import asyncio
import threading
import time
from collections.abc import Callable, Hashable
from typing import Generic, TypeVar

T = TypeVar("T")

KEPT_FOR = 30.0  # seconds after its last use, so that what a purge erased leaves memory too


class Cache(Generic[T]):
    """The `size` most recently used values. Any thread may use it."""

    def __init__(self, size: int) -> None:
        self._size = size
        self._lock = threading.Lock()
        self._entries: dict[Hashable, tuple[T, float]] = {}
        self._timer: asyncio.TimerHandle | None = None

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        if (made := self.peek(key)) is None:
            made = make()
        with self._lock:
            value, _ = self._entries.pop(key, (made, 0.0))
            self._entries[key] = value, time.monotonic()
            if len(self._entries) > self._size:
                del self._entries[next(iter(self._entries))]
        return value

    def peek(self, key: Hashable) -> T | None:
        entry = self._entries.get(key)
        return None if entry is None else entry[0]

    def expire(self) -> None:
        """Drop what is old, and have the running event loop do so again while anything is left."""
        with self._lock:
            limit = time.monotonic() - KEPT_FOR
            self._entries = {key: kept for key, kept in self._entries.items() if kept[1] > limit}
        if self._timer is not None:
            self._timer.cancel()
        if self._entries:
            self._timer = asyncio.get_running_loop().call_later(KEPT_FOR, self.expire)
