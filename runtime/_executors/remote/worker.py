"""One remote worker, seen from the host: the tasks that it holds, and whether it is still there."""

import contextlib
import socket
import time
from collections.abc import Callable
from functools import partial
from threading import Thread
from typing import NamedTuple

from msgspec.msgpack import Decoder

from perdure._executors.leaving import ExitNotice
from perdure._executors.outage import Outage
from perdure._executors.protocol import ExecutorHost
from perdure._executors.remote import wire as remote
from perdure._executors.remote.durations import RemotePaces
from perdure._executors.services import Services
from perdure._os import forks
from perdure._worker import wire
from perdure.actors.protocol import tasks
from perdure.actors.protocol.code import Code
from perdure.storage.schema.values import storable

TIME_TO_CONFIRM = 5.0  # a kill; a worker that takes longer is given up
TIME_TO_EXPLAIN = 1.0  # for `run_worker` to say why its connection broke
TIME_TO_EXIT = 3.0
CHECK_NOTICE_EVERY = 0.25
MISSED_BEATS_TOLERATED = 3  # after more, a worker is given nothing new

_decoder: Decoder[remote.FromOutpost] = Decoder(remote.FromOutpost)


class Pool(NamedTuple):
    """What the workers of one executor share."""

    host: ExecutorHost
    paces: RemotePaces
    services: Services
    outage: Outage
    silence_timeout: float
    run_worker: Callable[[socket.socket], object]
    leave: Callable[["RemoteWorker", str], None]  # with the reason


