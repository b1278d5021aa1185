"""pykka actors that take turns on one thread. Only this file knows pykka's internal hooks."""

from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeAlias

import pykka
from pykka._envelope import Envelope

__all__ = ["WAKE", "Actor", "ActorRef", "ActorSpec", "Envelope", "Mailbox", "Outbox", "Wake"]

Outbox: TypeAlias = "list[tuple[ActorRef, Envelope[Any]]]"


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
        self._outbox.append((self, Envelope(message, reply)))


class Mailbox:
    """An actor's waiting messages, and all else of it that outlives a crash.

    Only the supervisor and the actor itself have it.
    """

    __slots__ = ("_queue", "_turns", "actor", "crashes", "ref", "spec")

    def __init__(self, ref: ActorRef, turns: "deque[Mailbox]", spec: "ActorSpec") -> None:
        self.ref = ref
        self.spec = spec
        self.actor: Actor | None = None  # built when a message needs it
        self.crashes = 0  # since it last made progress
        self._queue: deque[Envelope[Any]] = deque()
        self._turns = turns

    def put(self, envelope: Envelope[Any], /) -> None:
        self._queue.append(envelope)
        self._turns.append(self)

    def put_first(self, envelope: Envelope[Any]) -> None:
        self._queue.appendleft(envelope)
        self._turns.append(self)

    def get(self) -> Envelope[Any]:
        return self._queue.popleft()

    def empty(self) -> bool:
        return not self._queue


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
