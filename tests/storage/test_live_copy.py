import pytest

from perdure import StorageError
from perdure.storage.backends.memory import MemoryBackend
from perdure.storage.copy import RECORDS_PER_BATCH, LiveCopy
from perdure.storage.store import Store


class Unsure(MemoryBackend):
    """It can report as failed a commit that has landed."""

    fails = False

    def commit(self, batch):
        super().commit(batch)
        if self.fails:
            raise StorageError("the sync failed")


def test_a_compaction_keeps_a_commit_that_landed_though_it_failed_and_was_then_dropped():
    store = Store(backend := Unsure())
    for number in range(RECORDS_PER_BATCH + 1):
        store.kv.put(number.to_bytes(8), b"old")
    store.commit()
    store.copy = LiveCopy(backend, backend.begin_rewrite())
    assert not store.copy.advance()
    store.kv.put(bytes(8), b"new")
    backend.fails = True
    with pytest.raises(StorageError):
        store.commit()
    store.roll_back(0)
    backend.fails = False
    assert store.copy.advance()
    assert Store(backend).kv.get(bytes(8)) == b"new"
