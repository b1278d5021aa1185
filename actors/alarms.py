"""Durable timers: a table keyed by time, of which only the next due time is kept in memory."""

from collections.abc import Callable
from itertools import islice
from typing import Any

from perdure.actors.clock import Clock
from perdure.storage.table import Table

RINGS_PER_TURN = 256


class Alarms:
    """`ring` gets what follows the time in a due key. The entry is deleted in the same commit.

    An entry is due `lag` seconds after its time.
    """

    def __init__(
        self, table: Table[Any], clock: Clock, ring: Callable[[bytes], None], lag: float = 0.0
    ) -> None:
        self._lag = lag
        self._table = table
        self._clock = clock
        self._ring = ring
        self._next_at = float("-inf")

    def expect(self, at: float) -> None:
        self._next_at = min(self._next_at, at)

    def delay(self) -> float:
        return self._next_at + self._lag - self._clock.now()

    def ring_due(self) -> None:
        now = self._clock.now()
        if self.delay() > 0:
            return
        self._next_at = float("inf")
        due = []
        for key, _ in islice(self._table.scan(), RINGS_PER_TURN):
            at = int.from_bytes(key[:8]) / 1e6
            self.expect(at)
            if self._lag + at > now:
                break
            due.append(key)
        for key in due:
            self._table.delete(key)
            self._ring(key[8:])
