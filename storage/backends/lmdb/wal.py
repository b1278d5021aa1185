"""The write-ahead log, which spares most commits LMDB's two syncs and scattered pages.

A batch is appended to the log's file and kept in a memtable. One that does not fit causes a
*checkpoint*: a single LMDB transaction takes the memtable and the batch, and names the file's next
generation. That makes the frames of the last generation obsolete in the same atomic step.
"""

import contextlib
import os

from perdure.storage.backends.lmdb.database import ChecksummedDatabase
from perdure.storage.backends.lmdb.directory import Directory, writing
from perdure.storage.backends.lmdb.wal_file import LogFile, replay
from perdure.storage.backends.memtable import Memtable
from perdure.storage.backends.protocol import END_OF_KEYS, Batch
from perdure.storage.errors import StorageError

# The checkpoint's number, then its generation if any. Beyond every table, so no copy sees it.
CHECKPOINT_KEY = END_OF_KEYS
MOST_RECENT_KEYS = 6_000  # in the memtable, so that a checkpoint holds up no caller for long


class WriteAheadLog:
    """Makes batches durable, in its file if it can and in `database` if it cannot."""

    def __init__(self, directory: Directory, database: ChecksummedDatabase) -> None:
        self.memtable = Memtable()  # durable, but not yet in LMDB
        self._directory, self._database = directory, database
        self._file: LogFile | None = None
        self._is_needed = False  # LMDB may name a generation, so the file must stay
        self._checkpoints = 0  # LMDB's own count of commits has no checksum

    def recover(self) -> None:
        """Read into the memtable what the last owner left in the file."""
        record = self._database.get(CHECKPOINT_KEY) or b""
        self._checkpoints, generation = int.from_bytes(record[:8]), record[8:]
        self._is_needed = bool(generation)
        for batch in replay(self._directory, generation, self._checkpoints):
            self.memtable.update(batch)
        if not generation:
            with contextlib.suppress(StorageError):  # reads work all the same
                self.remove()

    def commit(self, batch: Batch) -> None:
        if self._append(batch):
            self.memtable.update(batch)
            return
        if self._file is None and not self._is_needed and self._database.is_in_place():
            self._database.settle()
            try:
                self._file = LogFile(self._directory)
            except StorageError:  # what room the disk has left is better spent on LMDB
                self.remove()
        self.checkpoint(batch)
        self._directory.reserve.follow_files()

    def checkpoint(self, batch: Batch) -> None:
        """Commit the memtable and then `batch` to LMDB, and begin the next generation."""
        generation = b""
        if self._file is not None:
            self._file.end_generation()  # even if the commit fails, LMDB may name the new one
            generation = os.urandom(8)
        self._is_needed |= bool(generation)
        self._checkpoints += 1
        record = self._checkpoints.to_bytes(8) + generation
        self._database.commit({**self.memtable.entries, **batch, CHECKPOINT_KEY: record})
        self.memtable.clear()
        self._is_needed = bool(generation)
        if self._file is not None:
            self._file.begin_generation(generation, self._checkpoints)

    def remove(self) -> None:
        """Move all that the log holds into LMDB, and delete its file. A commit makes a new one."""
        self.close()
        if self._is_needed:
            self.checkpoint({})
        if self._database.is_in_place() and self._directory.wal.exists():
            self._database.settle()  # or the disk might still name a generation
            with writing(self._directory.path):
                self._directory.wal.unlink(missing_ok=True)

    def close(self) -> None:
        """Let go of the file, and leave it as it is."""
        if self._file is not None:
            self._file.close()
            self._file = None

    def _append(self, batch: Batch) -> bool:
        """True if the file holds `batch`, and the next open would find it there."""
        file = self._file
        if file is None or len(self.memtable.entries) >= MOST_RECENT_KEYS or not file.append(batch):
            return False
        if not self._directory.may_have_changed():
            return True
        if self._database.is_in_place() and file.is_in_place():
            return True
        self.close()  # if it alone was deleted, nothing is lost: the memtable has all that it held
        return False
