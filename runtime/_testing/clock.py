"""A clock that moves only when it is told to."""

import math


class SkippingClock:
    """A clock that can be moved ahead, so that a test need not wait."""

    def __init__(self, now: float) -> None:
        self._now = now

    def now(self) -> float:
        return self._now

    monotonic = now

    def set(self, now: float) -> None:
        self._now = now

    def skip(self, seconds: float) -> None:
        """Even the shortest skip moves the clock, or rounding could keep a timer from being due."""
        self._now = max(self._now + seconds, math.nextafter(self._now, math.inf))
