"""One worker process, seen from the host: its pipes, its tickets and its death. Nothing blocks."""

import contextlib
import fcntl
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable
from selectors import EVENT_READ, EVENT_WRITE, PollSelector

from msgspec import DecodeError
from msgspec.msgpack import Decoder

from perdure import _forks
from perdure._executors.protocol import ExecutorHost
from perdure._shipping import search_path
from perdure._worker import wire
from perdure.actors.tasks import Message

# A fresh interpreter: it copies none of the host's locks, and never runs the host's script again.
BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[2:]; "
    "from perdure._worker.main import main; main(sys.argv[1])"
)
READS_PER_TURN = 16
LOOK_AGAIN_AFTER = 0.002

_decoder: Decoder[wire.FromWorker] = Decoder(wire.FromWorker)


class Outlet:
    """The writing end of a pipe, which keeps what the pipe has no room for."""

    def __init__(self, host: ExecutorHost, descriptor: int) -> None:
        self._host = host
        self._descriptor: int | None = descriptor
        self.unsent = bytearray()
        self._watched = False
        os.set_blocking(descriptor, False)

    def put(self, message: Message) -> None:
        wire.frame_into(self.unsent, message)

    def flush(self) -> None:
        if self._descriptor is None or not self.unsent:
            return
        try:
            del self.unsent[: os.write(self._descriptor, self.unsent)]
        except BlockingIOError:
            pass
        except ConnectionError:
            self.unsent.clear()  # the reading side will tell of the death
        if self._watched != bool(self.unsent):
            self._watched = not self._watched
            self._host.watch(self._descriptor, EVENT_WRITE if self._watched else 0, self.flush)

    def close(self) -> None:
        if self._descriptor is not None:
            self._host.watch(self._descriptor, 0, self.flush)
            _forks.close(self._descriptor)
            self._descriptor = None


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
            with _forks.held_off:
                orders, notices, reports, tickets, lifeline = (_pipe(on_failure) for _ in range(5))
                blame = _blame_file(on_failure)
            os.set_blocking(tickets[0], False)
            theirs = wire.Pipes(
                orders[0], notices[0], reports[1], tickets[0], lifeline[0], blame, host.lock
            )
            self._process = _start(theirs)
            on_failure.pop_all()
        for descriptor in (theirs.orders, theirs.notices, theirs.reports, theirs.lifeline):
            _forks.close(descriptor)
        self.pid = self._process.pid
        self.orders, self.notices = Outlet(host, orders[1]), Outlet(host, notices[1])
        self.killed = False
        self._reports, self._tickets, self._blame = reports[0], tickets, blame
        self._descriptors = [reports[0], *tickets, lifeline[1], blame]
        self._frames = wire.Frames(_decoder)
        self._unissued = bytearray()
        os.set_blocking(self._reports, False)
        host.watch(self._reports, EVENT_READ, self._read)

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

    def cause_of_death(self) -> str:
        status = self._process.returncode
        if status >= 0:
            return f"its worker exited with status {status}"
        names = {member.value: member.name for member in signal.Signals}
        return f"its worker was killed by {names.get(-status, f'signal {-status}')}"

    def kill(self) -> None:
        if not self.killed:
            self._kill_group()
            self._host.watch(self._reports, 0, self._read)
            self._host.call_later(0, self._await_death)

    def close(self, patience: float) -> None:
        """Give it `patience` to exit by itself, then end it and whatever it has started."""
        if not self.killed:
            with PollSelector() as selector:  # the pipe's end comes when the process exits
                selector.register(self._reports, EVENT_READ)
                selector.select(patience)
        self._kill_group()
        self._process.wait()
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
            except DecodeError:  # a step has written to a descriptor that is not its own
                self.kill()
                return False
            if len(data) < wire.READ_SIZE:
                return False
        return True

    def _kill_group(self) -> None:
        # Only before the process is reaped: until then its id cannot belong to another group.
        if not self.killed:
            self.killed = True
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)

    def _await_death(self) -> None:
        if self._process.poll() is None:
            self._host.call_later(LOOK_AGAIN_AFTER, self._await_death)
            return
        while self._read():
            pass
        self._bury()
        self._release()

    def _release(self) -> None:
        self._host.watch(self._reports, 0, self._read)
        self.orders.close()
        self.notices.close()
        while self._descriptors:
            _forks.close(self._descriptors.pop())


def _start(pipes: wire.Pipes) -> "subprocess.Popen[bytes]":
    flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
    process = subprocess.Popen(
        [sys.executable, *flags, "-c", BOOTSTRAP, ",".join(map(str, pipes)), *search_path()],
        stdin=subprocess.DEVNULL,
        # In a host that was started without them, their numbers belong to other files by now.
        stdout=None if sys.__stdout__ else subprocess.DEVNULL,
        stderr=None if sys.__stderr__ else subprocess.DEVNULL,
        pass_fds=pipes,
        start_new_session=True,
    )
    # Have the kernel end the group when the host dies, even inside a C call. Elsewhere that is
    # left to the worker's thread that reads notices.
    if sys.platform == "linux":
        fcntl.fcntl(pipes.lifeline, fcntl.F_SETSIG, signal.SIGKILL)
        fcntl.fcntl(pipes.lifeline, fcntl.F_SETOWN, -process.pid)
        fcntl.fcntl(pipes.lifeline, fcntl.F_SETFL, os.O_ASYNC)
    return process


def _pipe(on_failure: contextlib.ExitStack) -> tuple[int, int]:
    ends = os.pipe()
    for end in ends:
        on_failure.callback(_forks.close, _forks.keep_from_forks(end))
    return ends


def _blame_file(on_failure: contextlib.ExitStack) -> int:
    if hasattr(os, "memfd_create"):  # which needs no room on any disk; some builds lack it
        descriptor = os.memfd_create("perdure-blame")
    else:
        descriptor, path = tempfile.mkstemp()
        os.unlink(path)
    on_failure.callback(_forks.close, _forks.keep_from_forks(descriptor))
    os.write(descriptor, bytes(wire.BLAME_SIZE))
    return descriptor
