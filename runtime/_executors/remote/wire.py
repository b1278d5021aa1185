"""What a host and an outpost say to each other, and the stream that carries it."""

import os
import sys
from collections.abc import Callable
from selectors import EVENT_READ
from typing import Generic, TypeAlias, TypeVar

from msgspec.msgpack import Decoder

from perdure._executors.outlet import Outlet
from perdure._executors.protocol import ExecutorHost
from perdure._os import forks
from perdure._worker import wire
from perdure.actors.protocol.tasks import Message, Notice, Report, Task

M = TypeVar("M")

# Code travels as bytecode. Raise the number whenever a message changes.
DIALECT = f"Python {sys.version_info.major}.{sys.version_info.minor} and protocol 2"
# Each side beats this often in one `silence_timeout`. Beats are counted, not timed, so a side
# that was itself asleep does not blame the other.
BEATS = 10
READS_PER_TURN = 16


class Hello(Message):
    """An outpost is ready for tasks. The shape of this message must never change."""

    name: str
    dialect: str


class NotStarting(Message):
    """The outpost's worker process has died before it was ready, or is taking long."""

    reason: str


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


class Leave(Message):
    """Let the worker process exit in good order, and then hang up."""


Order: TypeAlias = Welcome | Run | Kill | Recall | Renew | Leave | wire.Load | wire.SetLevels
ToOutpost: TypeAlias = Order | Notice | wire.Served | Beat
FromOutpost: TypeAlias = (
    Hello | NotStarting | Report | wire.Exporting | wire.Log | wire.Fetch | Beat
)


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
        self._incoming, outgoing = map(forks.keep_from_forks, descriptors)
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
            except wire.Garbage as error:
                return self._broken(f"it {wire.GARBAGE} ({error})")
            if len(data) < wire.READ_SIZE:
                return

    def close(self) -> None:
        if self.is_open:
            self.is_open = False
            self._host.watch(self._incoming, 0, self.read)
            forks.close(self._incoming)
            self._outlet.close()
