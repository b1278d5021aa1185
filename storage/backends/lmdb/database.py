"""The backend on disk: one LMDB file, with checksums over each record's key and value."""

import contextlib
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Self, TypeAlias
from zlib import crc32

import lmdb

from perdure.storage.backends.lmdb.directory import Directory, writing
from perdure.storage.backends.lmdb.file import LmdbFile, Transaction
from perdure.storage.backends.protocol import Batch
from perdure.storage.descriptors import occupy_standard_streams
from perdure.storage.errors import StorageError

# After a crash a store up to this size is verified whole, in well under a second.
QUICK_TO_VERIFY = 16 * 2**20
# Where LMDB's headers keep the kinds of its free list and of our tree, and what those must be.
TREE_KINDS, KIND_BITS = {44: 0x08, 92: 0x00}, 0x7F

Cursor: TypeAlias = "lmdb.Cursor[memoryview]"  # what it gives must be copied before the next commit


class LmdbBackend:
    """The caller must be the directory's only user: LMDB's own locking is off."""

    def __init__(self, directory: Directory, file: Path) -> None:
        self._directory = directory
        self._file = LmdbFile(directory, file)
        self._is_draft = file != directory.data
        self._transaction: lmdb.Transaction[memoryview] | None = None
        self._cursor: Cursor | None = None
        self._copy: LmdbBackend | None = None
        self.holds_lock: Callable[[], bool] = lambda: True  # asked when the directory has changed

    @classmethod
    def open(cls, directory: Directory) -> Self:
        """Open the store in `directory`, which is created if there is none."""
        with writing(directory.path):
            occupy_standard_streams()
            if not directory.holds_store():
                if directory.draft.exists():  # or it would pass for a backup of nothing
                    raise directory.damaged("it is a backup that was never finished")
                directory.blank.unlink(missing_ok=True)
                cls(directory, directory.blank).close()
                directory.adopt(directory.blank)
            directory.draft.unlink(missing_ok=True)
            directory.check_format()
            try:
                backend = cls(directory, directory.data)
            except StorageError:
                _walk(directory)  # a damaged header can ask for more memory than there is
                raise
            try:
                if directory.read_seal() is None:  # its last user's syncs may have failed
                    backend._file.in_doubt = directory.in_doubt = True
                backend._check_on_opening()
                directory.write_format()
                directory.break_seal()
            except BaseException:
                backend._file.close()
                raise
        directory.hide_from_packers()
        directory.reserve.top_up()  # last, so that it takes no room that opening needs
        return backend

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
        puts = [
            (key, _checksums(key, value) + value)
            for key, value in batch.items()
            if value is not None
        ]

        def change(transaction: Transaction) -> None:
            if len(puts) < len(batch):
                for key, value in batch.items():
                    if value is None:
                        transaction.delete(key)
            transaction.cursor().putmulti(puts)

        self._require_in_place()
        self._settle()
        self._file.write(change)
        self._require_in_place()

    def begin_copy(self, destination: str | None) -> Self:
        directory = self._directory if destination is None else Directory(destination)
        if destination is None:
            self._require_in_place()
        elif Path(os.path.realpath(destination)).is_relative_to(self._directory.path.resolve()):
            raise ValueError(f"{destination} is inside the store; back up somewhere else")
        with writing(directory.path):
            if destination is not None:
                directory.create()
                if directory.names():
                    raise ValueError(f"{directory.path} is not empty; back up into a new directory")
            self._copy = copy = type(self)(directory, directory.draft)
        return copy

    def finish_copy(self, copy: Self) -> None:
        copy.close()
        copy._require_in_place()
        self._copy = None
        with writing(copy._directory.path):
            if copy._directory is not self._directory:
                copy._directory.adopt(copy._file.path)
                copy._directory.hide_from_packers()
                return
            self._require_in_place()
            self._end_reading()
            self._file.unmap()
            try:
                self._directory.adopt(copy._file.path)
            finally:
                if not copy.is_in_place():  # it was renamed, whatever failed after that
                    self._file.replace_with(copy._file)

    def abandon_copy(self, copy: Self) -> None:
        copy.close()
        self._copy = None
        if copy.is_in_place():
            with contextlib.suppress(OSError):
                copy._file.path.unlink()

    def is_in_place(self) -> bool:
        """Whether the path still leads to the file that is open, and no other owner has it."""
        return self._file.is_in_place() and self.holds_lock()

    def spend_reserve(self) -> None:
        if self.is_in_place():
            self._directory.reserve.spend()

    def has_room(self) -> bool:
        reserve = self._directory.reserve
        if not self.is_in_place():
            return False
        if reserve.restore():
            return True
        if self._free_bytes() < reserve.size():
            return False
        reserve.top_up()
        return True

    def close(self) -> None:
        self._end_reading()
        last_commit = None
        if not self._is_draft and self.is_in_place():
            with contextlib.suppress(StorageError):  # what is in doubt gets no seal
                self._settle()
                last_commit = self._file.env.info()["last_txnid"]
        self._file.close()
        if last_commit is not None:
            self._directory.seal(last_commit)

    def disown(self) -> None:
        """In a forked child: write nothing, but let go, or lmdb would refuse to open the file."""
        self._file.close()
        if self._copy is not None:
            self._copy.disown()

    def verify(self) -> int:
        """Check every page and every checksum, and count the records."""
        _walk(self._directory)
        # A search is led by other pages than a scan, and a misled write would leave a key twice.
        for key, _ in LmdbBackend.scan(self, b"\x00", b"\xff"):
            LmdbBackend.get(self, key)
        return sum(1 for _ in self.scan(b"\x00", b"\xff"))

    def _free_bytes(self) -> int:
        """The room inside the file, which LMDB reuses but never gives back."""
        tree = self._file.env.stat()
        in_use = 2 + tree["branch_pages"] + tree["leaf_pages"] + tree["overflow_pages"]
        return (self._file.env.info()["last_pgno"] + 1 - in_use) * tree["psize"]

    def _check_on_opening(self) -> None:
        """Verify the file if there is cause to doubt it, or if that is cheap after a crash."""
        info, size = self._file.env.info(), self._directory.data.stat().st_size
        self._check_tree_kinds()
        seal = self._directory.read_seal()
        if seal is None:
            # A healthy file can be short too, so shortness is only a reason to look.
            short = size < (info["last_pgno"] + 1) * self._file.env.stat()["psize"]
            doubtful = short or size <= QUICK_TO_VERIFY
        else:
            last_commit, untouched = seal
            if last_commit != info["last_txnid"]:
                raise self._directory.damaged("its last commit is not the one it was closed with")
            doubtful = not untouched
        if doubtful and info["last_txnid"]:
            self.verify()

    def _check_tree_kinds(self) -> None:
        """The walk lets any kind pass, but with another LMDB would abort, or keep old values."""
        page_size = self._file.env.stat()["psize"]
        with self._file.path.open("rb") as file:
            headers = file.read(page_size), file.read(page_size)
        for header, (offset, kind) in itertools.product(headers, TREE_KINDS.items()):
            if int.from_bytes(header[offset : offset + 2], sys.byteorder) & KIND_BITS != kind:
                raise self._directory.damaged("its header has changed")

    def _settle(self) -> None:
        """See that the disk holds what we read, before anything is built on that."""
        with writing(self._directory.path):
            self._directory.settle()
            self._file.settle()

    def _require_in_place(self) -> None:
        if not self.is_in_place():
            raise self._directory.displaced()

    def _reader(self) -> "lmdb.Transaction[memoryview]":
        if self._transaction is None:
            self._transaction = self._file.env.begin(buffers=True)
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
        if record[:8].tobytes() != _checksums(key, value):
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


def _walk(directory: Directory) -> None:
    """Check the file's structure in pure Python, since LMDB answers a broken page with a signal."""
    from lmdb.verify import VerifyError, verify

    try:
        problems = verify(str(directory.data), subdir=False)
    except VerifyError as error:
        problems = [str(error)]
    if problems:
        raise directory.damaged(problems[0])


def _checksums(key: bytes, value: bytes) -> bytes:
    of_key = crc32(key)
    return (of_key << 32 | crc32(value, of_key)).to_bytes(8)
