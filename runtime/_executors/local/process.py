"""One worker process, seen from the host: its descriptors, its tickets and its exit."""

import contextlib
import fcntl
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from selectors import EVENT_READ

from msgspec.msgpack import Decoder

from perdure._executors.protocol import ExecutorHost
from perdure._os import forks
from perdure._os.framing import READ_SIZE, ProtocolError
from perdure._os.process_group import POLL_INTERVAL, ProcessGroup, has_stream
from perdure._os.streams import MessageReader, MessageWriter
from perdure._worker import wire
from perdure._worker.shipping import search_path

# A fresh interpreter: it copies none of the host's locks, and never runs the host's script again.
# What its own imports make is there to stay, so the cycle collector need never look at it.
BOOTSTRAP = (
    "import gc, sys; sys.path[:] = sys.argv[2:]; gc.disable(); "
    "from perdure._worker.main import main; gc.freeze(); gc.enable(); del gc; main(sys.argv[1])"
)
REAP_EVERY = 1.0
MOST_OUTPUT_KEPT = 2**20  # of what a worker writes to standard error before it is ready
MOST_OUTPUT_SHOWN = 1_000

_decoder: Decoder[wire.FromWorker] = Decoder(wire.FromWorker)


class WorkerProcess:
    """Starts a worker, and passes its messages to `receive`. Only `close` blocks.

    Every end goes through `kill`, even a crash, since the rest of its process group must go too.
    `on_exit` follows once the process is gone and all that it said has been received.
    """

    def __init__(
        self,
        host: ExecutorHost,
        receive: Callable[[wire.FromWorker], None],
        on_kill: Callable[[], None],
        on_exit: Callable[[], None],
    ) -> None:
        self._host, self._on_kill, self._on_exit = host, on_kill, on_exit
        with contextlib.ExitStack() as on_failure:
            with forks.held_off:
                orders, notices = (_socket_pair(on_failure) for _ in range(2))
                reports, tickets, lifeline, output = (_pipe(on_failure) for _ in range(4))
                activity = _activity_file(on_failure)
                stderr = os.dup(2) if has_stream(2) else os.open(os.devnull, os.O_WRONLY)
                _keep(on_failure, stderr)
            os.set_blocking(tickets[0], False)
            theirs = wire.Pipes(
                orders[0],
                notices[0],
                reports[1],
                tickets[0],
                lifeline[0],
                activity,
                host.lock,
                stderr,
            )
            self._group = _start(theirs, output[1])
            on_failure.pop_all()
        for descriptor in (orders[0], notices[0], reports[1], lifeline[0], output[1], stderr):
            forks.close(descriptor)
        self.pid = self._group.pid
        self.orders = MessageWriter(host.watch, orders[1])
        self.notices = MessageWriter(host.watch, notices[1])
        self._reports = MessageReader(host.watch, reports[0], _decoder, receive, self._on_pipe_end)
        self.is_killed = False
        self.unissued_tickets = bytearray()  # each goes with an order, at the next `flush`
        self._tickets, self._activity = tickets, activity
        self._descriptors = [*tickets, lifeline[1], activity]
        self._sent_garbage = False
        self._output_pipe: int | None = output[0]
        self._output = bytearray()
        os.set_blocking(output[0], False)
        host.watch(output[0], EVENT_READ, self._read_output)
        host.call_later(REAP_EVERY, self._reap)

    def flush(self) -> None:
        if self.unissued_tickets:  # first; a worker never holds more than fit in the pipe
            os.write(self._tickets[1], self.unissued_tickets)
            del self.unissued_tickets[:]
        self.orders.flush()
        if self.notices.unsent:
            self.notices.flush()

    def take_back_tickets(self) -> list[int]:
        """The tokens of the tasks that have not begun, and now never will."""
        taken, size = bytes(self.unissued_tickets), wire.TICKET_SIZE
        self.unissued_tickets.clear()
        with contextlib.suppress(BlockingIOError):
            taken = os.read(self._tickets[0], READ_SIZE) + taken
        return [int.from_bytes(taken[i : i + size]) for i in range(0, len(taken), size)]

    def active_task(self) -> int:
        """The token of the async step that has the event loop or else is importing, or 0."""
        words = self._read_activity()
        return words[wire.ON_THE_LOOP] or words[wire.LOADING]

    def begun_task(self) -> int:
        """The token of the last step whose `Began` the worker held back, or 0."""
        return self._read_activity()[wire.BEGUN]

    @property
    def ending(self) -> str:
        """How the process ended, as the rest of a sentence about it."""
        return wire.GARBAGE if self._sent_garbage else self._group.ending

    def start_failure(self, what: str) -> str:
        """`what` the process did instead of becoming ready, with the end of its standard error."""
        self._read_output()
        tail = self._output[-MOST_OUTPUT_SHOWN:].decode(errors="replace").strip()
        return f"{sys.executable} {what}" + (f"; it wrote: {tail}" if tail else "")

    def return_early_output(self) -> None:
        """A worker that is ready has the host's standard error, where its early output belongs."""
        self._read_output()
        self._close_output()
        if self._output:
            self.notices.put(wire.EarlyOutput(bytes(self._output)))
            self._output.clear()

    def poll(self) -> bool:
        """Take in its messages. False once it has gone."""
        if not self.is_killed:
            self._reports.read()
        return not self.is_killed

    def kill(self) -> None:
        if not self.is_killed:
            self.is_killed = True
            self._on_kill()
            self._group.kill()
            self._reports.unwatch()
            self._host.call_later(0, self._await_exit)

    def close(self) -> None:
        """End it and whatever it has started, and wait for that."""
        self.is_killed = True
        self._group.kill()
        self._group.wait()
        self._release()

    def _read_activity(self) -> "memoryview[int]":
        return memoryview(os.pread(self._activity, wire.ACTIVITY_SIZE, 0)).cast("Q")

    def _on_pipe_end(self, error: ProtocolError | None) -> None:
        self._sent_garbage |= error is not None  # a step wrote to a descriptor that is not its own
        self.kill()

    def _read_output(self) -> None:
        if self._output_pipe is not None:
            with contextlib.suppress(BlockingIOError):
                self._output += (data := os.read(self._output_pipe, READ_SIZE))
                del self._output[:-MOST_OUTPUT_KEPT]
                if not data:
                    self._close_output()

    def _close_output(self) -> None:
        if self._output_pipe is not None:
            self._host.watch(self._output_pipe, 0, self._read_output)
            forks.close(self._output_pipe)
            self._output_pipe = None

    def _reap(self) -> None:
        """Its orphans may be the host's to reap, and may hide its death by keeping a pipe."""
        if not self.is_killed:
            self._group.reap()
            if self._group.has_ended:
                self.kill()
            else:
                self._host.call_later(REAP_EVERY, self._reap)

    def _await_exit(self) -> None:
        if not self._group.reap():
            self._host.call_later(POLL_INTERVAL, self._await_exit)
            return
        try:
            while self._reports.read():
                pass
            self._on_exit()
        finally:
            self._release()

    def _release(self) -> None:
        self._reports.close()
        self._close_output()
        self.orders.close()
        self.notices.close()
        while self._descriptors:
            forks.close(self._descriptors.pop())


