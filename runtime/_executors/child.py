"""One worker process, seen from the host: its pipes, its tickets and its death. Nothing blocks."""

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

from perdure._executors.leaving import ExitNotice
from perdure._executors.outlet import Outlet
from perdure._executors.protocol import ExecutorHost
from perdure._executors.spawn import LOOK_AGAIN_AFTER, ProcessGroup, has_stream
from perdure._os import forks
from perdure._worker import wire
from perdure._worker.shipping import search_path

# A fresh interpreter: it copies none of the host's locks, and never runs the host's script again.
BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from perdure._worker.main import main; main(sys.argv[1])"
)
READS_PER_TURN = 16
REAP_EVERY = 1.0
CHECK_NOTICE_EVERY = 0.05
MOST_OUTPUT_KEPT = 2**20  # of what a worker writes to standard error before it is ready
MOST_OUTPUT_SHOWN = 1_000

_decoder: Decoder[wire.FromWorker] = Decoder(wire.FromWorker)


class Child:
    def __init__(
        self,
        host: ExecutorHost,
        receive: Callable[[wire.FromWorker], None],
        bury: Callable[[], None],
    ) -> None:
        """`bury` is called once the process is gone and all that it said has been received."""
        self._host, self._receive, self._bury = host, receive, bury
        with contextlib.ExitStack() as on_failure:
            with forks.held_off:
                orders, notices = (_socket_pair(on_failure) for _ in range(2))
                reports, tickets, lifeline, output = (_pipe(on_failure) for _ in range(4))
                blame = _blame_file(on_failure)
                stderr = os.dup(2) if has_stream(2) else os.open(os.devnull, os.O_WRONLY)
                _keep(on_failure, stderr)
            os.set_blocking(tickets[0], False)
            theirs = wire.Pipes(
                orders[0], notices[0], reports[1], tickets[0], lifeline[0], blame, host.lock, stderr
            )
            self._group = _start(theirs, output[1])
            on_failure.pop_all()
        for descriptor in (orders[0], notices[0], reports[1], lifeline[0], output[1], stderr):
            forks.close(descriptor)
        self.pid = self._group.pid
        self.orders, self.notices = Outlet(host, orders[1]), Outlet(host, notices[1])
        self.killed = False
        self.notice: ExitNotice | None = None
        self._reports, self._tickets, self._blame = reports[0], tickets, blame
        self._descriptors = [reports[0], *tickets, lifeline[1], blame]
        self._frames = wire.Frames(_decoder)
        self._unissued = bytearray()
        self._spoke_garbage = False
        self._output_pipe: int | None = output[0]
        self._output = bytearray()
        for descriptor, read in ((reports[0], self._read), (output[0], self._read_output)):
            os.set_blocking(descriptor, False)
            host.watch(descriptor, EVENT_READ, read)
        host.call_later(REAP_EVERY, self._reap)

    def issue_ticket(self, token: int) -> None:
        self._unissued += token.to_bytes(wire.TICKET_SIZE)

    def flush(self) -> None:
        if self._unissued:  # before their tasks; a worker never holds more than fit in the pipe
            os.write(self._tickets[1], self._unissued)
            self._unissued.clear()
        self.orders.flush()
        self.notices.flush()

    def take_back_tickets(self) -> list[int]:
        """The tokens of the tasks that have not begun, and now never will."""
        taken, self._unissued, size = bytes(self._unissued), bytearray(), wire.TICKET_SIZE
        with contextlib.suppress(BlockingIOError):
            taken = os.read(self._tickets[0], wire.READ_SIZE) + taken
        return [int.from_bytes(taken[i : i + size]) for i in range(0, len(taken), size)]

    def blamed(self) -> int:
        """The token of the async step that has the event loop or else is importing, or 0."""
        words = memoryview(os.pread(self._blame, wire.BLAME_SIZE, 0)).cast("Q")
        return words[wire.ON_THE_LOOP] or words[wire.LOADING]

    @property
    def ending(self) -> str:
        """How the process ended, as the rest of a sentence about it."""
        return wire.GARBAGE if self._spoke_garbage else self._group.ending

    def start_failure(self, what: str) -> str:
        """`what` the process did instead of becoming ready, with the end of its standard error."""
        self._read_output()
        tail = self._output[-MOST_OUTPUT_SHOWN:].decode(errors="replace").strip()
        return f"{sys.executable} {what}" + (f"; it wrote: {tail}" if tail else "")

    def hand_back_output(self) -> None:
        """A worker that is ready has the host's standard error, where its early output belongs."""
        self._read_output()
        self._close_output()
        if self._output:
            self.notices.put(wire.EarlyOutput(bytes(self._output)))
            self._output.clear()

    def dismiss(self, grace: float) -> None:
        """Have an idle worker export its spans, run its exit handlers and exit."""
        if self.notice is None and not self.killed:
            self.notice = ExitNotice(grace)
            self.orders.close()
            self._enforce_notice()

    def listen(self) -> bool:
        if not self.killed:
            self._read()
        return not self.killed

    def kill(self) -> None:
        if not self.killed:
            self.killed = True
            self._group.kill()
            self._host.watch(self._reports, 0, self._read)
            self._host.call_later(0, self._await_death)

    def close(self) -> None:
        """End it and whatever it has started, and wait for that."""
        self.killed = True
        self._group.kill()
        self._group.wait()
        self._release()

    def _read(self) -> bool:
        """True if there may be more."""
        for _ in range(READS_PER_TURN):
            try:
                data = os.read(self._reports, wire.READ_SIZE)
            except BlockingIOError:
                return False
            if not data:
                self.kill()
            try:
                for message in self._frames.feed(data):
                    self._receive(message)
            except wire.Garbage:  # a step has written to a descriptor that is not its own
                self._spoke_garbage = True
                self.kill()
                return False
            if len(data) < wire.READ_SIZE:
                return False
        return True

    def _read_output(self) -> None:
        if self._output_pipe is not None:
            with contextlib.suppress(BlockingIOError):
                self._output += (data := os.read(self._output_pipe, wire.READ_SIZE))
                del self._output[:-MOST_OUTPUT_KEPT]
                if not data:
                    self._close_output()

    def _close_output(self) -> None:
        if self._output_pipe is not None:
            self._host.watch(self._output_pipe, 0, self._read_output)
            forks.close(self._output_pipe)
            self._output_pipe = None

    def _enforce_notice(self) -> None:
        if self.notice is None or self.killed or self.notice.is_overdue():
            self.kill()
        else:
            self._host.call_later(CHECK_NOTICE_EVERY, self._enforce_notice)

    def _reap(self) -> None:
        """Its orphans may be the host's to reap, and may hide its death by keeping a pipe."""
        if not self.killed:
            self._group.reap()
            if self._group.has_ended:
                self.kill()
            else:
                self._host.call_later(REAP_EVERY, self._reap)

    def _await_death(self) -> None:
        if not self._group.reap():
            self._host.call_later(LOOK_AGAIN_AFTER, self._await_death)
            return
        try:
            while self._read():
                pass
            self._bury()
        finally:
            self._release()

    def _release(self) -> None:
        self._host.watch(self._reports, 0, self._read)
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


def _blame_file(on_failure: contextlib.ExitStack) -> int:
    if hasattr(os, "memfd_create"):  # which needs no room on any disk; some builds lack it
        descriptor = os.memfd_create("perdure-blame")
    else:
        descriptor, path = tempfile.mkstemp()
        os.unlink(path)
    _keep(on_failure, descriptor)
    os.write(descriptor, bytes(wire.BLAME_SIZE))
    return descriptor
