"""What a worker and its pool say to each other, and the framing of it."""

from collections.abc import Iterator
from typing import Any, Generic, NamedTuple, TypeAlias, TypeVar

import msgspec

from perdure.actors.protocol.tasks import Message, Notice, Report, Task

M = TypeVar("M")

HEADER_SIZE = TICKET_SIZE = 8
READ_SIZE = 2**16
# The words of the blame file. Each is the token of an async step, or 0.
ON_THE_LOOP, LOADING = range(2)
BLAME_SIZE = 2 * TICKET_SIZE
GARBAGE = "sent something that is not a message"


class Pipes(NamedTuple):
    """The descriptors that a worker is started with.

    A worker begins a task only if it can read that task's token from `tickets`. The pool takes
    tasks back by reading the same pipe, so each is either begun or recalled, and never both.
    """

    orders: int
    notices: int  # read by a thread of its own, since the main one may be in a step
    reports: int
    tickets: int
    lifeline: int  # never written to; its closing means that the host is dead
    blame: int  # a file that says whose code is running, for when the worker cannot
    lock: int  # the owner's; while a worker lives, no other system takes over
    stderr: int  # the host's; until the worker is ready, its own is a pipe that the host reads


class Load(Message):
    workflow: str
    shipment: bytes


class SetLevels(Message):
    levels: dict[str, int]


class Stop(Message):
    """Cancel an async step."""

    token: int


class Served(Message):
    request: int
    value: bytes | None


class EarlyOutput(Message):
    """What the worker wrote to standard error before it was ready."""

    data: bytes


class Ready(Message):
    pass


class Exporting(Message):
    """A worker on its way out has begun, or finished, exporting its spans."""

    is_under_way: bool


class Log(Message):
    request: int
    fields: dict[str, Any]


class Fetch(Message):
    """Asks for a name in the host's `__main__`."""

    request: int
    name: str


Order: TypeAlias = Task | Load | SetLevels
Interjection: TypeAlias = Notice | Stop | Served | EarlyOutput
FromWorker: TypeAlias = Report | Ready | Exporting | Log | Fetch

_encode = msgspec.msgpack.Encoder().encode


def frame_into(buffer: bytearray, message: Message) -> None:
    body = _encode(message)
    buffer += len(body).to_bytes(HEADER_SIZE)
    buffer += body


class Garbage(Exception):
    """The other side has sent something that is not a message, or that it has no reason to send."""


class Frames(Generic[M]):
    """Cuts a stream of bytes into messages."""

    def __init__(self, decoder: "msgspec.msgpack.Decoder[M]") -> None:
        self._decode = decoder.decode
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[M]:
        buffer = self._buffer
        buffer += data
        while len(buffer) >= (end := HEADER_SIZE + int.from_bytes(buffer[:HEADER_SIZE])):
            body = buffer[HEADER_SIZE:end]
            del buffer[:end]
            try:
                message = self._decode(body)
            except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
                raise Garbage(error) from None
            yield message
        if buffer and any(buffer[:3]):  # a size of a terabyte or more, which would never arrive
            raise Garbage(f"it begins with {bytes(buffer[:80])!r}")