class RemoteWorker:
    def __init__(self, pool: Pool) -> None:
        self._pool, self._host = pool, pool.host
        self.name: str | None = None  # known once it has started
        self.tasks: dict[int, tasks.Task] = {}  # oldest first
        self.shares_loop = False  # what kind of tasks it holds
        self.takes_more = False  # all that it holds is expected to be over soon
        self.needed_at = self.asked_for_at = time.monotonic()
        self.notice: ExitNotice | None = None
        self.start_failure: str | None = None  # as the outpost has given it
        self._begun: set[int] = set()
        self._loaded: dict[str, Code] = {}
        self._levels: dict[str, int] = {}
        self._gone = False
        with contextlib.ExitStack() as on_failure:
            with forks.held_off:
                ours, theirs = map(on_failure.enter_context, socket.socketpair())
                theirs.setblocking(True)  # whatever default timeout the host has set
                descriptors = ours.dup().detach(), ours.detach()
                self.stream = remote.Stream(
                    self._host, descriptors, _decoder, self._receive, self._broken
                )
            on_failure.callback(self.stream.close)
            self.thread = Thread(
                target=self._attend, args=[theirs], name="perdure-remote", daemon=True
            )
            self.thread.start()
            on_failure.pop_all()

    @property
    def in_service(self) -> bool:
        answers = self.stream.is_open and self.stream.missed_beats <= MISSED_BEATS_TOLERATED
        return answers and self.name is not None

    def give(self, task: tasks.Task, code: Code, *, brief: bool, levels: dict[str, int]) -> None:
        if self._loaded.get(task.workflow) is not code:
            self._loaded[task.workflow] = code
            self.stream.put(wire.Load(task.workflow, code.shipment))
        if self._levels is not levels:
            self._levels = levels
            self.stream.put(wire.SetLevels(levels))
        if not self.tasks:
            self.shares_loop, self.takes_more = task.shares_loop, brief
        self.tasks[task.token] = task
        self.stream.put(remote.Run(task, brief))

    def recall(self) -> None:
        if len(self.tasks) > len(self._begun):
            self.stream.put(remote.Recall())

    def kill(self, token: int) -> None:
        def give_up() -> None:
            if token in self.tasks:
                self.drop(f"it did not stop a step within {TIME_TO_CONFIRM:g} s")

        self.takes_more = False
        self.stream.put(remote.Kill(token))
        self._host.call_later(TIME_TO_CONFIRM, give_up)

    def beat(self) -> None:
        if not self.stream.beat():
            self.drop(f"it was silent for {self._pool.silence_timeout:g} s")

    def dismiss(self) -> None:
        """Let an idle worker export its spans and exit. Any other is hung up on."""
        if self.tasks or not self.in_service:
            self.drop("it was let go")
        elif self.notice is None:
            self.notice = ExitNotice(TIME_TO_EXIT)
            self.stream.put(remote.Leave())
            self._enforce_notice()

    def listen(self) -> bool:
        if self.stream.is_open:
            self.stream.put(remote.Beat())
            self.stream.flush()
            self.stream.read()
        return self.stream.is_open

    def drop(self, reason: str) -> None:
        """Hang up. Whatever the worker may still do, nothing more of it is heard."""
        if self._gone:
            return
        self._gone = True
        self.stream.close()
        for token in list(self.tasks):
            loss = tasks.Lost(f"its worker {self.name} was lost: {reason}", token in self._begun)
            self._end(tasks.Ended(token, loss))
        self._pool.leave(self, self.start_failure or reason)

    def _enforce_notice(self) -> None:
        if self.notice is None or self._gone or self.notice.is_overdue():
            self.drop("it was let go")
            return
        self.stream.put(remote.Beat())  # or it would take the host for dead
        self.stream.flush()
        pause = min(CHECK_NOTICE_EVERY, self._pool.silence_timeout / remote.BEATS)
        self._host.call_later(pause, self._enforce_notice)

    def _receive(self, message: remote.FromOutpost) -> None:
        if isinstance(message, tasks.Began | tasks.Ended) and message.token not in self.tasks:
            raise wire.Garbage("it speaks of a task that it does not hold")
        if isinstance(message, tasks.Ended):
            if isinstance(message.outcome, tasks.Recalled):
                self.takes_more = False
                self._pool.paces.forget(next(iter(self.tasks.values())))
            else:
                self._pool.paces.learn(self.tasks[message.token], message.seconds)
            self._end(message)
        elif isinstance(message, tasks.Began):
            self._begun.add(message.token)
            self._host.report(tasks.Began(message.token, self.name or message.worker))
        elif isinstance(message, wire.Log | wire.Fetch):
            self._pool.services.submit(message, self._answer_later)
        elif isinstance(message, remote.Hello):
            self._greet(message)
        elif isinstance(message, remote.NotStarting):
            self.start_failure = message.reason
            self._pool.outage.fail(message.reason)
            if self.name is not None:  # the replacement of its first process
                self.drop(message.reason)
        elif isinstance(message, wire.Exporting):
            if self.notice is not None:
                self.notice.note_exporting(message.is_under_way)
        elif not isinstance(message, remote.Beat):
            self._host.report(message)

    def _greet(self, hello: remote.Hello) -> None:
        if hello.dialect != remote.DIALECT:
            self.drop(f"{hello.name} has {hello.dialect}, but the host has {remote.DIALECT}")
            return
        self.name, self.needed_at = hello.name, time.monotonic()
        self.start_failure = None
        self._pool.outage.end()
        self.stream.put(remote.Welcome(self._pool.silence_timeout))

    def _end(self, ended: tasks.Ended) -> None:
        del self.tasks[ended.token]
        self._begun.discard(ended.token)
        self.needed_at = time.monotonic()
        self._host.report(ended)

    def _answer_later(self, served: wire.Served) -> None:
        self._host.post(partial(self.stream.put, served))

    def _broken(self, fault: str | None) -> None:
        if fault is not None:
            self.drop(fault)
        else:
            self.stream.close()
            self._host.call_later(TIME_TO_EXPLAIN, partial(self.drop, "it hung up"))

    def _attend(self, connection: socket.socket) -> None:
        """On the worker's own thread."""
        reason = "it ended"
        try:
            with connection:
                self._pool.run_worker(connection)
        except BaseException as error:
            reason = storable(str(error) or repr(error))
        self._host.post(partial(self._hear_last_words, reason))

    def _hear_last_words(self, reason: str) -> None:
        if self.stream.is_open:
            self.stream.read()
        self.drop(reason)
