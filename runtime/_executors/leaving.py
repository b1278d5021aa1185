"""How long a worker that was asked to exit is waited for."""

import time
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Protocol

TIME_TO_EXPORT = 30.0  # OpenTelemetry's own default for an export
LOOK_AGAIN_AFTER = 0.002

# The seconds that remain of `close(timeout)`. The dispatcher sets it, for its executors' `close`.
time_left: ContextVar[Callable[[], float]] = ContextVar("time_left", default=lambda: 0.0)


class ExitNotice:
    """A worker has `grace` to exit. Time that it says it spends on exporting spans is added."""

    def __init__(self, grace: float) -> None:
        self._grace = grace
        self._given_at = self._counted_from = time.monotonic()
        self.is_exporting = False

    def note_exporting(self, is_exporting: bool) -> None:
        self.is_exporting, self._counted_from = is_exporting, time.monotonic()

    def has_run_out(self, may_export: bool) -> bool:
        if self.is_exporting:
            return not may_export and time.monotonic() - self._given_at > self._grace
        return time.monotonic() - self._counted_from > self._grace

    def is_overdue(self) -> bool:
        """For a system that stays open, where no `close(timeout)` limits the export."""
        return self.has_run_out(time.monotonic() - self._given_at < TIME_TO_EXPORT)


class Leaver(Protocol):
    notice: ExitNotice | None

    def listen(self) -> bool:
        """Take in what the worker has said, without blocking. False once it has gone."""


def await_exits(workers: Iterable[Leaver]) -> None:
    """Block until each worker that has a notice has gone, or the notice has run out."""
    left = list(workers)
    while left := [
        worker
        for worker in left
        if worker.notice and worker.listen() and not worker.notice.has_run_out(_may_export())
    ]:
        time.sleep(LOOK_AGAIN_AFTER)


def _may_export() -> bool:
    return time_left.get()() > 0