def _start(pipes: wire.Pipes, stderr: int) -> ProcessGroup:
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    try:
        path = search_path()
    except FileNotFoundError:
        raise OSError("the host's working directory, which is on sys.path, is deleted") from None
    arguments = [*flags, "-c", BOOTSTRAP, ",".join(map(str, pipes)), *path]
    process = ProcessGroup(arguments, stderr=stderr, pass_fds=pipes)
    # Have the kernel end the group when the host dies, even inside a C call. Elsewhere that is
    # left to the worker's thread that reads notices.
    if sys.platform == "linux":
        fcntl.fcntl(pipes.lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipes.lifeline, fcntl.F_SETOWN, -process.pid)
        fcntl.fcntl(pipes.lifeline, fcntl.F_SETFL, os.O_ASYNC)
    return process


def _keep(on_failure: contextlib.ExitStack, *descriptors: int) -> None:
    """Keep descriptors from forked children, and close them if the start fails."""
    for descriptor in descriptors:
        on_failure.callback(forks.close, forks.keep_from_forks(descriptor))


def _pipe(on_failure: contextlib.ExitStack) -> tuple[int, int]:
    _keep(on_failure, *(ends := os.pipe()))
    return ends


def _socket_pair(on_failure: contextlib.ExitStack) -> tuple[int, int]:
    theirs, ours = (end.detach() for end in socket.socketpair())
    _keep(on_failure, theirs, ours)
    os.set_blocking(theirs, True)  # gevent, or a default timeout, makes it otherwise
    return theirs, ours


def _activity_file(on_failure: contextlib.ExitStack) -> int:
    if hasattr(os, "memfd_create"):  # which needs no room on any disk; some builds lack it
        descriptor = os.memfd_create("perdure-activity")
    else:
        descriptor, path = tempfile.mkstemp()
        os.unlink(path)
    _keep(on_failure, descriptor)
    os.write(descriptor, bytes(wire.ACTIVITY_SIZE))
    return descriptor
