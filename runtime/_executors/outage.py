"""A fault that keeps an executor from taking steps, and the backoff between its tries."""

from collections.abc import Callable

from perdure._executors.protocol import ExecutorHost
from perdure.actors.core import logs
from perdure.storage.schema.values import storable

FIRST_REST, LONGEST_REST = 0.25, 5.0


class Outage:
    """`retry` is called at the end of each rest, which also brings on a turn."""

    def __init__(self, host: ExecutorHost, retry: Callable[[], object] = lambda: None) -> None:
        self._host, self._retry = host, retry
        self.reason: str | None = None
        self.is_resting = False
        self._rest = FIRST_REST

    def fail(self, reason: str) -> None:
        """Rest for twice as long as the last time."""
        self.reason = storable(reason)
        if not self.is_resting:
            self.is_resting = True
            self._host.call_later(self._rest, self._end_rest)
            self._rest = min(2 * self._rest, LONGEST_REST)

    def end(self) -> None:
        self.reason, self._rest = None, FIRST_REST

    def _end_rest(self) -> None:
        self.is_resting = False
        self._retry()


class StartOutage(Outage):
    """Workers do not start. That is logged once, until one has started."""

    def fail(self, reason: str) -> None:
        if self.reason is None:
            logs.error("a worker cannot be started, so steps may have to wait: %s", reason)
        super().fail(reason)
