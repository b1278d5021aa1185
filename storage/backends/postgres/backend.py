"""The backend in PostgreSQL, for the system that holds the lease.

A commit is one row, written in one round trip on the condition that the epoch has not changed.
Recent commits stay in memory, and a second connection folds them into the table `records`.
"""

import itertools
import time
from collections.abc import Sequence
from threading import Thread

from msgspec.msgpack import encode

from perdure.storage.backends.memtable import Memtable
from perdure.storage.backends.postgres.address import PostgresStore
from perdure.storage.backends.postgres.draft import TableDraft
from perdure.storage.backends.postgres.lease import Lease, OwnerSession
from perdure.storage.backends.postgres.records import RecordReader, RecordTable, columns
from perdure.storage.backends.protocol import Batch, Draft
from perdure.storage.errors import StorageError

# These bound what a takeover must load. Commits wait for a fold that is this many times overdue.
FOLD_AT_KEYS, FOLD_AT_BYTES, FOLD_AT_BATCHES = 4_000, 2 * 2**20, 1_000
MOST_OVERDUE = 8
FOLD_AGAIN_AFTER = 1.0  # one that the server has refused


class Fold:
    """Writes the net effect of the batches after `folded`, up to `upto`, on a thread."""

    def __init__(self, session: OwnerSession, folded: int, upto: int, batch: Batch) -> None:
        self._session, self._folded, self.upto, self._batch = session, folded, upto, batch
        self.error: BaseException | None = None
        self.began_at = time.monotonic()
        self.thread = Thread(target=self._run, name="perdure-fold", daemon=True)
        self.thread.start()

    def _run(self) -> None:
        try:
            keys, values, deleted = columns(self._batch)
            size = sum(map(len, values))
            self._session.write("fold", self._folded, self.upto, keys, values, deleted, size=size)
        except BaseException as error:
            self.error = error


class PostgresBackend(RecordReader):
    """Any of its calls raises `LeaseLost` once it cannot be sure that it owns the store."""

    def __init__(self, store: PostgresStore, lease: Lease) -> None:
        self._lease = lease
        self._session, self._fold_session = OwnerSession(store, lease), OwnerSession(store, lease)
        self._fold: Fold | None = None  # of `_folding`
        self._draft_steps = itertools.count(1)
        self._recent_bytes = 0
        try:
            super().__init__(self._session.read)
            self._draft().abandon()  # the last owner's
        except BaseException:
            self._session.close()
            raise
        self._sealed = self._folded  # `_recent` has the batches after this one
        lease.last_batch = self._last_batch

    def commit(self, batch: Batch) -> None:
        self._advance_fold()
        body = encode(batch)
        self._session.write("commit_batch", self._last_batch + 1, body, size=len(body))
        self._lease.last_batch = self._last_batch = self._last_batch + 1
        self._recent.update(batch)
        self._recent_bytes += len(body)

    def consume_inbox(self, ids: Sequence[int]) -> None:
        if ids:
            self._session.write_or_resign("consume_inbox", ids)

    def upgrade_format(self, version: int) -> None:
        self._session.write("raise_format", version)
        self.format_version = max(self.format_version, version)

    def begin_rewrite(self) -> Draft:
        draft = self._draft()
        draft.clear()
        return draft

    def spend_reserve(self) -> None:
        """The server's disk is for its operator to manage."""

    def has_room(self) -> bool:
        return True

    def close(self) -> None:
        if self._fold is not None:
            self._fold.thread.join()
        self._lease.end()
        self._session.close()
        self._fold_session.close()

    def _advance_fold(self) -> None:
        """Take note of a fold that has ended, and begin the next if it is due."""
        overdue = max(
            len(self._recent.entries) / FOLD_AT_KEYS,
            self._recent_bytes / FOLD_AT_BYTES,
            (self._last_batch - self._sealed) / FOLD_AT_BATCHES,
        )
        if (fold := self._fold) is not None:
            if overdue >= MOST_OVERDUE:
                fold.thread.join()
            if fold.thread.is_alive():
                return
            if fold.error is not None:
                self._fold_again(fold, must_wait=overdue >= MOST_OVERDUE)
                return
            self._table.cache.apply(self._folding.entries)
            self._fold, self._folding, self._folded = None, Memtable(), fold.upto
        if overdue >= 1:
            self._fold = self._begin_fold(self._last_batch, self._recent)
            self._folding, self._recent = self._recent, Memtable()
            self._sealed, self._recent_bytes = self._last_batch, 0

    def _fold_again(self, failed: Fold, *, must_wait: bool) -> None:
        self._lease.require()
        if time.monotonic() - failed.began_at >= FOLD_AGAIN_AFTER:
            self._fold = self._begin_fold(failed.upto, self._folding)
        if must_wait:
            raise StorageError(f"earlier commits cannot be folded: {failed.error}")

    def _begin_fold(self, upto: int, writes: Memtable) -> Fold:
        try:
            return Fold(self._fold_session, self._folded, upto, writes.entries)
        except RuntimeError as error:
            raise StorageError(f"there is no thread to fold commits on: {error}") from None

    def _draft(self) -> TableDraft:
        return TableDraft(self._session.write_with_locks, self._draft_steps, self._install)

    def _install(self, format_version: int) -> None:
        """The draft has every live record, so the batches go with the old table."""
        if self._fold is not None:
            self._fold.thread.join()
        step = next(self._draft_steps)
        self._session.write_with_locks("install_draft", step, self._last_batch, format_version)
        self.format_version = max(self.format_version, format_version)
        self._table = RecordTable(self._session.read)
        self._fold, self._folding, self._recent = None, Memtable(), Memtable()
        self._folded = self._sealed = self._last_batch
        self._recent_bytes = 0
