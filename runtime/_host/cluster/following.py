"""A replica's term under another owner: one link, over which calls go and tasks come."""

import time
from collections import deque
from collections.abc import Iterable

from msgspec.msgpack import Decoder, encode

from perdure._executors.remote.wire import Kill, Recall
from perdure._host import protocol
from perdure._host.cluster import wire
from perdure._host.cluster.local import LocalCode, LocalSteps
from perdure._host.pending import PendingCall, PendingCalls
from perdure._os.framing import ProtocolError
from perdure._os.poller import Action, Poller
from perdure.actors.core import logs
from perdure.actors.core.clock import SystemClock, Timers
from perdure.actors.core.replies import answer
from perdure.actors.dispatch.tracker import TIME_TO_DIE
from perdure.actors.protocol import tasks
from perdure.actors.protocol.commands import Register
from perdure.storage.backends.postgres.lease import Lease
from perdure.storage.errors import StorageError

TELL_WORKERS_EVERY = 0.25

decoder: Decoder[wire.ToReplica] = Decoder(wire.ToReplica)


class Following:
    """Lives on the replica's thread, which also serves its executors. With no `code`, it has none.

    It is over once the link `has_ended` or the `lease` has, and `close` then stops its steps.
    """

    def __init__(
        self,
        link: wire.Link[wire.ToReplica],
        lease: Lease,
        name: str,
        code: LocalCode | None,
        pending: PendingCalls,
        poller: Poller,
    ) -> None:
        self.link, self.lease, self._code, self._pending = link, lease, code, pending
        self.has_ended = False
        self._timers, self._wake = Timers(SystemClock()), poller.wake
        self.call_later, self.watch = self._timers.call_later, poller.watch
        self._posted: deque[Action] = deque()
        self._reports: deque[tasks.Report] = deque()
        self._is_leaving = False
        self._killed: set[int] = set()  # by closing, so the owner has not fenced them off
        self._workers: dict[str, dict[str, int]] = {}
        self._steps = None if code is None else LocalSteps(name, code)
        link.put(wire.Hello(wire.VERSION, None if code is None else code.manifest))
        if self._steps is not None:
            self._steps.open(self, self._report)
            self._tell_workers(self._steps)

    def post(self, action: Action) -> None:
        self._posted.append(action)
        self._wake()

    @property
    def has_work(self) -> bool:
        return bool(self._posted or self._reports or self._pending.queued)

    def turn(self) -> float:
        """Do what is due, and send what there is. The result is how long until more is due."""
        while self._posted:
            self._posted.popleft()()
        self._timers.fire()
        for pending in self._pending.drain():
            self._request(pending)
        if self._steps is not None:
            self._steps.flush()
        is_done = self._is_leaving and not (self._steps and self._steps.running)
        while self._reports:
            self.link.put(self._reports.popleft())
        if is_done:
            self._say_goodbye()
        self.link.flush()
        return self._timers.delay()

    def receive(self, chunks: Iterable[wire.Chunk]) -> None:
        """It raises `StorageError` if the owner refuses this process."""
        try:
            for chunk in chunks:
                for message in self.link.receive(chunk):
                    self._handle(message)
        except ProtocolError as error:
            logs.warning("the link to the owner, %s, is broken: %s", self.link.peer, error)
            self.has_ended = True

    def begin_leaving(self, close_by: float) -> None:
        """Give back what has not begun, and kill what still runs at that time."""
        if not self._is_leaving and (steps := self._steps) is not None:
            self.link.put(wire.Leaving())
            steps.recall()
        self._is_leaving = True
        self.call_later(close_by - time.monotonic(), self._kill_all)

    def close(self) -> None:
        self._pending.requeue()
        if self._steps is not None:
            self._steps.close()

    def _handle(self, message: wire.ToReplica) -> None:
        steps = self._steps
        match message:
            case wire.Response() if (pending := self._pending.sent.pop(message.number)) is not None:
                answer(pending.reply, _outcome(pending, message))
            case wire.Goodbye(refusal):
                self.has_ended = True
                if refusal is not None:
                    raise StorageError(refusal)
            case tasks.Task() if steps is None or self._is_leaving or not steps.submit(message):
                self.link.put(wire.Declined(message.token))
            case tasks.Answer() | tasks.Cancelled() if steps is not None:
                steps.notify(message)
            case Kill() if steps is not None:
                steps.kill(message.token)
            case Recall() if steps is not None:
                steps.recall()

    def _request(self, pending: PendingCall) -> None:
        call, number = pending.remainder(), self._pending.sent.add(pending)
        try:
            if isinstance(call, Register):
                code = call.code and self._code
                offer = code.manifest.offers[call.graph.workflow] if code else None
                self.link.put(wire.Registration(number, call.graph, offer))
            else:
                self.link.put(wire.Request(number, encode(call)))
        except Exception as error:
            self._pending.sent.pop(number)
            answer(pending.reply, error)

    def _report(self, report: tasks.Report) -> None:
        if report.token in self._killed and type(report) is not tasks.Began:
            if type(report) is not tasks.Ended:
                return
            report = tasks.Ended(report.token, tasks.Killed(), worker=report.worker)
        self._reports.append(report)
        self._wake()

    def _tell_workers(self, steps: LocalSteps) -> None:
        if (workers := steps.workers()) != self._workers:
            self._workers = workers
            self.link.put(wire.Workers(workers))
        self.call_later(TELL_WORKERS_EVERY, lambda: self._tell_workers(steps))

    def _kill_all(self) -> None:
        if self._steps is not None:
            for token in list(self._steps.running):
                self._killed.add(token)
                self._steps.kill(token)
        self.call_later(TIME_TO_DIE, self._say_goodbye)

    def _say_goodbye(self) -> None:
        if not self.has_ended:
            self.has_ended = True
            self.link.put(wire.Goodbye())


def _outcome(pending: PendingCall, response: wire.Response) -> object:
    try:
        if response.is_error:
            return protocol.decode_error(response.body)
        return protocol.decode_result(pending.call, response.body)
    except Exception as error:
        return StorageError(f"the owner's answer cannot be read ({error}); use the same release")
