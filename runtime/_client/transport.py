"""The interface through which a client's calls reach an engine, in this process or another."""

import time
from abc import ABC, abstractmethod
from typing import Any

from perdure._base.replies import AwaitedReply, BlockingReply
from perdure.actors.protocol.calls import Call, Reply
from perdure.actors.protocol.errors import SystemClosed


def closed() -> SystemClosed:
    """The error for a call that comes after `close`."""
    return SystemClosed("the system is closed; open the directory again to go on")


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

    def perform(self, call: Call[Any], /) -> Any:
        reply = BlockingReply()
        self.submit(call, reply)
        return reply.wait()

    async def perform_async(self, call: Call[Any], /) -> Any:
        reply = AwaitedReply()
        self.submit(call, reply)
        return await reply.future
