"""Figures that take many queries to gather, so that a page may have to show them unfinished."""

import threading
import time
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")

PATIENCE = 0.35  # seconds that one request spends on a scan
SLOW = 0.1  # a scan that took longer is not repeated for every request
REST = 10  # times as long as a slow scan took, so that repeating it loads the engine little


class Scan(Generic[T]):
    """Runs a generator that yields its figures so far after each query, and then runs it again."""

    def __init__(self, begin: Callable[[], Iterator[T]]) -> None:
        self._begin = begin
        self._lock = threading.Lock()
        self._running: Iterator[T] | None = None
        self._latest: T
        self._whole: T | None = None
        self._cost = self._ended = 0.0

    def read(self) -> tuple[T, bool, float]:
        """The figures, whether they are whole, and how many seconds ago they were finished."""
        with self._lock:
            began = time.monotonic()
            is_due = self._cost < SLOW or began - self._ended > REST * self._cost
            if self._running is None and is_due:
                self._running, self._cost = self._begin(), 0.0
            if self._running is not None:
                self._advance(self._running, began)
            if self._whole is None:
                return self._latest, False, 0.0
            return self._whole, True, max(began - self._ended, 0.0)

    def _advance(self, running: Iterator[T], began: float) -> None:
        try:
            for self._latest in running:
                if time.monotonic() - began > PATIENCE:
                    break
            else:
                self._running, self._whole, self._ended = None, self._latest, time.monotonic()
        except BaseException:
            self._running, self._cost = None, 0.0
            raise
        self._cost += time.monotonic() - began
