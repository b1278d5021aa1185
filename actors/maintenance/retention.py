"""Deletes closed runs once they are older than the system's `retention` for their outcome."""

from collections.abc import Mapping
from functools import partial

from perdure.actors.core.clock import Clock
from perdure.actors.core.durable_timers import DurableTimers
from perdure.actors.core.unit_of_work import UnitOfWork
from perdure.actors.maintenance.garbage_collector import GarbageCollector
from perdure.actors.run.registry import RunRegistry
from perdure.storage import run_index
from perdure.storage.schema.events import DECIDED
from perdure.storage.store import Store


class Retention:
    """Every run is looked at after the shortest of the periods, by way of the table `closed`.

    One that is to stay longer then moves to the table `kept`, where each outcome has its own
    timers. Neither table holds a period, so a system may be opened with other ones.
    """

    def __init__(
        self,
        periods: float | Mapping[str, float] | None,
        store: Store,
        clock: Clock,
        work: UnitOfWork,
        runs: RunRegistry,
        collector: GarbageCollector,
    ) -> None:
        self._store, self._runs, self._collector = store, runs, collector
        if not isinstance(periods, Mapping):
            periods = {} if periods is None else dict.fromkeys(DECIDED, periods)
        self._periods, self._shortest = periods, min(periods.values(), default=0.0)
        # A damaged record is left where it is.
        look, expire = partial(work.attempt, self._look), partial(work.attempt, self._expire)
        self.closed = DurableTimers(store.closed, clock, look, self._shortest)
        self._kept = {
            outcome: DurableTimers(store.kept, clock, expire, period, outcome.encode())
            for outcome, period in periods.items()
        }
        self.timers = [self.closed, *self._kept.values()] if periods else []

    def _look(self, key: bytes) -> None:
        record = self._store.runs.get(key)
        if record is None or record.closed_at is None:
            return
        if self._periods.get(record.status) == self._shortest:
            self._expire(key)
            return
        self._store.kept.put(run_index.kept_key(record), True)
        if record.status in self._kept:
            self._kept[record.status].expect(record.closed_at)

    def _expire(self, key: bytes) -> None:
        record = self._store.runs.get(key)
        if record is not None and not run_index.is_erased(self._store, record):
            self._runs.remove(record)
            self._collector.wake()
