"""The host's side of a driver process. Its calls block, so they are made on workers' threads."""

import array
import contextlib
import os
import select
import socket
import sys
import threading
from collections.abc import Iterator

from perdure._os import forks
from perdure._os.framing import READ_SIZE, put_frame
from perdure._os.process_group import ProcessGroup
from perdure._os.sockets import NO_SIGPIPE

BOOTSTRAP = (
    "import sys; sys.path[:] = sys.argv[1:]; from perdure._executors.ray.driver import main; main()"
)
REQUESTED = b"\0"  # the driver has reached the cluster, and asked it for an actor
LONGEST_REASON = 600


class SharedDriver:
    """The one driver that an executor's workers share, counted by its users.

    It ends with its last worker, so one that has lost its cluster is not reused.
    """

    def __init__(self, settings: bytes) -> None:
        self._settings = settings
        self._lock = threading.Lock()
        self._driver: DriverProcess | None = None
        self._users = 0

    @property
    def has_connected(self) -> bool:
        return (driver := self._driver) is not None and driver.has_connected

    @contextlib.contextmanager
    def use(self) -> Iterator["DriverProcess"]:
        with self._lock:
            driver = self._driver = self._driver or DriverProcess(self._settings)
            self._users += 1
        try:
            yield driver
        finally:
            with self._lock:
                self._users -= 1
                if not self._users:
                    self._driver = None
                    driver.close()


class DriverProcess:
    """A running driver, and the socket on which it is handed connections."""

    def __init__(self, settings: bytes) -> None:
        self.has_connected = False
        with contextlib.ExitStack() as on_failure:
            self._control, theirs = on_failure.enter_context(_private_pair())
            arguments = ["-c", BOOTSTRAP, *map(os.path.abspath, sys.path)]
            self._process = ProcessGroup(arguments, stdin=theirs.fileno())
            on_failure.callback(self._kill)
            _close(theirs)
            put_frame(frame := bytearray(), settings)
            self._control.sendall(frame, NO_SIGPIPE)
            self._cleanup = on_failure.pop_all()

    def relay(self, connection: socket.socket) -> None:
        """Have an actor serve `connection`, until the host hangs up or this raises why not."""
        with _private_pair() as (status, theirs):
            # Not `socket.send_fds`, which drops its flags.
            descriptors = array.array("i", [connection.fileno(), theirs.fileno()])
            rights = (socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors)
            self._control.sendmsg([b"+"], [rights], NO_SIGPIPE)
            _close(theirs)
            said = b""
            while _await_status(status, connection):
                if not (data := status.recv(READ_SIZE)):
                    raise ConnectionError(_shorten(said.removeprefix(REQUESTED)))
                said += data
                self.has_connected |= said.startswith(REQUESTED)

    def close(self) -> None:
        self._cleanup.close()

    def _kill(self) -> None:
        self._process.kill()
        self._process.wait()


def await_hang_up(connection: socket.socket) -> None:
    """Wait until the other end is closed, reading nothing."""
    poller = select.poll()
    poller.register(connection, select.POLLHUP)
    poller.poll()


def _await_status(status: socket.socket, connection: socket.socket) -> bool:
    """False if the host has hung up on `connection` instead."""
    poller = select.poll()
    poller.register(status, select.POLLIN)
    poller.register(connection, select.POLLHUP)
    return connection.fileno() not in dict(poller.poll())


def _shorten(reason: bytes) -> str:
    """On one line. Of a long one the end is kept too, since a traceback has its cause there."""
    text = " ".join(reason.decode(errors="replace").split()) or "Ray's driver has exited"
    half = LONGEST_REASON // 2
    return text if len(text) <= LONGEST_REASON else f"{text[:half]} … {text[-half:]}"


@contextlib.contextmanager
def _private_pair() -> Iterator[tuple[socket.socket, socket.socket]]:
    """A forked child that kept either end would hide its closing."""
    with forks.held_off:
        pair = socket.socketpair()
        for end in pair:
            forks.keep_from_forks(end.fileno())
            end.setblocking(True)  # whatever default timeout the host has set
    try:
        yield pair
    finally:
        for end in pair:
            _close(end)


def _close(end: socket.socket) -> None:
    if (descriptor := end.detach()) >= 0:
        forks.close(descriptor)
