"""pykka actors that take turns on one thread. Only this file knows pykka's internal hooks."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import pykka
from pykka._envelope import Envelope

if TYPE_CHECKING:
    from perdure.actors.execution import Execution

__all__ = ["Actor", "Envelope", "Mailbox", "Wake"]


class Wake:
    """Asks an actor to look again at whatever it waits for. A spare one does no harm."""


class Mailbox:
    """An actor's address, and all of it that outlives a crash."""

    __slots__ = ("_queue", "_turns", "actor", "build", "crashes", "executions", "name")

    def __init__(
        self, name: str | int, turns: "deque[Mailbox]", build: "Callable[[Mailbox], Actor]"
    ) -> None:
        self.name = name  # a run's is its number
        self.build = build
        self.actor: Actor | None = None  # built when a message needs it
        self.crashes = 0  # since it last made progress
        self.executions: dict[int, Execution] = {}  # offered or running, by node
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
    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, actor: "Actor | None", owner: type) -> Any:
        if actor is None:
            return self
        pykka.Actor.__init__(actor)
        return vars(actor)[self._name]


class Actor(pykka.Actor):
    """What `on_receive` returns is the reply, sent once its changes have committed.

    These actors stay out of pykka's registry, where a host's `stop_all()` would reach them.
    """

    def __init__(self, mailbox: Mailbox) -> None:
        self.mailbox = mailbox

    # These cost more than a short run's steps do, so pykka sets them up at their first use.
    actor_urn = _SetUpOnUse()
    actor_inbox = _SetUpOnUse()
    actor_stopped = _SetUpOnUse()
    _actor_ref = _SetUpOnUse()

    def salvage(self) -> None:
        """After a crash, hand the store whatever earlier messages had decided."""

    def _create_actor_inbox(self) -> Mailbox:  # type: ignore[override]
        return self.mailbox

    @staticmethod
    def _create_future() -> NoReturn:
        raise RuntimeError("actors share one thread, so a blocking ask would deadlock; use tell")

    def _start_actor_loop(self) -> None:
        """The supervisor's turn loop stands in for a loop of its own."""
