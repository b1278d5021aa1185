"""A fault that keeps an executor from taking steps, and the backoff between its tries."""

from collections.abc import Callable

from perdure._executors.protocol import ExecutorHost
from perdure.actors.core import logs
from perdure.storage.schema.values import storable

FIRST_BACKOFF, LONGEST_BACKOFF = 0.25, 5.0


class Outage:
    """Why an executor takes no steps, if it does not, and whether it may try again yet.

    `retry` is called at the end of each backoff, which also brings on a turn.
    """

    def __init__(self, host: ExecutorHost, retry: Callable[[], object] = lambda: None) -> None:
        self._host, self._retry = host, retry
        self.reason: str | None = None
        self.is_backing_off = False
        self._backoff = FIRST_BACKOFF

    def fail(self, reason: str) -> None:
        """Back off for twice as long as the last time."""
        self.reason = storable(reason)
        if not self.is_backing_off:
            self.is_backing_off = True
            self._host.call_later(self._backoff, self._end_backoff)
            self._backoff = min(2 * self._backoff, LONGEST_BACKOFF)

    def end(self) -> None:
        self.reason, self._backoff = None, FIRST_BACKOFF

    def _end_backoff(self) -> None:
        self.is_backing_off = False
        self._retry()


class StartOutage(Outage):
    """Workers do not start. That is logged once, until one has started."""

    def fail(self, reason: str) -> None:
        if self.reason is None:
            logs.error("a worker cannot be started, so steps may have to wait: %s", reason)
        super().fail(reason)
