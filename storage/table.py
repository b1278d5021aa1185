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

encode = msgspec.msgpack.Encoder().encode


class RedoLog:
    """Every write since the last commit, oldest first. The last write to a key is what counts.

    It is two lists, since a tuple for each write would keep the cycle collector busy.
    """

    def __init__(self) -> None:
        self.keys: list[bytes] = []  # each begins with its table's tag
        self.values: list[Any] = []  # encoded, or None to delete; `EventLog` and `Tally` add others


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

    def __init__(self, backend: Backend, redo: RedoLog, tag: bytes, schema: Any) -> None:
        self._backend = backend
        self._keys, self._values = redo.keys, redo.values
        self._tag = tag
        self._decoder: msgspec.msgpack.Decoder[V] = msgspec.msgpack.Decoder(schema)
        self.staged: dict[bytes, V | None] = {}  # its part of the redo log, for reading

    def get(self, key: bytes) -> V | None:
        if key in self.staged:
            return self.staged[key]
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
        tagged = self._tag + key
        self._values.append(None if value is None else encode(value))
        self._keys.append(tagged)
        self.staged[key] = value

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
        staged = [(k, v) for k, v in self.staged.items() if start <= self._tag + k < stop]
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

    def forget(self, key: bytes) -> None:
        """Have reads no longer see the writes to a key. The redo log is left as it is."""
        self.staged.pop(key, None)

    def redo(self, key: bytes, written: Any) -> None:
        """Have reads see again a write that is in the redo log."""
        self.staged[key] = None if written is None else self._decode(written)

    def _missing(self) -> CorruptStore:
        return CorruptStore(f"a record is missing from table {self._tag!r}; restore a backup")

    def _decode(self, encoded: bytes) -> V:
        try:
            return self._decoder.decode(encoded)
        except msgspec.DecodeError as error:
            raise CorruptStore(
                f"a record in table {self._tag!r} does not decode ({error}); restore a backup"
            ) from error
