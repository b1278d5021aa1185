"""pykka actors that take turns on one thread. Only this file knows pykka's internal hooks."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeAlias

import pykka
from pykka._envelope import Envelope

__all__ = ["WAKE", "Actor", "ActorRef", "ActorSpec", "Mailbox", "Outbox", "Wake"]

# Every actor's waiting messages, oldest first, each with its receiver and its reply.
Outbox: TypeAlias = "deque[tuple[ActorRef, object, Any]]"


class Wake:
    """Asks an actor to look again at whatever it waits for. A spare one does no harm."""


WAKE = Wake()


class ActorRef:
    """An actor's address, which is all that others have of it.

    Unlike pykka's own reference, it stays good when the actor is rebuilt after a crash.
    """

    __slots__ = ("_outbox", "name")

    def __init__(self, name: str | int, outbox: Outbox) -> None:
        self.name = name  # a run's is its number
        self._outbox = outbox

    def tell(self, message: object, reply: Any = None) -> None:
        """Send a message. If a handler sends it and then raises, it is never delivered."""
        self._outbox.append((self, message, reply))


class Mailbox:
    """The inbox that pykka sees, and all of an actor that outlives a crash.

    Only the supervisor and the actor itself have it. Its messages wait in the one `Outbox`.
    """

    __slots__ = ("actor", "crashes", "ref", "spec")

    def __init__(self, ref: ActorRef, spec: "ActorSpec") -> None:
        self.ref = ref
        self.spec = spec
        self.actor: Actor | None = None  # built when a message needs it
        self.crashes = 0  # since it last made progress

    def put(self, envelope: Envelope[Any], /) -> None:
        self.ref.tell(envelope.message, envelope.reply_to)

    def peek(self) -> object:
        """The message that is to be delivered next of all, if it is for this actor."""
        outbox = self.ref._outbox
        return outbox[0][1] if outbox and outbox[0][0] is self.ref else None


class _SetUpOnUse:
    """An attribute of pykka's that is set up when it is first read."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, actor: "Actor | None", owner: type) -> Any:
        if actor is None:
            return self
        pykka.Actor.__init__(actor)
        return vars(actor)[self._name]


class Actor(pykka.Actor):
    """An actor. What `on_receive` returns is the reply, sent once its changes have committed.

    These actors stay out of pykka's registry, where a host's `stop_all()` would reach them.
    """

    def __init__(self, mailbox: Mailbox) -> None:
        self._mailbox = mailbox

    # These cost more than a short run's steps do, so pykka sets them up at their first use.
    actor_urn = _SetUpOnUse()
    actor_inbox = _SetUpOnUse()
    actor_stopped = _SetUpOnUse()
    _actor_ref = _SetUpOnUse()

    def _create_actor_inbox(self) -> Mailbox:  # type: ignore[override]
        return self._mailbox

    @staticmethod
    def _create_future() -> NoReturn:
        raise RuntimeError("actors share one thread, so a blocking ask would deadlock; use tell")

    def _start_actor_loop(self) -> None:
        """The supervisor's turn loop stands in for a loop of its own."""


class ActorSpec(NamedTuple):
    """How the supervisor treats one kind of actor."""

    build: Callable[[Mailbox], Actor]  # from what is stored
    # For one that cannot get past its crash. Without this, it is tried again after a rest.
    give_up: Callable[[ActorRef, Exception], None] | None = None
