"""Callers who wait for something to commit."""

from collections.abc import Callable, Hashable

from perdure.actors.core.clock import Timer, Timers
from perdure.actors.core.replies import answer
from perdure.actors.protocol.calls import Reply

Check = Callable[[], object]  # the answer, or None while there is none


def record_of(run: int) -> Hashable:
    """The topic of a run's record. Its number is that of its log, which changes far more often."""
    return -run


class Waiters:
    """The open waits, by topic. Only touched topics are checked."""

    def __init__(self, timers: Timers) -> None:
        self._timers = timers
        self._waiting: dict[Hashable, dict[Reply, tuple[Check, Timer]]] = {}
        self._touched: dict[Hashable, None] = {}

    def wait(self, topic: Hashable, check: Check, reply: Reply, timeout: float) -> None:
        """Reply with what `check` finds after a commit on `topic`, or with None at the timeout."""

        def expire() -> None:
            self._forget(topic, reply)
            answer(reply, None)

        if not _answered(check, reply):
            timer = self._timers.call_later(timeout, expire)
            self._waiting.setdefault(topic, {})[reply] = check, timer

    def touch(self, topic: Hashable) -> None:
        """Check the topic's waits after the next commit, even those that have yet to begin."""
        self._touched[topic] = None

    def touch_all(self) -> None:
        self._touched.update(dict.fromkeys(self._waiting))

    def check_touched(self) -> None:
        touched, self._touched = self._touched, {}
        for topic in touched:
            if topic in self._waiting:
                for reply, (check, _) in list(self._waiting[topic].items()):
                    if _answered(check, reply):
                        self._forget(topic, reply)

    def take_all(self) -> list[Reply]:
        replies = [reply for waiting in self._waiting.values() for reply in waiting]
        self._waiting.clear()
        return replies

    def _forget(self, topic: Hashable, reply: Reply) -> None:
        waiting = self._waiting[topic]
        waiting.pop(reply)[1].cancel()
        if not waiting:
            del self._waiting[topic]


def _answered(check: Check, reply: Reply) -> bool:
    try:
        found = check()
    except Exception as error:
        found = error
    if found is not None:
        answer(reply, found)
    return found is not None
