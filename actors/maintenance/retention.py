"""Deletes closed runs once they are older than the system's `retention`."""

from functools import partial

from perdure.actors.core.clock import Clock
from perdure.actors.core.durable_timers import DurableTimers
from perdure.actors.core.unit_of_work import UnitOfWork
from perdure.actors.maintenance.garbage_collector import GarbageCollector
from perdure.actors.run.registry import RunRegistry
from perdure.storage import run_index
from perdure.storage.store import Store


class Retention:
    """With no `seconds`, runs are kept for ever, and its timers must not be fired."""

    def __init__(
        self,
        seconds: float | None,
        store: Store,
        clock: Clock,
        work: UnitOfWork,
        runs: RunRegistry,
        collector: GarbageCollector,
    ) -> None:
        self._store, self._runs, self._collector = store, runs, collector
        expire = partial(work.attempt, self._expire)  # a damaged record is left where it is
        self.timers = DurableTimers(store.closed, clock, expire, seconds or 0.0)

    def _expire(self, key: bytes) -> None:
        record = self._store.runs.get(key)
        if record is not None and not run_index.is_erased(self._store, record):
            self._runs.remove(record)
            self._collector.wake()
