"""Recent writes in memory, and how they are laid over the older records that they hide."""

import heapq
from bisect import bisect_left, insort
from collections.abc import Iterable, Iterator
from itertools import islice
from operator import itemgetter
from typing import TypeVar

from perdure.storage.backends.protocol import Batch

V = TypeVar("V")

MOST_INSERTED = 64  # new keys; for more than that, sorting all is quicker


class Memtable:
    """Writes in key order. A deletion is kept too, as None, so that it hides an older record."""

    def __init__(self) -> None:
        self.entries: dict[bytes, bytes | None] = {}
        self._keys: list[bytes] = []  # as of the last scan

    def update(self, batch: Batch) -> None:
        self.entries.update(batch)

    def clear(self) -> None:
        self.entries, self._keys = {}, []

    def lay_over(
        self, older: Iterator[tuple[bytes, bytes]], start: bytes, stop: bytes, *, reverse: bool
    ) -> Iterator[tuple[bytes, bytes]]:
        """`older`, a scan from `start` to `stop`, with these writes applied to it."""
        keys, entries = self._keys, self.entries
        if (added := len(entries) - len(keys)) > MOST_INSERTED:
            keys += islice(entries, len(keys), None)
            keys.sort()
        else:
            for key in islice(reversed(entries), added):
                insort(keys, key)
        places = range(bisect_left(keys, start), bisect_left(keys, stop))
        newer = ((keys[i], entries[keys[i]]) for i in (reversed(places) if reverse else places))
        return overlay(older, newer, reverse=reverse) if places else older


def overlay(
    older: Iterable[tuple[bytes, V]], newer: Iterable[tuple[bytes, V | None]], *, reverse: bool
) -> Iterator[tuple[bytes, V]]:
    """Merge two sorted scans. A newer record hides an older one, and None deletes it."""
    last = None
    for key, value in heapq.merge(newer, older, key=itemgetter(0), reverse=reverse):
        if key != last and value is not None:
            yield key, value
        last = key
