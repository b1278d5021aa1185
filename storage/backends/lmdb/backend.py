"""The backend in a directory, put together from the parts in this package."""

import contextlib
import os
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Self

from perdure.storage.backends.lmdb import formats, integrity, seal
from perdure.storage.backends.lmdb.database import ChecksummedDatabase
from perdure.storage.backends.lmdb.directory import Directory, writing
from perdure.storage.backends.lmdb.draft import DraftFile, begin_new_store, complete
from perdure.storage.backends.lmdb.wal import WriteAheadLog
from perdure.storage.backends.protocol import (
    END_OF_KEYS,
    FIRST_FORMAT,
    FIRST_KEY,
    NEWEST_FORMAT,
    Batch,
    Draft,
)
from perdure.storage.descriptors import occupy_standard_streams
from perdure.storage.errors import StorageError


class DirectoryBackend:
    """Writes go through the write-ahead log; reads look in its memtable, and then in LMDB.

    The caller must be the directory's only user, since LMDB's own locking is off.
    """

    def __init__(self, directory: Directory) -> None:
        """Call `open` instead, which also checks and recovers the store."""
        self.format_version = FIRST_FORMAT
        self.holds_lock: Callable[[], bool] = lambda: True  # asked when the directory has changed
        self._directory = directory
        self._database = ChecksummedDatabase(directory, directory.data, lambda: self.holds_lock())
        self._log = WriteAheadLog(directory, self._database)
        self._memtable = self._log.memtable
        self._draft: DraftFile | None = None  # the latest, which a forked child must let go of

    @classmethod
    def open(cls, directory: Directory) -> Self:
        """Open the store in `directory`, which is created if there is none."""
        with writing(directory.path):
            occupy_standard_streams()
            if not directory.holds_store():
                _create_store(directory)
            declared = formats.check_file(directory)
            directory.draft.unlink(missing_ok=True)
            try:
                backend = cls(directory)
            except StorageError:
                integrity.walk_pages(directory)  # a damaged header can ask for too much memory
                raise
            try:
                backend._recover(declared)
            except BaseException:
                backend._database.close()
                raise
        directory.hide_from_packers()
        directory.reserve.top_up()  # last, so that it takes no room that opening needs
        return backend

    def get(self, key: bytes) -> bytes | None:
        recent = self._memtable.entries
        return recent[key] if key in recent else self._database.get(key)

    def get_many(self, keys: Sequence[bytes]) -> list[bytes | None]:
        return [self.get(key) for key in keys]

    def scan(
        self, start: bytes, stop: bytes, *, reverse: bool = False, limit: int | None = None
    ) -> Iterator[tuple[bytes, bytes]]:
        older = self._database.scan(start, stop, reverse=reverse)
        return islice(self._memtable.lay_over(older, start, stop, reverse=reverse), limit)

    def commit(self, batch: Batch) -> None:
        self._log.commit(batch)

    def upgrade_format(self, version: int) -> None:
        assert version <= NEWEST_FORMAT, "this release could not open the store again"
        if formats.from_record(self.get(formats.KEY)) < version:
            self.commit(formats.as_record(version))
        self._database.require_in_place()
        with writing(self._directory.path):
            formats.raise_file(self._directory, max(self.format_version, version))
            self._directory.settle()  # an earlier try may have failed after its rename
        self.format_version = max(self.format_version, version)

    def begin_rewrite(self) -> Draft:
        self._database.require_in_place()
        version, directory = self.format_version, self._directory
        first = formats.as_record(version) if version > FIRST_FORMAT else None
        self._draft = DraftFile(directory, self._replace_data, directory.draft.unlink, first)
        return self._draft

    def begin_backup(self, destination: Directory) -> Draft:
        """The draft of a new store, in an empty directory outside this one."""
        if Path(os.path.realpath(destination.path)).is_relative_to(self._directory.path.resolve()):
            raise ValueError(f"{destination.path} is inside the store; back up somewhere else")
        self._draft = begin_new_store(destination)
        return self._draft

    def spend_reserve(self) -> None:
        if self.is_in_place():
            self._directory.reserve.spend()

    def has_room(self) -> bool:
        reserve = self._directory.reserve
        if not self.is_in_place():
            return False
        if reserve.restore():
            return True
        if None in self._memtable.entries.values():  # a deletion frees pages only once LMDB has it
            with contextlib.suppress(StorageError):
                self._log.checkpoint({})
        if self._database.free_bytes() < reserve.size():
            return False
        reserve.top_up()
        return True

    def close(self) -> None:
        with contextlib.suppress(StorageError):  # the log then stays, for the next open
            self._log.remove()
        last_commit = None
        if self.is_in_place():
            self._directory.reserve.follow_files()
            with contextlib.suppress(StorageError):  # what is in doubt gets no seal
                self._database.settle()
                last_commit = self._database.file.env.info()["last_txnid"]
        self._database.close()
        if last_commit is not None:
            seal.write(self._directory, last_commit)

    def is_in_place(self) -> bool:
        """Whether the path still leads to the file that is open, and no other owner has it."""
        return self._database.is_in_place()

    def disown(self) -> None:
        """In a forked child: write nothing, but let go, or lmdb would refuse to open the files."""
        self._database.file.close()
        self._log.close()
        if self._draft is not None:
            self._draft.disown()

    def verify(self) -> int:
        """Check every page and every checksum, and count the records."""
        integrity.verify(self._directory, self._database)
        return sum(1 for _ in self.scan(FIRST_KEY, END_OF_KEYS))

    def _recover(self, declared_format: int) -> None:
        directory = self._directory
        if seal.read(directory) is None:  # its last user's syncs may have failed
            self._database.file.in_doubt = directory.in_doubt = True
        integrity.check_on_opening(directory, self._database)
        self._log.recover()
        self.format_version = max(declared_format, formats.from_record(self.get(formats.KEY)))
        formats.refuse_newer(directory, self.format_version)
        if not directory.format.exists():
            formats.raise_file(directory, self.format_version)
        seal.remove(directory)

    def _replace_data(self, draft: ChecksummedDatabase, format_version: int) -> None:
        """Make a finished draft the data file. A kill at any point leaves the old or the new."""
        if format_version > self.format_version:
            self.upgrade_format(format_version)
        complete(draft, self.format_version)
        self._log.remove()  # it belongs to the old file, and may hold purged bytes
        with writing(self._directory.path):
            self._directory.sync()
            self._database.replace_with(draft)
            formats.raise_file(self._directory, self.format_version)  # should it have been deleted
        self._directory.reserve.follow_files()


def _create_store(directory: Directory) -> None:
    if directory.draft.exists():  # or it would pass for a backup of nothing
        raise directory.damaged("it is a backup that was never finished")
    directory.blank.unlink(missing_ok=True)
    ChecksummedDatabase(directory, directory.blank).close()
    directory.install(directory.blank, directory.data)
    formats.raise_file(directory, FIRST_FORMAT)
