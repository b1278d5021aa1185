"""Waits of any length, made of short calls, so that none outlives its caller for long."""

from collections.abc import Callable
from typing import TypeVar

from perdure import _checks as check
from perdure._checks import Duration
from perdure._host.link import Link
from perdure._ops import Op
from perdure.actors.calls import Call

T = TypeVar("T")


def wait_for(
    link: Link, ask: Callable[[float], Call[T | None]], timeout: Duration | None, what: str
) -> Op[T]:
    seconds = check.optional_duration("timeout", timeout)
    deadline = float("inf") if seconds is None else link.monotonic() + seconds
    while True:
        answer: T | None = yield ask(max(min(deadline - link.monotonic(), link.longest_wait), 0.0))
        if answer is not None:
            return answer
        if link.monotonic() >= deadline:
            raise TimeoutError(f"{what} after {seconds:g} s; it goes on, so wait again if need be")
