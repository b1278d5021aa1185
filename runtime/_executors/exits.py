"""How long a worker that was asked to exit is waited for."""

import time
from collections.abc import Callable
from contextvars import ContextVar

TIME_TO_EXPORT = 30.0  # OpenTelemetry's own default for an export

# The seconds that remain of `close(timeout)`. The dispatcher sets it, for its executors' `close`.
time_left: ContextVar[Callable[[], float]] = ContextVar("time_left", default=lambda: 0.0)


class ExitDeadline:
    """A worker has `grace` to exit. Time that it says it spends on exporting spans is added."""

    def __init__(self, grace: float) -> None:
        self._grace = grace
        self._set_at = self._counted_from = time.monotonic()
        self.is_exporting = False

    def note_exporting(self, is_exporting: bool) -> None:
        self.is_exporting, self._counted_from = is_exporting, time.monotonic()

    def has_passed(self, *, closing: bool = False) -> bool:
        """An export is limited by `close(timeout)` if the system is closing, else by a constant."""
        now = time.monotonic()
        if not self.is_exporting:
            return now - self._counted_from > self._grace
        left = time_left.get()() if closing else self._set_at + TIME_TO_EXPORT - now
        return left <= 0 and now - self._set_at > self._grace
