"""The interface through which a client's calls reach an engine, in this process or another."""

import time
from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, NamedTuple

from perdure._base.replies import AwaitedReply, BlockingReply
from perdure.actors.protocol.calls import Call, Reply
from perdure.actors.protocol.errors import SystemClosed

if TYPE_CHECKING:
    from perdure._client.within import Inbox


class ReplicaView(NamedTuple):
    """A system that runs the steps of a store in PostgreSQL."""

    name: str
    joined_at: float
    is_owner: bool


def closed() -> SystemClosed:
    """The error for a call that comes after `close`."""
    return SystemClosed("the system is closed; open the store again to go on")


class Transport(ABC):
    """Carries calls to an engine. `perform` and `perform_async` also wait for the answer."""

    longest_wait = 20.0  # a longer wait is made of several calls

    @abstractmethod
    def submit(self, call: Call[Any], reply: Reply) -> None:
        """Send a call without blocking. `reply` is answered once, from any thread."""

    @abstractmethod
    def close(self, timeout: float) -> None: ...

    def monotonic(self) -> float:
        """The clock by which callers' timeouts run."""
        return time.monotonic()

    def replicas(self) -> list[ReplicaView]:
        """A directory has none."""
        return []

    def inbox(self) -> "Inbox":
        """Where an `Insert` goes. A transport that has one performs those too."""
        raise ValueError("within= needs a store in PostgreSQL, in the connection's own database")

    def perform(self, call: Any, /) -> Any:
        reply = BlockingReply()
        self.submit(call, reply)
        return reply.wait()

    async def perform_async(self, call: Any, /) -> Any:
        reply = AwaitedReply()
        self.submit(call, reply)
        return await reply.future
