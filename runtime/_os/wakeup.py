"""Wakes a thread that sleeps on descriptors."""

import contextlib
import socket

from perdure._host.sockets import NO_SIGPIPE
from perdure._os import forks


class Bell:
    def __init__(self) -> None:
        with forks.held_off:
            self._rope, self._ear = socket.socketpair()
        self._rope.setblocking(False)
        self.descriptor = self._ear.fileno()
        self.is_heeded = False  # set it before looking for work, so that none slips in unheard

    def ring(self) -> None:
        if self.is_heeded:
            self.is_heeded = False
            with contextlib.suppress(OSError):  # it is ringing already, or has been closed
                self._rope.send(b"\0", NO_SIGPIPE)

    def silence(self) -> None:
        self._ear.recv(4096)

    def close(self) -> None:
        self._rope.close()
        self._ear.close()
