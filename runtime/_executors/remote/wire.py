"""What a host and a worker agent say to each other, and the stream that carries it.

A message is tagged with the name of its class, so those names are part of the protocol.
"""

import sys
from collections.abc import Callable
from typing import Generic, TypeAlias, TypeVar

from msgspec.msgpack import Decoder

from perdure._os import forks
from perdure._os.framing import ProtocolError
from perdure._os.poller import Watch
from perdure._os.streams import MessageReader, MessageWriter
from perdure._worker import wire
from perdure.actors.protocol.tasks import Message, Notice, Report, Task

M = TypeVar("M")

# Code travels as bytecode. Raise the number whenever a message changes.
DIALECT = f"Python {sys.version_info.major}.{sys.version_info.minor} and protocol 2"
# Each side sends this many in one `silence_timeout`. They are counted, not timed, so a side
# that was itself asleep does not blame the other.
HEARTBEATS = 10


class Hello(Message):
    """An agent is ready for tasks. The shape of this message must never change."""

    name: str
    dialect: str


class NotStarting(Message):
    """The agent's worker process has died before it was ready, or is taking long."""

    reason: str


class Welcome(Message):
    """The host's answer to `Hello`."""

    silence_timeout: float


class Beat(Message):
    """A heartbeat."""


class Run(Message):
    """Run a task."""

    task: Task
    brief: bool  # others may queue behind it


class Kill(Message):
    """End a task."""

    token: int


class Recall(Message):
    """Give back the tasks that have not begun."""


class Renew(Message):
    """Run later tasks in a new interpreter."""


class Leave(Message):
    """Let the worker process exit in good order, and then hang up."""


Order: TypeAlias = Welcome | Run | Kill | Recall | Renew | Leave | wire.Load | wire.SetLevels
ToAgent: TypeAlias = Order | Notice | wire.Served | Beat
FromAgent: TypeAlias = Hello | NotStarting | Report | wire.Exporting | wire.ServiceRequest | Beat


class Stream(Generic[M]):
    """One side's reader and writer. It owns `descriptors`, the incoming one and the outgoing."""

    def __init__(
        self,
        watch: Watch,
        descriptors: tuple[int, int],
        decoder: "Decoder[M]",
        receive: Callable[[M], None],
        ended: Callable[[ProtocolError | None], None],
    ) -> None:
        incoming, outgoing = map(forks.keep_from_forks, descriptors)
        self.writer = MessageWriter(watch, outgoing)
        self.reader = MessageReader(watch, incoming, decoder, receive, ended)

    def heartbeat(self) -> bool:
        """Send one. False once the other side has been silent for too long."""
        self.writer.put(Beat())
        self.reader.missed_heartbeats += 1
        return self.reader.missed_heartbeats <= HEARTBEATS

    def close(self) -> None:
        self.reader.close()
        self.writer.close()
