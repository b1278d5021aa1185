"""The order in which ready steps go: by priority, then with accounts taking turns, then by age."""

import heapq
from collections.abc import Container, Iterator
from typing import Any, ClassVar, Generic, Protocol, TypeVar


class Waiter(Protocol):
    """Whatever waits for its turn."""

    is_placeholder: ClassVar[bool]  # so it goes after the steps that have its order
    priority: int
    account: str | None
    order: int  # the lowest goes first
    ticket: int  # from when it first waited, to break ties; 0 until then
    wanted: bool


W = TypeVar("W", bound=Waiter)


class Turns(Generic[W]):
    """A priority queue with round-robin among accounts. `tickets` counts up from 1."""

    __slots__ = ("_by_account", "_tickets", "rotation", "size")

    def __init__(self, tickets: Iterator[int]) -> None:
        self._tickets = tickets
        self._by_account: dict[tuple[int, str | None], list[tuple[int, bool, int, W]]] = {}
        # A heap of [minus a priority, an account's ticket, its heap of that priority].
        self.rotation: list[list[Any]] = []
        self.size = 0

    @property
    def first(self) -> W:
        waiter: W = self.rotation[0][2][0][3]
        return waiter

    def push(self, waiter: W) -> None:
        key, ticket = (waiter.priority, waiter.account), next(self._tickets)
        waiter.ticket = waiter.ticket or ticket
        entry = waiter.order, waiter.is_placeholder, waiter.ticket, waiter
        self.size += 1
        if key in self._by_account:
            heapq.heappush(self._by_account[key], entry)
        else:
            heap = self._by_account[key] = [entry]
            heapq.heappush(self.rotation, [-waiter.priority, ticket, heap])

    def pop(self, *, had_turn: bool) -> None:
        """Remove the first. If it `had_turn`, its account goes behind the others."""
        turn = self.rotation[0]
        waiter = heapq.heappop(turn[2])[3]
        self.size -= 1
        if not turn[2]:
            heapq.heappop(self.rotation)
            del self._by_account[waiter.priority, waiter.account]
        elif had_turn:
            turn[1] = next(self._tickets)
            heapq.heapreplace(self.rotation, turn)

    def goes_before(self, other: "Turns[W]") -> bool:
        """Whether its first would go before the first of `other`, were they in one queue."""
        mine, theirs = self.first, other.first
        if mine.priority == theirs.priority and mine.account == theirs.account:
            return mine.order < theirs.order
        return self.rotation[0][:2] < other.rotation[0][:2]

    def remove_unwanted(self, kept: Container[W]) -> int:
        """The result is how many are left."""
        for key, heap in list(self._by_account.items()):
            heap[:] = sorted(entry for entry in heap if entry[3].wanted or entry[3] in kept)
            if not heap:
                del self._by_account[key]
        self.rotation = sorted(turn for turn in self.rotation if turn[2])
        self.size = sum(map(len, self._by_account.values()))
        return self.size
