"""Durable timers: a table keyed by time, of which only the next due time is kept in memory."""

from collections.abc import Callable
from itertools import islice
from typing import Any

from perdure.actors.core.clock import Clock
from perdure.storage.table import Table

FIRINGS_PER_TURN = 256


class DurableTimers:
    """`fire` gets what follows the time in a due key. The entry is deleted in the same commit.

    An entry is due `lag` seconds after its time. Only the keys under `prefix` count.
    """

    def __init__(
        self,
        table: Table[Any],
        clock: Clock,
        fire: Callable[[bytes], object],
        lag: float = 0.0,
        prefix: bytes = b"",
    ) -> None:
        self._prefix = prefix
        self._lag = lag
        self._table = table
        self._clock = clock
        self._fire = fire
        self.due_at = float("-inf")  # no entry is due before this

    def expect(self, at: float) -> None:
        """Whoever writes an entry must say so, or it may fire late."""
        self.due_at = min(self.due_at, at + self._lag)

    def look_again(self) -> None:
        """Read the next due time from the table, whose entries may have come back."""
        self.due_at = float("-inf")

    def fire_due(self, may_go_on: Callable[[], bool]) -> None:
        """`may_go_on` is asked after each firing. What is left is due in the next turn."""
        now, self.due_at = self._clock.now(), float("inf")
        due, start = [], len(self._prefix)
        for key, _ in islice(self._table.scan(self._prefix), FIRINGS_PER_TURN):
            at = int.from_bytes(key[start : start + 8]) / 1e6
            self.expect(at)
            if self._lag + at > now:
                break
            due.append(key)
        for key in due:
            self._table.delete(key)
            self._fire(key[start + 8 :])
            if not may_go_on():
                return
