"""A typed range of keys, whose writes are staged in memory until the store commits."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from operator import itemgetter
from struct import Struct
from typing import Any, Generic, TypeVar

import msgspec

from perdure.storage.backends.memtable import overlay
from perdure.storage.backends.protocol import Backend
from perdure.storage.errors import CorruptStore

V = TypeVar("V")

UNSTAGED: Any = object()


class UndoLog:
    """Enough to take each write back: the dict that it went into, its key, and what was there.

    Those are three lists, since a tuple for each write would keep the cycle collector busy.
    """

    def __init__(self) -> None:
        self.places: list[dict[Any, Any]] = []
        self.keys: list[Any] = []
        self.before: list[Any] = []

    def write(self, place: dict[Any, Any], key: Any, value: object) -> None:
        self.places.append(place)
        self.keys.append(key)
        self.before.append(place.get(key, UNSTAGED))
        place[key] = value

    def roll_back(self, mark: int) -> None:
        while len(self.keys) > mark:
            place, key, before = self.places.pop(), self.keys.pop(), self.before.pop()
            if before is UNSTAGED:
                place.pop(key, None)  # an open record may have been sealed since
            else:
                place[key] = before

    def clear(self) -> None:
        del self.places[:], self.keys[:], self.before[:]


encode = msgspec.msgpack.Encoder().encode
# As staged. Most writes are those of indexes, which hold nothing else.
_DELETED: Any = None, None
_PRESENT: Any = True, encode(True)


# A key part that sorts as the number does.
u64: Callable[[int], bytes] = Struct("!Q").pack


def instant(at: float) -> bytes:
    """A key part that sorts as the time does, rounded up to a microsecond."""
    return u64(min(max(int(at * 1e6) + 1, 0), 2**63))


def last_number(key: bytes) -> int:
    """The number that a key ends with."""
    return int.from_bytes(key[-8:])


def _successor(prefix: bytes) -> bytes:
    """The first key that sorts after every key with this prefix."""
    stem = prefix.rstrip(b"\xff")
    return stem[:-1] + bytes([stem[-1] + 1])


class Table(Generic[V]):
    """The records whose keys begin with `tag`, as values of the type `schema`.

    Reads see staged writes, so a value must not be mutated once it has been put. It is encoded as
    it is put, so one that cannot be stored fails its writer and not the commit.
    """

    def __init__(self, backend: Backend, undo: UndoLog, tag: bytes, schema: Any) -> None:
        self._backend = backend
        self._undo = undo
        self._tag = tag
        self._decoder: msgspec.msgpack.Decoder[V] = msgspec.msgpack.Decoder(schema)
        self.staged: dict[bytes, tuple[V | None, bytes | None]] = {}  # each with its encoding

    def get(self, key: bytes) -> V | None:
        if key in self.staged:
            return self.staged[key][0]
        encoded = self._backend.get(self._tag + key)
        return None if encoded is None else self._decode(encoded)

    def require(self, key: bytes) -> V:
        """The value of a key that another record refers to."""
        value = self.get(key)
        if value is None:
            raise self._missing()
        return value

    def require_many(self, keys: Sequence[bytes]) -> list[V]:
        """What `require` gives for each of `keys`, with one read of the backend."""
        stored = self._backend.get_many([self._tag + key for key in keys]) if keys else []
        values = []
        for key, encoded in zip(keys, stored, strict=True):
            if key in self.staged:
                values.append(self.require(key))
            elif encoded is None:
                raise self._missing()
            else:
                values.append(self._decode(encoded))
        return values

    def put(self, key: bytes, value: V | None) -> None:
        """Stage a write for the next commit. None deletes the key."""
        entry = _DELETED if value is None else _PRESENT if value is True else (value, encode(value))
        self._undo.write(self.staged, key, entry)

    def delete(self, key: bytes) -> None:
        self.put(key, None)

    def scan(
        self,
        prefix: bytes = b"",
        *,
        after: bytes | None = None,
        reverse: bool = False,
        limit: int | None = None,
    ) -> Iterator[tuple[bytes, V]]:
        """Up to `limit` records under `prefix`, from beyond `after`. Finish before a commit."""
        start, stop = self._tag + prefix, _successor(self._tag + prefix)
        if after is not None and reverse:
            stop = min(stop, self._tag + after)
        elif after is not None:
            start = max(start, self._tag + after + b"\x00")
        staged = [(k, v) for k, (v, _) in self.staged.items() if start <= self._tag + k < stop]
        wanted = None if limit is None else limit + len(staged)  # each may hide a stored one
        stored = (
            (key[1:], self._decode(encoded))
            for key, encoded in self._backend.scan(start, stop, reverse=reverse, limit=wanted)
        )
        staged.sort(key=itemgetter(0), reverse=reverse)
        return islice(overlay(stored, staged, reverse=reverse), limit) if staged else stored

    def stored_keys(self, prefix: bytes = b"", *, limit: int | None = None) -> Iterator[bytes]:
        """The committed keys under `prefix`, even those whose values do not decode."""
        start = self._tag + prefix
        return (key[1:] for key, _ in self._backend.scan(start, _successor(start), limit=limit))

    def has_any_between(self, first: bytes, last: bytes) -> bool:
        """Whether a committed key lies under the prefix `first`, under `last`, or between them."""
        return any(self._backend.scan(self._tag + first, _successor(self._tag + last), limit=1))

    def stored_bytes(self, prefix: bytes, first: bytes) -> Iterator[tuple[bytes, bytes]]:
        """The committed records under `prefix`, from the key `first` on, left encoded."""
        found = self._backend.scan(self._tag + first, _successor(self._tag + prefix))
        return ((key[1:], encoded) for key, encoded in found)

    def add_staged_to(self, batch: dict[bytes, bytes | None]) -> None:
        tag = self._tag
        for key, entry in self.staged.items():
            batch[tag + key] = entry[1]

    def _missing(self) -> CorruptStore:
        return CorruptStore(f"a record is missing from table {self._tag!r}; restore a backup")

    def _decode(self, encoded: bytes) -> V:
        try:
            return self._decoder.decode(encoded)
        except msgspec.DecodeError as error:
            raise CorruptStore(
                f"a record in table {self._tag!r} does not decode ({error}); restore a backup"
            ) from error
