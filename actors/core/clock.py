"""The one replaceable clock, and timers that live in memory."""

import heapq
import itertools
import time
from collections.abc import Callable
from typing import Protocol


class Clock(Protocol):
    """Where the engine reads the time. Tests put in one that skips."""

    def now(self) -> float:
        """Wall time, for whatever must outlast the process. It may jump."""

    def monotonic(self) -> float: ...


class SystemClock:
    """The machine's clocks."""

    now = staticmethod(time.time)
    monotonic = staticmethod(time.monotonic)


class Timer:
    """An action that is due later, unless it is cancelled."""

    __slots__ = ("action",)

    def __init__(self, action: Callable[[], object]) -> None:
        self.action: Callable[[], object] | None = action

    def cancel(self) -> None:
        self.action = None


class Timers:
    """Timers that are lost with the process. See `DurableTimers` for those that are not."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._heap: list[tuple[float, int, Timer]] = []
        self._order = itertools.count()
        self._prune_at = 1024

    def call_later(self, delay: float, action: Callable[[], object]) -> Timer:
        if len(self._heap) >= self._prune_at:  # most timers are cancelled long before they are due
            self._heap[:] = sorted(entry for entry in self._heap if entry[2].action)
            self._prune_at = 1024 + 2 * len(self._heap)
        timer = Timer(action)
        heapq.heappush(self._heap, (self._clock.monotonic() + delay, next(self._order), timer))
        return timer

    def fire(self) -> None:
        now = self._clock.monotonic()
        while self._heap and self._heap[0][0] <= now:
            action = heapq.heappop(self._heap)[2].action
            if action is not None:
                action()

    def delay(self) -> float:
        """How long until the next timer is due."""
        while self._heap and self._heap[0][2].action is None:
            heapq.heappop(self._heap)
        return self._heap[0][0] - self._clock.monotonic() if self._heap else float("inf")
