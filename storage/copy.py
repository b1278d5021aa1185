"""Copying a store while it is in use, for compaction and backups."""

import time

from perdure.storage.backends.protocol import (
    END_OF_KEYS,
    FIRST_KEY,
    Batch,
    Draft,
    Reader,
    TablesInUse,
)
from perdure.storage.errors import StorageError

RECORDS_PER_BATCH = 2_000
BYTES_PER_BATCH = 4 * 2**20
LONGEST_WAIT_TO_FINISH = 30.0
RESTS_PER_TRY = 4  # a try that waits for a lock holds up the store, so it is left alone for longer


class LiveCopy:
    """Copies records in key order, and repeats each commit on the part already copied.

    `target` may be any backend's draft. Only live records reach it, so no deleted byte does.
    """

    def __init__(self, source: Reader, target: Draft) -> None:
        self._source, self._target = source, target
        self._next_key = FIRST_KEY
        self._failure: StorageError | None = None
        self._try_at, self._give_up_at = 0.0, float("inf")

    def advance(self) -> bool:
        """Copy one bounded batch. True once the copy is complete and in its place."""
        if self._failure is not None:
            raise self._failure
        batch, size = {}, 0
        for key, value in self._source.scan(self._next_key, END_OF_KEYS, limit=RECORDS_PER_BATCH):
            batch[key] = value
            size += len(value)
            self._next_key = key + b"\x00"
            if size >= BYTES_PER_BATCH:
                break
        self._target.commit(batch)
        if len(batch) == RECORDS_PER_BATCH or size >= BYTES_PER_BATCH:
            return False
        return self._try_to_finish()

    def mirror(self, batch: Batch) -> None:
        """Repeat a batch that the source has committed. Later keys will be read in their turn."""
        try:
            self._target.commit({k: v for k, v in batch.items() if k < self._next_key})
        except StorageError as error:
            self._failure = error  # the copy fails, not the commit that it repeats

    def abandon(self) -> None:
        self._target.abandon()

    def _try_to_finish(self) -> bool:
        if (began_at := time.monotonic()) < self._try_at:
            time.sleep(0.001)  # its caller asks again at once, and would take a whole core
            return False
        self._give_up_at = min(self._give_up_at, began_at + LONGEST_WAIT_TO_FINISH)
        try:
            self._target.finish(self._source.format_version)  # which may have risen meanwhile
        except TablesInUse as error:
            if (now := time.monotonic()) >= self._give_up_at:
                raise StorageError(
                    f"{error}; a backup or an open transaction is in the way"
                ) from None
            self._try_at = now + RESTS_PER_TRY * (now - began_at)
            return False
        return True


def copy_whole(source: Reader, target: Draft) -> None:
    """Copy a source that does not change."""
    copy = LiveCopy(source, target)
    try:
        while not copy.advance():
            pass
    except BaseException:
        copy.abandon()
        raise
