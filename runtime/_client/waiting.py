"""Waits of any length, made of short calls, so that none outlives its caller for long."""

from collections.abc import Callable
from typing import TypeVar

from perdure._base import checks as check
from perdure._base.checks import Duration
from perdure._base.ops import Op
from perdure._client.transport import Transport
from perdure.actors.protocol.calls import Call

T = TypeVar("T")


def wait_for(
    link: Transport,
    ask: Callable[[float], Call[T | None]],
    timeout: Duration | None,
    what: str,
    obstacle: Callable[[], Op[str | None]] | None = None,
) -> Op[T]:
    """After `timeout`, `obstacle` may say why more waiting would not help."""
    seconds = check.optional_duration("timeout", timeout)
    deadline = float("inf") if seconds is None else link.monotonic() + seconds
    while True:
        answer: T | None = yield ask(max(min(deadline - link.monotonic(), link.longest_wait), 0.0))
        if answer is not None:
            return answer
        if link.monotonic() >= deadline:
            why = None if obstacle is None else (yield from obstacle())
            advice = why or "it goes on, so wait again if need be"
            raise TimeoutError(f"{what} after {seconds:g} s; {advice}")
