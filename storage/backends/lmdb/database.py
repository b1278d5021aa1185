"""The records in one LMDB file, each with checksums over its key and its value."""

from collections.abc import Callable, Iterator
from operator import add
from pathlib import Path
from struct import Struct
from typing import Any, TypeAlias
from zlib import crc32

import lmdb

from perdure.storage.backends.lmdb.directory import Directory, writing
from perdure.storage.backends.lmdb.file import LmdbFile, Transaction
from perdure.storage.backends.protocol import Batch

Cursor: TypeAlias = "lmdb.Cursor[memoryview]"  # what it gives must be copied before the next commit

_pack_checksums = Struct("!II").pack  # of the key, and then of the key and the value


class ChecksummedDatabase:
    """An ordered map that raises `CorruptStore` rather than give a damaged record, or miss one.

    It writes only while `holds_lock` says that the directory has no other owner.
    """

    def __init__(
        self, directory: Directory, path: Path, holds_lock: Callable[[], bool] = lambda: True
    ) -> None:
        self.file = LmdbFile(directory, path)
        self._directory, self._holds_lock = directory, holds_lock
        self._transaction: lmdb.Transaction[memoryview] | None = None  # all reads share one
        self._cursor: Cursor | None = None

    def get(self, key: bytes) -> bytes | None:
        try:
            cursor = self._cursor or self._begin_reading()
            found = cursor.set_range(key)
            if found and cursor.key().tobytes() == key:
                return self._value_at(cursor, key)
            self._prove_gap(cursor, key, found)
        except lmdb.Error as error:
            raise self._directory.damaged(str(error)) from error
        return None

    def scan(
        self, start: bytes, stop: bytes, *, reverse: bool = False
    ) -> Iterator[tuple[bytes, bytes]]:
        try:
            cursor = self._reader().cursor()
            edge = stop if reverse else start
            more = self._prove_gap(cursor, edge, cursor.set_range(edge))
            if not reverse:
                more = cursor.set_range(start)
            while more:
                key = cursor.key().tobytes()
                if not start <= key < stop:
                    self._sound_key_at(cursor)
                    return
                yield key, self._value_at(cursor, key)
                more = cursor.prev() if reverse else cursor.next()
        except lmdb.Error as error:
            raise self._directory.damaged(str(error)) from error

    def commit(self, batch: Batch) -> None:
        self._end_reading()

        deleted = [key for key, value in batch.items() if value is None]
        in_order = sorted(batch)  # so that LMDB mostly finds each key's page at hand
        kept: dict[bytes, Any] = dict(zip(in_order, map(batch.get, in_order), strict=True))
        for key in deleted:
            del kept[key]

        def change(transaction: Transaction) -> None:
            for key in deleted:
                transaction.delete(key)
            # With `map`, since a loop here would cost about as much as LMDB's own work.
            of_keys, values = list(map(crc32, kept)), kept.values()
            checksums = map(_pack_checksums, of_keys, map(crc32, values, of_keys))
            transaction.cursor().putmulti(zip(kept, map(add, checksums, values), strict=True))

        self.require_in_place()
        self.settle()
        self.file.write(change)
        self.require_in_place()

    def replace_with(self, draft: "ChecksummedDatabase") -> None:
        """Rename a closed database's file over this one's, and go on with its records."""
        self.require_in_place()
        self._end_reading()
        self.file.unmap()
        try:
            self._directory.install(draft.file.path, self.file.path)
        finally:
            if not draft.is_in_place():  # it was renamed, whatever failed after that
                self.file.replace_with(draft.file)

    def is_in_place(self) -> bool:
        """Whether the path still leads to the file that is open, and no other owner has it."""
        return self.file.is_in_place() and self._holds_lock()

    def require_in_place(self) -> None:
        if not self.is_in_place():
            raise self._directory.displaced()

    def settle(self) -> None:
        """See that the disk holds what we read, before anything is built on that."""
        with writing(self._directory.path):
            self._directory.settle()
            self.file.settle()

    def free_bytes(self) -> int:
        """The room inside the file, which LMDB reuses but never gives back."""
        tree = self.file.env.stat()
        in_use = 2 + tree["branch_pages"] + tree["leaf_pages"] + tree["overflow_pages"]
        return (self.file.env.info()["last_pgno"] + 1 - in_use) * tree["psize"]

    def close(self) -> None:
        self._end_reading()
        self.file.close()

    def _reader(self) -> "lmdb.Transaction[memoryview]":
        if self._transaction is None:
            self._transaction = self.file.env.begin(buffers=True)
        return self._transaction

    def _begin_reading(self) -> Cursor:
        self._cursor = self._reader().cursor()
        return self._cursor

    def _end_reading(self) -> None:
        if self._transaction is not None:
            self._transaction.abort()
            self._transaction = self._cursor = None

    def _value_at(self, cursor: Cursor, key: bytes) -> bytes:
        record = cursor.value()
        value = record[8:].tobytes()
        if record[:8].tobytes() != _pack_checksums(of_key := crc32(key), crc32(value, of_key)):
            raise self._directory.damaged("a record does not match its checksum")
        return value

    def _sound_key_at(self, cursor: Cursor) -> bytes:
        """The key has a checksum of its own, so a large value is neither copied nor summed."""
        key = cursor.key().tobytes()
        if cursor.value()[:4].tobytes() != crc32(key).to_bytes(4):
            raise self._directory.damaged("a key does not match its checksum")
        return key

    def _prove_gap(self, cursor: Cursor, key: bytes, has_next: bool) -> bool:
        """Check that the search for `key` ended between two sound neighbours.

        A record whose key was damaged would otherwise just seem absent. The cursor moves from
        the record after the gap to the one before it; the result says whether there is one.
        """
        misled = has_next and self._sound_key_at(cursor) < key
        has_previous = cursor.prev() if has_next else cursor.last()
        if misled or (has_previous and self._sound_key_at(cursor) >= key):
            raise self._directory.damaged("its keys are out of order")
        return has_previous
