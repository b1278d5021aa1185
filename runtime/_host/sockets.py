"""The owner's Unix socket: its address, who is at the other end, and frames that never block."""

import contextlib
import os
import socket
import struct
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from perdure._os import forks
from perdure._os.framing import FrameParser, put_frame
from perdure._os.sockets import NO_SIGPIPE
from perdure.storage.backends.lmdb.directory import Directory, permission_advice
from perdure.storage.descriptors import open_file
from perdure.storage.errors import StorageError

LONGEST_ADDRESS = 100  # bytes; the kernels take 104 or 108
READ_SIZE = 2**18
HEADER = struct.Struct("!BQQ")  # a frame's kind, the number of its call, and its body's size


class Channel:
    """One end of a connection. Its methods raise `OSError` once that is of no more use."""

    def __init__(self, connected: socket.socket, largest_frame: int = sys.maxsize) -> None:
        self._socket = connected
        self._parser = FrameParser(HEADER, largest_frame)
        self.take = self._parser.take
        self.descriptor = connected.fileno()
        self.unsent = bytearray()

    def put(self, kind: int, number: int = 0, body: bytes = b"") -> None:
        put_frame(self.unsent, body, HEADER, kind, number)

    def flush(self) -> None:
        with contextlib.suppress(BlockingIOError):
            while self.unsent:
                del self.unsent[: self._socket.send(self.unsent, NO_SIGPIPE)]

    def fill(self) -> bool:
        """Read what has arrived, for `take`. False if nothing has."""
        try:
            data = self._socket.recv(READ_SIZE)
        except BlockingIOError:
            return False
        if not data:
            raise ConnectionResetError("the other end has closed")
        self._parser.unparsed += data
        return True

    def is_to_same_user(self) -> bool:
        if sys.platform == "linux":
            credentials = self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        else:
            credentials = self._socket.getsockopt(0, socket.LOCAL_PEERCRED, 76)
        user: int = struct.unpack_from("II", credentials)[1]  # second in both structures
        return user == os.geteuid()

    def close(self) -> None:
        close(self._socket)


def path_in(directory: Directory) -> Path:
    return directory.path / "owner.sock"


def listen(directory: Directory) -> socket.socket:
    """Only for the holder of the lock, since it replaces the last owner's socket."""
    path = path_in(directory)
    path.unlink(missing_ok=True)
    with _new_socket() as listener, _address(path) as address:
        listener.bind(address)
        path.chmod(0o600)  # nobody can connect before `listen`
        listener.listen(socket.SOMAXCONN)
    return listener


def accept(listener: socket.socket) -> socket.socket:
    with forks.held_off:
        return _private(listener.accept()[0])


def connect(directory: Directory) -> Channel | None:
    """A connection to the owner, unless nobody listens just now."""
    try:
        with _new_socket() as caller, _address(path_in(directory)) as address:
            caller.connect(address)
    except (FileNotFoundError, ConnectionError, BlockingIOError):
        return None
    except PermissionError as error:
        raise StorageError(f"cannot reach {path_in(directory)}; {permission_advice()}") from error
    return Channel(caller)


def close(private: socket.socket) -> None:
    forks.close(private.detach())


@contextlib.contextmanager
def _new_socket() -> Iterator[socket.socket]:
    """It is closed only if the block raises."""
    with forks.held_off:
        new = _private(socket.socket(socket.AF_UNIX))
    try:
        yield new
    except BaseException:
        close(new)
        raise


def _private(new: socket.socket) -> socket.socket:
    forks.keep_from_forks(new.fileno())  # or the other end would not see this process die
    new.setblocking(False)
    return new


@contextlib.contextmanager
def _address(path: Path) -> Iterator[str]:
    """A path that is too long for a socket is reached through a short link to its directory."""
    if len(os.fsencode(path)) <= LONGEST_ADDRESS:
        yield str(path)
    elif os.path.isdir("/proc/self/fd"):  # a link that takes no room, should the disk be full
        descriptor = open_file(path.parent, os.O_RDONLY)
        try:
            yield f"/proc/self/fd/{descriptor}/{path.name}"
        finally:
            os.close(descriptor)
    else:
        with tempfile.TemporaryDirectory(prefix="perdure-", dir="/tmp") as short:
            os.symlink(path.parent, f"{short}/store")
            yield f"{short}/store/{path.name}"
