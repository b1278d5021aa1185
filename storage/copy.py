"""Copying a store while it is in use, for compaction and backups."""

from perdure.storage.backends.protocol import Backend, Batch
from perdure.storage.errors import StorageError

RECORDS_PER_BATCH = 2_000
BYTES_PER_BATCH = 4 * 2**20


class LiveCopy:
    """Copies records in key order, and repeats each commit on the part already copied.

    It goes record by record because LMDB's own compacting copy keeps some deleted keys.
    """

    def __init__(self, source: Backend, destination: str | None) -> None:
        self._source = source
        self._target = source.begin_copy(destination)
        self._next_key = b"\x00"
        self._failure: StorageError | None = None

    def advance(self) -> bool:
        """Copy one bounded batch. True once the copy is complete and in its place."""
        if self._failure is not None:
            raise self._failure
        batch, size = {}, 0
        for key, value in self._source.scan(self._next_key, b"\xff"):
            batch[key] = value
            size += len(value)
            self._next_key = key + b"\x00"
            if len(batch) == RECORDS_PER_BATCH or size >= BYTES_PER_BATCH:
                self._target.commit(batch)
                return False
        self._target.commit(batch)
        self._source.finish_copy(self._target)
        return True

    def mirror(self, batch: Batch) -> None:
        try:
            self._target.commit({k: v for k, v in batch.items() if k < self._next_key})
        except StorageError as error:
            self._failure = error  # the copy fails, not the commit that it repeats

    def abandon(self) -> None:
        self._source.abandon_copy(self._target)
