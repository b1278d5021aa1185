"""A remote worker in a pool: the stream to its agent, and whether it still answers."""

import contextlib
import socket
import time
from collections.abc import Callable
from functools import partial
from threading import Thread

from msgspec.msgpack import Decoder

from perdure._executors.exits import ExitDeadline
from perdure._executors.remote import wire as remote
from perdure._executors.worker import Worker, WorkerContext
from perdure._os import forks
from perdure._os.framing import ProtocolError
from perdure._worker import wire
from perdure.actors.core import logs
from perdure.actors.protocol import tasks
from perdure.storage.schema.values import storable

TIME_TO_CONFIRM = 5.0  # a kill; a worker that takes longer is given up
TIME_TO_EXPLAIN = 1.0  # for `run_worker` to say why its connection broke
TIME_TO_EXIT = 3.0
CHECK_EXIT_EVERY = 0.25
MISSED_HEARTBEATS_TOLERATED = 3  # after more, a worker is given nothing new

_decoder: Decoder[remote.FromAgent] = Decoder(remote.FromAgent)


class RemoteWorker(Worker):
    """A worker behind a socket, whose other end `run_worker` is given on a thread of its own.

    It has a name, and is in service, only once its agent has said `Hello`.
    """

    def __init__(
        self,
        context: WorkerContext,
        run_worker: Callable[[socket.socket], object],
        silence_timeout: float,
    ) -> None:
        super().__init__(context)
        self._silence_timeout = silence_timeout
        self.needed_at = self.requested_at = time.monotonic()
        self._start_failure: str | None = None  # as the agent has given it
        self._begun: set[int] = set()
        self._is_dismissed = self._is_dropped = False
        with contextlib.ExitStack() as on_failure:
            with forks.held_off:
                ours, theirs = map(on_failure.enter_context, socket.socketpair())
                theirs.setblocking(True)  # whatever default timeout the host has set
                descriptors = ours.dup().detach(), ours.detach()
                self._stream = remote.Stream(
                    self._host.watch, descriptors, _decoder, self._receive, self._on_stream_end
                )
            self.orders = self.notices = self._stream.writer
            on_failure.callback(self._stream.close)
            self.thread = Thread(
                target=self._run, args=[run_worker, theirs], name="perdure-remote", daemon=True
            )
            self.thread.start()
            on_failure.pop_all()

    @property
    def has_finished(self) -> bool:
        """Whether its stream is closed and `run_worker` has returned."""
        return not (self._stream.reader.is_open or self.thread.is_alive())

    def flush(self) -> None:
        self.orders.flush()

    def kill(self, token: int) -> None:
        def give_up() -> None:
            if token in self.tasks:
                self._drop(f"it did not stop a step within {TIME_TO_CONFIRM:g} s")

        self.is_batching = False
        self.orders.put(remote.Kill(token))
        self._host.call_later(TIME_TO_CONFIRM, give_up)

    def recall(self) -> None:
        if len(self.tasks) > len(self._begun):
            self.orders.put(remote.Recall())

    def renew(self) -> None:
        if self.name:
            self.parked.clear()
            self.orders.put(remote.Renew())

    def dismiss(self) -> None:
        self._is_dismissed = True
        if self.tasks or not self.in_service:
            self._drop("it was let go")
        elif self.exit_deadline is None:
            self.exit_deadline = ExitDeadline(TIME_TO_EXIT)
            self.orders.put(remote.Leave())
            self._enforce(self.exit_deadline)

    def poll(self) -> bool:
        self._keep_alive()
        self._stream.reader.read()
        return self._stream.reader.is_open

    def close(self) -> None:
        self.in_service = False
        self._stream.close()

    def heartbeat(self) -> None:
        """Send one, and act on how many the agent has missed."""
        if not self._stream.heartbeat():
            self._drop(f"it was silent for {self._silence_timeout:g} s")
        elif self._stream.reader.missed_heartbeats > MISSED_HEARTBEATS_TOLERATED:
            self.in_service = False

    def _send_task(self, task: tasks.Task, is_short: bool, is_new_code: bool) -> None:
        self.orders.put(remote.Run(task, is_short))

    def _receive(self, message: remote.FromAgent) -> None:
        self.in_service = self.name is not None
        if isinstance(message, tasks.Began | tasks.Ended) and message.token not in self.tasks:
            raise ProtocolError("it speaks of a task that it does not hold")
        if isinstance(message, tasks.Ended):
            if isinstance(message.outcome, tasks.Recalled):
                self.is_batching = False
                self._context.durations.forget(next(iter(self.tasks.values())))
            self._begun.discard(message.token)
            self.needed_at = time.monotonic()
            message.worker = message.worker and (self.name or message.worker)
            self._end(message)
        elif isinstance(message, tasks.Began):
            self._begun.add(message.token)
            self._host.report(tasks.Began(message.token, self.name or message.worker))
        elif isinstance(message, remote.Hello):
            self._welcome(message)
        elif isinstance(message, remote.NotStarting):
            self._start_failure = message.reason
            self._context.on_start_failure(message.reason)
            if self.name is not None:  # the replacement of its first process
                self._drop(message.reason)
        elif not isinstance(message, remote.Beat):
            self._relay(message)

    def _welcome(self, hello: remote.Hello) -> None:
        if hello.dialect != remote.DIALECT:
            self._drop(f"{hello.name} has {hello.dialect}, but the host has {remote.DIALECT}")
            return
        self.name, self.in_service, self.needed_at = hello.name, True, time.monotonic()
        self._start_failure = None
        self._context.on_ready()
        self.orders.put(remote.Welcome(self._silence_timeout))

    def _drop(self, reason: str) -> None:
        """Hang up. Whatever the worker may still do, nothing more of it is heard."""
        if self._is_dropped:
            return
        self._is_dropped = True
        self.close()
        for token in list(self.tasks):
            loss = tasks.Lost(f"its worker {self.name} was lost: {reason}", token in self._begun)
            self._end(tasks.Ended(token, loss))
        if self._is_dismissed:
            return
        self._context.on_gone(self)
        if self.name is None or self._start_failure is not None:
            self._context.on_start_failure(self._start_failure or reason)
        else:
            logs.warning("worker %s was lost: %s", self.name, reason)

    def _keep_alive(self) -> None:
        """An agent that is exiting would otherwise take the host for dead."""
        self.orders.put(remote.Beat())
        self.orders.flush()

    def _enforce(self, deadline: ExitDeadline) -> None:
        if self._is_dropped or deadline.has_passed():
            self._drop("it was let go")
            return
        self._keep_alive()
        pause = min(CHECK_EXIT_EVERY, self._silence_timeout / remote.HEARTBEATS)
        self._host.call_later(pause, partial(self._enforce, deadline))

    def _on_stream_end(self, error: ProtocolError | None) -> None:
        if error is not None:
            self._drop(f"it {wire.GARBAGE} ({error})")
        else:
            self.close()
            self._host.call_later(TIME_TO_EXPLAIN, partial(self._drop, "it hung up"))

    def _run(self, run_worker: Callable[[socket.socket], object], theirs: socket.socket) -> None:
        """On the worker's own thread."""
        reason = "it ended"
        try:
            with theirs:
                run_worker(theirs)
        except BaseException as error:
            reason = storable(str(error) or repr(error))
        self._host.post(partial(self._on_return, reason))

    def _on_return(self, reason: str) -> None:
        self._stream.reader.read()  # its last messages count
        self._drop(reason)
