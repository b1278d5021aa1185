"""Backups and compaction, as background jobs."""

from collections.abc import Callable

from perdure.actors.core.jobs import Batches
from perdure.actors.core.unit_of_work import UnitOfWork
from perdure.actors.maintenance.garbage_collector import GarbageCollector
from perdure.storage.backends.backups import begin_backup
from perdure.storage.backends.protocol import Draft
from perdure.storage.copy import LiveCopy
from perdure.storage.store import Store


class Copier:
    """Copies the live store, one copy at a time, and leaves out what is garbage."""

    def __init__(self, store: Store, work: UnitOfWork, collector: GarbageCollector) -> None:
        self._store, self._work, self._collector = store, work, collector

    def compact(self) -> Batches:
        yield from self._collector.sweep()
        yield from self._copy(self._store.backend.begin_rewrite)

    def back_up(self, destination: str) -> Batches:
        """It is a way out of a full disk, so while commits fail it takes the garbage along."""
        sweep = self._collector.sweep()
        while self._work.failure is None and next(sweep, True) is None:
            yield
        yield from self._copy(lambda: begin_backup(self._store.backend, destination))

    def _copy(self, begin_draft: Callable[[], Draft]) -> Batches:
        store = self._store
        while store.copy is not None:
            yield
        copy = store.copy = LiveCopy(store.backend, begin_draft())
        try:
            while not copy.advance():
                yield
        except BaseException:
            copy.abandon()
            raise
        finally:
            store.copy = None
