"""Long polling. A wait is a series of short calls, so an abandoned one soon leaves the engine."""

from collections.abc import Callable
from typing import TypeVar

from perdure._base import checks as check
from perdure._base.checks import Duration
from perdure._base.ops import Op
from perdure._client.transport import Transport
from perdure.actors.protocol.calls import Call

T = TypeVar("T")


def wait_for(
    transport: Transport,
    ask: Callable[[float], Call[T | None]],
    timeout: Duration | None,
    what: str,
    obstacle: Callable[[], Op[str | None]] | None = None,
) -> Op[T]:
    """Repeat the call `ask(seconds)` until its answer is not None.

    After `timeout` this raises a `TimeoutError` that begins with `what`, and has what `obstacle`
    says is in the way.
    """
    seconds = check.optional_duration("timeout", timeout)
    deadline = float("inf") if seconds is None else transport.monotonic() + seconds
    while True:
        answer: T | None = yield ask(
            max(min(deadline - transport.monotonic(), transport.longest_wait), 0.0)
        )
        if answer is not None:
            return answer
        if transport.monotonic() >= deadline:
            why = None if obstacle is None else (yield from obstacle())
            advice = why or "it goes on, so wait again if need be"
            raise TimeoutError(f"{what} after {seconds:g} s; {advice}")
