"""Writing messages to another process, without blocking and without SIGPIPE."""

import os
import socket
import stat
from collections.abc import Callable
from functools import partial
from selectors import EVENT_WRITE

from perdure._executors.protocol import ExecutorHost
from perdure._host.sockets import NO_SIGPIPE
from perdure._os import forks
from perdure._worker import wire
from perdure.actors.protocol.tasks import Message


class Outlet:
    """The writing end of a stream, which keeps what the stream has no room for.

    In a host it is always a socket, since only there can one write opt out of SIGPIPE.
    """

    def __init__(self, host: ExecutorHost, descriptor: int) -> None:
        self._host = host
        self._descriptor: int | None = descriptor
        self.unsent = bytearray()
        self._watched = False
        self._socket: socket.socket | None = None
        self._write: Callable[[bytearray], int] = partial(os.write, descriptor)
        if stat.S_ISSOCK(os.fstat(descriptor).st_mode):
            self._socket = sender = socket.socket(fileno=descriptor)
            sender.setblocking(False)
            self._write = lambda data: sender.send(data, NO_SIGPIPE)
        os.set_blocking(descriptor, False)

    def put(self, message: Message) -> None:
        wire.frame_into(self.unsent, message)

    def flush(self) -> None:
        if self._descriptor is None or not self.unsent:
            return
        try:
            del self.unsent[: self._write(self.unsent)]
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
            if self._socket is not None:
                self._socket.detach()
            forks.close(self._descriptor)
            self._descriptor = None
