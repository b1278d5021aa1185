"""Copying a store while it is in use, for compaction and backups."""

from perdure.storage.backends.protocol import END_OF_KEYS, FIRST_KEY, Batch, Draft, Reader
from perdure.storage.errors import StorageError

RECORDS_PER_BATCH = 2_000
BYTES_PER_BATCH = 4 * 2**20


class LiveCopy:
    """Copies records in key order, and repeats each commit on the part already copied.

    `target` may be any backend's draft. Only live records reach it, so no deleted byte does.
    """

    def __init__(self, source: Reader, target: Draft) -> None:
        self._source, self._target = source, target
        self._next_key = FIRST_KEY
        self._failure: StorageError | None = None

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
        self._target.finish(self._source.format_version)  # which may have risen meanwhile
        return True

    def mirror(self, batch: Batch) -> None:
        """Repeat a batch that the source has committed. Later keys will be read in their turn."""
        try:
            self._target.commit({k: v for k, v in batch.items() if k < self._next_key})
        except StorageError as error:
            self._failure = error  # the copy fails, not the commit that it repeats

    def abandon(self) -> None:
        self._target.abandon()


def copy_whole(source: Reader, target: Draft) -> None:
    """Copy a source that does not change."""
    copy = LiveCopy(source, target)
    try:
        while not copy.advance():
            pass
    except BaseException:
        copy.abandon()
        raise
