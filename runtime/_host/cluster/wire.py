"""What the owner and the other replicas say to each other, and the link that carries it.

All of it is typed msgpack, and none of it is code. Replicas of two releases meet in every rolling
deploy, so the shapes of `Chunk`, `Hello`, `Goodbye` and `Manifest` must never change.
"""

from collections.abc import Callable, Iterator
from typing import Generic, TypeAlias, TypeVar

from msgspec import DecodeError, Struct
from msgspec.msgpack import Decoder, encode

from perdure._executors.remote.wire import Kill, Recall
from perdure._os.framing import FrameParser, ProtocolError, put_message
from perdure.actors.protocol.code import FunctionSpec
from perdure.actors.protocol.tasks import Message, Notice, Report, Task
from perdure.storage.schema.graph import PackedGraph

M = TypeVar("M")

VERSION = 1  # raise it for any change but a new call, or a last field with a default
LARGEST_CHUNK = 2**20  # so that a large value never holds up a heartbeat for long


class Offer(Struct, array_like=True):
    """A replica's version of one workflow."""

    graph: PackedGraph
    functions: dict[str, FunctionSpec]
    patches: frozenset[str]
    registered_at: float


class Manifest(Struct, array_like=True):
    """All that a replica can run."""

    executors: frozenset[str]
    offers: dict[str, Offer]


# From a replica to the owner.


class Hello(Message):
    """Opens a link. A process that runs no steps has no manifest."""

    version: int
    manifest: Manifest | None


class Request(Message):
    """A call, encoded apart so that one that the owner lacks fails alone."""

    number: int
    call: bytes


class Registration(Message):
    """A `Register`, whose code stays where it is."""

    number: int
    graph: PackedGraph
    offer: Offer | None


class Declined(Message):
    """The task's executor has no room for it."""

    token: int


class Workers(Message):
    """By executor, how many tasks each worker holds."""

    tasks: dict[str, dict[str, int]]


class Leaving(Message):
    """The replica is closing, and takes no more tasks."""


# From the owner to a replica.


class Response(Message):
    """The result of a request, or its error."""

    number: int
    body: bytes
    is_error: bool = False


# Either way.


class Goodbye(Message):
    """Ends a link. With a `refusal`, another would fare no better."""

    refusal: str | None = None


ToOwner: TypeAlias = (
    Hello | Request | Registration | Report | Declined | Workers | Leaving | Goodbye
)
ToReplica: TypeAlias = Response | Task | Notice | Kill | Recall | Goodbye


class Chunk(Struct, array_like=True):
    """One row of the table `messages`: a numbered piece of one link's bytes."""

    sender: str
    epoch: int
    link: int  # the replica that is not the owner numbers its links, in rising order
    number: int
    data: bytes


Send: TypeAlias = Callable[[str, bytes], None]  # a recipient, and an encoded chunk


class Link(Generic[M]):
    """One end of an ordered stream of messages between the owner of an epoch and one replica.

    A chunk comes twice if the answer to its insert was lost. If one is missing, the link is broken.
    """

    def __init__(
        self, me: str, peer: str, epoch: int, number: int, decoder: "Decoder[M]", send: Send
    ) -> None:
        self._me, self.peer, self.epoch, self.number = me, peer, epoch, number
        self._decode, self._send = decoder.decode, send
        self._parser, self.unsent = FrameParser(), bytearray()
        self._sent = self._received = 0

    def put(self, message: object) -> None:
        put_message(self.unsent, message)

    def flush(self) -> None:
        while self.unsent:
            data = bytes(self.unsent[:LARGEST_CHUNK])
            del self.unsent[:LARGEST_CHUNK]
            self._send(
                self.peer, encode(Chunk(self._me, self.epoch, self.number, self._sent, data))
            )
            self._sent += 1

    def receive(self, chunk: Chunk) -> Iterator[M]:
        """The messages that a chunk completes. It may raise `ProtocolError`."""
        is_ours = (chunk.sender, chunk.epoch, chunk.link) == (self.peer, self.epoch, self.number)
        if not is_ours or chunk.number < self._received:
            return
        if chunk.number > self._received:
            raise ProtocolError("the database has lost a message")
        self._received += 1
        self._parser.unparsed += chunk.data
        for _, body in self._parser.take():
            try:
                yield self._decode(body)
            except DecodeError as error:
                raise ProtocolError(f"a message does not decode: {error}") from None
