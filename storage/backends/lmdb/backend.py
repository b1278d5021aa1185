"""LMDB behind a journal, since a commit to LMDB takes two syncs and many scattered pages.

Batches go to the journal and are kept in memory. One that does not fit takes them all along into
LMDB, in a transaction that also names the journal's next lap and so drops the last one.
"""

import contextlib
import os
from bisect import bisect_left, insort
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from perdure.storage.backends.lmdb.database import LmdbBackend
from perdure.storage.backends.lmdb.directory import Directory, writing
from perdure.storage.backends.lmdb.wal import Journal, replay
from perdure.storage.backends.protocol import Batch, overlay
from perdure.storage.errors import StorageError

# The commit's number, then its lap if it has one. Beyond every table, so no scan or copy sees it.
LAP = b"\xff"
MOST_RECENT_KEYS = 2_000  # so that handing them over holds up no caller for long


class JournaledBackend(LmdbBackend):
    def __init__(self, directory: Directory, file: Path) -> None:
        super().__init__(directory, file)
        self._journal: Journal | None = None
        self._needs_journal = False  # LMDB may name a lap
        self._commits = 0  # to LMDB, whose own count has no checksum
        self._recent: dict[bytes, bytes | None] = {}  # durable, but not yet in LMDB
        self._recent_keys: list[bytes] = []

    def get(self, key: bytes) -> bytes | None:
        return self._recent[key] if key in self._recent else super().get(key)

    def scan(
        self, start: bytes, stop: bytes, *, reverse: bool = False
    ) -> Iterator[tuple[bytes, bytes]]:
        keys, recent = self._recent_keys, self._recent
        places = range(bisect_left(keys, start), bisect_left(keys, stop))
        newer = ((keys[i], recent[keys[i]]) for i in (reversed(places) if reverse else places))
        older = super().scan(start, stop, reverse=reverse)
        return overlay(older, newer, reverse=reverse) if places else older

    def commit(self, batch: Batch) -> None:
        if self._is_draft:
            super().commit(batch)
        elif self._append(batch):
            self._remember(batch)
        else:
            if self._journal is None and not self._needs_journal and self.is_in_place():
                self._settle()
                try:
                    self._journal = Journal(self._directory)
                except StorageError:  # what room the disk has left is better spent on LMDB
                    self._drop_journal()
            self._hand_over(batch)
            self._directory.reserve.follow_files()

    def finish_copy(self, copy: Self) -> None:
        if copy._directory is self._directory:
            self._drop_journal()  # it belongs to the old file, and may hold purged bytes
            with writing(self._directory.path):
                self._directory.sync()
        super().finish_copy(copy)
        self._directory.reserve.follow_files()

    def close(self) -> None:
        with contextlib.suppress(StorageError):  # the journal then stays, for the next open
            self._drop_journal()
        if not self._is_draft and self.is_in_place():
            self._directory.reserve.follow_files()
        super().close()

    def disown(self) -> None:
        super().disown()
        if self._journal is not None:
            self._journal.close()

    def _check_on_opening(self) -> None:
        super()._check_on_opening()
        record = self.get(LAP) or b""
        self._commits, lap = int.from_bytes(record[:8]), record[8:]
        self._needs_journal = bool(lap)
        for batch in replay(self._directory, lap, self._commits):
            self._remember(batch)
        if not lap:
            with contextlib.suppress(StorageError):  # reads work all the same
                self._drop_journal()

    def _free_bytes(self) -> int:
        if None in self._recent.values():  # a deletion frees its pages only once LMDB has it
            with contextlib.suppress(StorageError):
                self._hand_over({})
        return super()._free_bytes()

    def _append(self, batch: Batch) -> bool:
        """True if the journal holds `batch`, and the next open would find it there."""
        journal = self._journal
        if journal is None or len(self._recent) >= MOST_RECENT_KEYS or not journal.append(batch):
            return False
        if not self._directory.may_have_changed() or (self.is_in_place() and journal.is_in_place()):
            return True
        journal.close()  # if it alone was deleted, nothing is lost: memory has all that it held
        self._journal = None
        return False

    def _remember(self, batch: Batch) -> None:
        for key in batch:
            if key not in self._recent:
                insort(self._recent_keys, key)
        self._recent.update(batch)

    def _hand_over(self, batch: Batch) -> None:
        """Commit `batch` to LMDB, after all that only the journal holds."""
        lap = b""
        if self._journal is not None:
            self._journal.end_lap()  # even if the commit fails, LMDB may name the new one
            lap = os.urandom(8)
        self._needs_journal |= bool(lap)
        self._commits += 1
        super().commit({**self._recent, **batch, LAP: self._commits.to_bytes(8) + lap})
        self._recent, self._recent_keys, self._needs_journal = {}, [], bool(lap)
        if self._journal is not None:
            self._journal.begin_lap(lap, self._commits)

    def _drop_journal(self) -> None:
        if self._journal is not None:
            self._journal.close()
            self._journal = None
        if self._needs_journal:
            self._hand_over({})
        if not self._is_draft and self.is_in_place() and self._directory.journal.exists():
            self._settle()  # or the disk might still name a lap
            with writing(self._directory.path):
                self._directory.journal.unlink(missing_ok=True)
