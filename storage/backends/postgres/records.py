"""Reading a store: the table `records` through a cache, under the batches that are not folded."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Protocol

import msgspec

from perdure.storage.backends.memtable import Memtable
from perdure.storage.backends.postgres.connection import Parameter, Rows
from perdure.storage.backends.postgres.page_cache import (
    LONGEST_VALUE,
    Cached,
    Page,
    PageCache,
    cached,
)
from perdure.storage.backends.protocol import NEWEST_FORMAT, Batch
from perdure.storage.errors import CorruptStore

NEIGHBOURS = 32  # fetched on each side of a key, since runs are often read in their order
FIRST_PAGE, LARGEST_PAGE = 64, 1024  # of a scan
BYTES_PER_FETCH = 4 * 2**20  # of large values

_decode_batch = msgspec.msgpack.Decoder(dict[bytes, bytes | None]).decode


class Read(Protocol):
    """Calls a function of the schema."""

    def __call__(self, function: str, /, *arguments: Parameter) -> Rows: ...


def columns(batch: Batch) -> tuple[list[bytes], list[bytes], list[bytes]]:
    """The keys that a batch writes, their values, and the keys that it deletes."""
    keys = sorted(batch)
    written = [key for key in keys if batch[key] is not None]
    values = [batch[key] or b"" for key in written]
    return written, values, [key for key in keys if batch[key] is None]


class RecordTable:
    """The table alone. Nobody else may change it, and `cache` must be told of each change."""

    def __init__(self, read: Read) -> None:
        self._read = read
        self.cache = PageCache()

    def get(self, key: bytes) -> bytes | None:
        page = self.cache.find(key) or self._fetch(key, NEIGHBOURS, NEIGHBOURS)
        value = page.records.get(key)
        return self._values([key])[key] if isinstance(value, int) else value

    def get_many(self, keys: Sequence[bytes]) -> dict[bytes, bytes | None]:
        """One round trip at most. Each key that is fetched is cached, as a page of its own."""
        found: dict[bytes, bytes | None] = {}
        for key in keys:
            page = self.cache.find(key)
            if page is not None and not isinstance(value := page.records.get(key), int):
                found[key] = value
        if missing := [key for key in keys if key not in found]:
            fetched = self._values(missing)
            for key in missing:
                found[key] = value = fetched.get(key)
                if self.cache.find(key) is None:
                    self.cache.add(key, key + b"\0", {} if value is None else {key: cached(value)})
        return found

    def scan(self, start: bytes, stop: bytes, reverse: bool) -> Iterator[tuple[bytes, bytes]]:
        length = FIRST_PAGE
        while start < stop:
            if (page := self.cache.find_below(stop) if reverse else self.cache.find(start)) is None:
                page = self._fetch(stop, length, 0) if reverse else self._fetch(start, 0, length)
                length = min(4 * length, LARGEST_PAGE)
            keys = page.keys(start, stop)
            yield from self._with_values(keys[::-1] if reverse else keys, page.records)
            start, stop = (start, page.start) if reverse else (page.stop, stop)

    def _with_values(
        self, keys: list[bytes], records: dict[bytes, Cached]
    ) -> Iterator[tuple[bytes, bytes]]:
        large: dict[bytes, bytes | None] = {}
        for place, key in enumerate(keys):
            if isinstance(records[key], int) and key not in large:
                wanted = list(_large_ones(keys[place:], records))
                large = dict.fromkeys(wanted) | self._values(wanted)
            value = large.get(key, records[key])
            if isinstance(value, bytes):  # else a fold that is under way has deleted it
                yield key, value

    def _values(self, keys: list[bytes]) -> dict[bytes, bytes]:
        return dict(self._read("read_values", keys))

    def _fetch(self, key: bytes, below: int, above: int) -> Page:
        low, high = self.cache.gap(key, below=not above)
        rows = self._read("read_page", low, key, high, below, above, LONGEST_VALUE)
        records = {found: size if value is None else value for found, value, size in rows}
        # A side that gave all that was asked for may have more, so the page ends at its last.
        lower = sum(found < key for found in records)
        if lower == below:
            low = min(records) if below else key
        if len(records) - lower == above:
            high = max(records) + b"\0" if above else key
        return self.cache.add(low, high, records)


def _large_ones(keys: list[bytes], records: dict[bytes, Cached]) -> Iterator[bytes]:
    total = 0
    for key in keys:
        if isinstance(size := records[key], int):
            yield key
            if (total := total + size) >= BYTES_PER_FETCH:
                return


class RecordReader:
    """The reading half of a `Backend`. It begins by loading the batches that are not folded."""

    def __init__(self, read: Read) -> None:
        self._table = RecordTable(read)
        self._recent, self._folding = Memtable(), Memtable()
        rows = read("read_batches")
        numbers = [number for _, number, _ in rows]
        if not rows or rows[0][2] is not None or numbers[-1] - numbers[0] != len(rows) - 1:
            raise CorruptStore("the store's table of batches has a gap; restore a backup")
        self.format_version: int = rows[0][0]
        if self.format_version > NEWEST_FORMAT:
            raise CorruptStore("the store was written by a newer release; upgrade this one")
        self._folded: int = numbers[0]
        self._last_batch: int = numbers[-1]
        try:
            for _, _, body in rows[1:]:
                self._recent.update(_decode_batch(body))
        except (msgspec.DecodeError, TypeError) as error:
            raise CorruptStore(f"a commit does not decode ({error}); restore a backup") from error

    def get(self, key: bytes) -> bytes | None:
        if key in (entries := self._recent.entries) or key in (entries := self._folding.entries):
            return entries[key]
        return self._table.get(key)

    def get_many(self, keys: Sequence[bytes]) -> list[bytes | None]:
        recent, folding = self._recent.entries, self._folding.entries
        older = self._table.get_many([k for k in keys if k not in recent and k not in folding])
        return [older[key] if key in older else self.get(key) for key in keys]

    def scan(
        self, start: bytes, stop: bytes, *, reverse: bool = False, limit: int | None = None
    ) -> Iterator[tuple[bytes, bytes]]:
        records = self._table.scan(start, stop, reverse)
        for newer in (self._folding, self._recent):
            records = newer.lay_over(records, start, stop, reverse=reverse)
        return islice(records, limit)
