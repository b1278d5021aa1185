"""A bounded cache of key ranges. Within a page it knows every key, and so which are absent.

That matters since most of the engine's reads look for what is not there: a new run's id, a
snapshot, the record after a log's last.
"""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Mapping
from operator import attrgetter
from typing import TypeAlias

from perdure.storage.backends.protocol import END_OF_KEYS, FIRST_KEY, Batch

Cached: TypeAlias = bytes | int  # a value or, if it is large, only its size

LONGEST_VALUE = 4096
MOST_BYTES = 32 * 2**20
RECORD_OVERHEAD, PAGE_OVERHEAD = 170, 500  # roughly, for Python's objects and a key
MOST_KEYS_PER_PAGE = 1024


class Page:
    """All the records with `start <= key < stop`."""

    __slots__ = ("_keys", "records", "size", "start", "stop", "used")

    def __init__(self, start: bytes, stop: bytes, records: dict[bytes, Cached], used: int) -> None:
        self.start, self.stop, self.records, self.used = start, stop, records, used
        self.size = PAGE_OVERHEAD + sum(map(_size, records.values()))
        self._keys: list[bytes] | None = None

    def keys(self, start: bytes, stop: bytes) -> list[bytes]:
        """Those in a range, in order."""
        if self._keys is None:
            self._keys = sorted(self.records)
        return self._keys[bisect_left(self._keys, start) : bisect_left(self._keys, stop)]

    def put(self, key: bytes, value: bytes | None) -> None:
        if (old := self.records.pop(key, None)) is not None:
            self.size -= _size(old)
        if value is not None:
            self.records[key] = new = cached(value)
            self.size += _size(new)
        if (old is None) != (value is None):
            self._keys = None


class PageCache:
    """Pages that do not overlap. When they take too much room, the least recently used go."""

    def __init__(self) -> None:
        self._starts: list[bytes] = []
        self._pages: list[Page] = []
        self._size = 0
        self._uses = itertools.count()

    def find(self, key: bytes) -> Page | None:
        """The page that would hold the key."""
        place = bisect_right(self._starts, key)
        if place and key < (page := self._pages[place - 1]).stop:
            page.used = next(self._uses)
            return page
        return None

    def find_below(self, key: bytes) -> Page | None:
        """The page that would hold whatever comes just before the key."""
        place = bisect_left(self._starts, key)
        if place and key <= (page := self._pages[place - 1]).stop:
            page.used = next(self._uses)
            return page
        return None

    def gap(self, key: bytes, *, below: bool) -> tuple[bytes, bytes]:
        """The range between two pages in which `find`, or `find_below`, found none."""
        place = (bisect_left if below else bisect_right)(self._starts, key)
        return (
            self._pages[place - 1].stop if place else FIRST_KEY,
            self._starts[place] if place < len(self._starts) else END_OF_KEYS,
        )

    def add(self, start: bytes, stop: bytes, records: Mapping[bytes, Cached]) -> Page:
        """The range must lie in a gap."""
        self._shrink()
        page = Page(start, stop, dict(records), next(self._uses))
        self._insert(page)
        return page

    def apply(self, batch: Batch) -> None:
        """Follow writes to the table. Those that fall in gaps are left for a later read."""
        page, touched = None, {}
        for key in sorted(batch):
            if page is None or key >= page.stop:
                if (page := self.find(key)) is None:
                    continue
                touched[page] = page.size
            page.put(key, batch[key])
        for page, size_before in touched.items():
            self._size += page.size - size_before
            if len(page.records) > MOST_KEYS_PER_PAGE:
                self._split(page)
        self._shrink()

    def _insert(self, page: Page) -> None:
        place = bisect_left(self._starts, page.start)
        self._starts.insert(place, page.start)
        self._pages.insert(place, page)
        self._size += page.size

    def _split(self, page: Page) -> None:
        place, length = bisect_left(self._starts, page.start), MOST_KEYS_PER_PAGE // 2
        del self._starts[place], self._pages[place]
        self._size -= page.size
        keys = page.keys(page.start, page.stop)
        bounds = [page.start, *keys[length::length], page.stop]
        for n, (start, stop) in enumerate(itertools.pairwise(bounds)):
            records = {key: page.records[key] for key in keys[n * length : (n + 1) * length]}
            self._insert(Page(start, stop, records, next(self._uses)))

    def _shrink(self) -> None:
        if self._size <= MOST_BYTES:
            return
        by_use = sorted(self._pages, key=attrgetter("used"), reverse=True)
        while self._size > MOST_BYTES * 7 // 8:
            self._size -= by_use.pop().size
        self._pages = sorted(by_use, key=attrgetter("start"))
        self._starts = [page.start for page in self._pages]


def cached(value: bytes) -> Cached:
    return value if len(value) <= LONGEST_VALUE else len(value)


def _size(value: Cached) -> int:
    return RECORD_OVERHEAD + (0 if isinstance(value, int) else len(value))
