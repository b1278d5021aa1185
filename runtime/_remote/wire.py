"""What a host and an outpost say to each other, and the stream that carries it."""

import os
import sys
from collections.abc import Callable
from selectors import EVENT_READ
from typing import Generic, TypeAlias, TypeVar

from msgspec import DecodeError
from msgspec.msgpack import Decoder

from perdure import _forks
from perdure._executors.child import Outlet
from perdure._executors.protocol import ExecutorHost
from perdure._worker import wire
from perdure.actors.tasks import Message, Notice, Report, Task

M = TypeVar("M")

# Code travels as bytecode. Raise the number whenever a message changes.
DIALECT = f"Python {sys.version_info.major}.{sys.version_info.minor} and protocol 1"
# Each side beats this often in one `silence_timeout`. Beats are counted, not timed, so a side
# that was itself asleep does not blame the other.
BEATS = 10
READS_PER_TURN = 16


class Hello(Message):
    """An outpost's first message. Its shape must never change."""

    name: str
    dialect: str


class Welcome(Message):
    silence_timeout: float


class Beat(Message):
    pass


class Run(Message):
    task: Task
    brief: bool  # others may queue behind it


class Kill(Message):
    token: int


class Recall(Message):
    pass


class Renew(Message):
    """Run later tasks in a new interpreter."""


Order: TypeAlias = Welcome | Run | Kill | Recall | Renew | wire.Load | wire.SetLevels
ToOutpost: TypeAlias = Order | Notice | wire.Served | Beat
FromOutpost: TypeAlias = Hello | Report | wire.Log | wire.Fetch | Beat


class Stream(Generic[M]):
    """One side's end, whose descriptors it owns.

    `broken` is called when nothing more will come: with the fault, or with None at a plain end.
    """

    def __init__(
        self,
        host: ExecutorHost,
        descriptors: tuple[int, int],
        decoder: "Decoder[M]",
        receive: Callable[[M], None],
        broken: Callable[[str | None], None],
    ) -> None:
        self._host, self._receive, self._broken = host, receive, broken
        self._incoming, outgoing = map(_forks.keep_from_forks, descriptors)
        self._outlet = Outlet(host, outgoing)
        self._frames = wire.Frames(decoder)
        self.put, self.flush = self._outlet.put, self._outlet.flush
        self.is_open = True
        self.missed_beats = 0
        os.set_blocking(self._incoming, False)
        host.watch(self._incoming, EVENT_READ, self.read)

    def beat(self) -> bool:
        """False once the other side has been silent for too long."""
        self.put(Beat())
        self.missed_beats += 1
        return self.missed_beats <= BEATS

    def read(self) -> None:
        for _ in range(READS_PER_TURN):
            try:
                data = os.read(self._incoming, wire.READ_SIZE)
            except BlockingIOError:
                return
            except ConnectionError:
                data = b""
            if not data:
                return self._broken(None)
            self.missed_beats = 0
            try:
                for message in self._frames.feed(data):
                    self._receive(message)
                    if not self.is_open:
                        return
            except DecodeError as error:
                return self._broken(f"it sent something that is not a message ({error})")
            if len(data) < wire.READ_SIZE:
                return

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._host.watch(self._incoming, 0, self.read)
            _forks.close(self._incoming)
            self._outlet.close()
