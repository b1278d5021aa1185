"""What a store needs of the place where its bytes live."""

import heapq
from collections.abc import Iterable, Iterator, Mapping
from operator import itemgetter
from typing import Protocol, Self, TypeAlias, TypeVar

V = TypeVar("V")
Batch: TypeAlias = Mapping[bytes, bytes | None]  # None deletes the key


class Backend(Protocol):
    """An ordered map of bytes with atomic, durable batches. One thread uses it at a time."""

    def get(self, key: bytes) -> bytes | None: ...

    def scan(
        self, start: bytes, stop: bytes, *, reverse: bool = False
    ) -> Iterator[tuple[bytes, bytes]]:
        """The records with `start <= key < stop`. A commit ends the iterator's life."""

    def commit(self, batch: Batch) -> None:
        """Apply all of `batch` or none. After `StorageError` either may be true."""

    def begin_copy(self, destination: str | None) -> Self:
        """An empty backend, to become a backup at `destination` or, with None, to replace this."""

    def finish_copy(self, copy: Self) -> None:
        """Put a filled copy in its place, atomically."""

    def abandon_copy(self, copy: Self) -> None: ...

    def spend_reserve(self) -> None:
        """Give the disk space that was held back to the file system. It never raises."""

    def has_room(self) -> bool:
        """Try to take a spent reserve back, and say whether ordinary writes may go on.

        After False the reserve's room is still free. Like a commit, it ends the life of scans.
        """

    def close(self) -> None: ...


def overlay(
    older: Iterable[tuple[bytes, V]], newer: Iterable[tuple[bytes, V | None]], *, reverse: bool
) -> Iterator[tuple[bytes, V]]:
    """Merge two sorted scans. A newer record hides an older one, and None deletes it."""
    last = None
    for key, value in heapq.merge(newer, older, key=itemgetter(0), reverse=reverse):
        if key != last and value is not None:
            yield key, value
        last = key
