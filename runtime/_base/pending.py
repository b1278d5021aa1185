"""The table of requests that have been sent and not yet answered."""

import itertools
from collections.abc import Iterator
from typing import Generic, TypeVar

W = TypeVar("W")


class PendingRequests(Generic[W]):
    """Numbers each request, from 1, and keeps whatever waits for its answer.

    Any thread or signal handler may use it, since it takes no lock. Each waiter is handed out
    once, by `pop` or by `drain`, so it is answered once. To fail all at the end, set a flag and
    then `drain`; whoever adds a request looks at that flag afterwards.
    """

    __slots__ = ("_numbers", "_waiters")

    def __init__(self) -> None:
        self._numbers = itertools.count(1)
        self._waiters: dict[int, W] = {}

    def __len__(self) -> int:
        return len(self._waiters)

    def add(self, waiter: W) -> int:
        """The request's number, which its answer must quote."""
        self._waiters[number := next(self._numbers)] = waiter
        return number

    def get(self, number: int) -> W | None:
        return self._waiters.get(number)

    def pop(self, number: int) -> W | None:
        """The request's waiter, unless it has been handed out."""
        return self._waiters.pop(number, None)

    def drain(self) -> Iterator[W]:
        """Hand out every waiter, oldest first."""
        for number in list(self._waiters):
            if (waiter := self.pop(number)) is not None:
                yield waiter
