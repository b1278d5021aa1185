"""Another replica, as the owner sees it: its code, the tasks that it holds, and its room."""

from collections import defaultdict
from collections.abc import Callable

from perdure._executors.remote.wire import Kill, Recall
from perdure._host.cluster import wire
from perdure._host.cluster.local import Loop, spec_for
from perdure.actors.protocol import tasks

REST_AFTER_DECLINE = 0.1


class Window:
    """How many tasks of one kind a replica may hold. It is learned, as only an executor knows.

    It grows while tasks wait and those that were sent begin. When one is declined, it shrinks to
    what the replica holds, and does not grow until it has rested.
    """

    __slots__ = ("held", "is_resting", "is_wanted", "not_begun", "size")

    def __init__(self) -> None:
        self.size, self.held = 1, 0
        self.is_resting = self.is_wanted = False
        self.not_begun: set[int] = set()

    def take(self, token: int) -> bool:
        if self.held >= self.size and not (self.not_begun or self.is_resting):
            self.size = self.held + 1
        self.is_wanted = self.held >= self.size
        if not self.is_wanted:
            self.held += 1
            self.not_begun.add(token)
        return not self.is_wanted

    def note_begun(self, token: int) -> None:
        self.not_begun.discard(token)
        self.size += self.is_wanted and not self.is_resting

    def note_ended(self, token: int) -> None:
        self.not_begun.discard(token)
        self.held -= 1

    def end_rest(self) -> None:
        self.is_resting, self.size = False, self.size + 1


class RemoteReplica:
    """Until it has a `link` it has no room, but its code counts, so its runs are not blocked."""

    def __init__(
        self, name: str, manifest: wire.Manifest, loop: Loop, report: Callable[[tasks.Report], None]
    ) -> None:
        self.name, self.manifest, self._loop, self._report = name, manifest, loop, report
        self.link: wire.Link[wire.ToOwner] | None = None
        self.is_leaving = False
        self.workers: dict[str, dict[str, int]] = {}  # as it last said
        self.running: dict[int, Window] = {}  # by token
        self._is_recalling = False  # nothing was sent since the last recall
        self._windows: defaultdict[tuple[str, bool], Window] = defaultdict(Window)

    def submit(self, task: tasks.Task) -> bool:
        spec = spec_for(self.manifest.offers[task.workflow].functions, task)
        if self.link is None or self.is_leaving or spec is None:
            return False
        if not (window := self._windows[spec.executor, task.shares_loop]).take(task.token):
            return False
        self.running[task.token], self._is_recalling = window, False
        self.link.put(task)
        return True

    def notify(self, notice: tasks.Notice) -> None:
        self._put(notice)

    def kill(self, token: int) -> None:
        self._put(Kill(token))

    def recall(self) -> None:
        if not self._is_recalling and any(each.not_begun for each in self._windows.values()):
            self._is_recalling = True
            self._put(Recall())

    def flush(self) -> None:
        if self.link is not None and self.link.unsent:
            self.link.flush()

    def receive(self, message: tasks.Report | wire.Declined) -> None:
        if (window := self.running.get(message.token)) is None:
            return
        if isinstance(message, wire.Declined):
            self._end(tasks.Ended(message.token, tasks.Recalled()))
            window.size = window.held
            if not window.is_resting:
                window.is_resting = True
                self._loop.call_later(REST_AFTER_DECLINE, window.end_rest)
        elif isinstance(message, tasks.Ended):
            if message.worker is not None and message.token in window.not_begun:
                window.note_begun(message.token)
            self._end(message)
        else:
            if isinstance(message, tasks.Began):
                window.note_begun(message.token)
            self._report(message)

    def disconnect(self, reason: str, *, has_crashed: bool) -> None:
        """Its tasks are lost. Whatever they may still do, nothing more of it is heard."""
        self.link, self.is_leaving, self.workers = None, False, {}
        for token, window in list(self.running.items()):
            counted = has_crashed and token not in window.not_begun
            self._end(tasks.Ended(token, tasks.Lost(f"its replica {self.name} {reason}", counted)))

    def _end(self, ended: tasks.Ended) -> None:
        self.running.pop(ended.token).note_ended(ended.token)
        self._report(ended)

    def _put(self, message: wire.ToReplica) -> None:
        if self.link is not None:
            self.link.put(message)
