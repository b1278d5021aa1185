"""Deletes, in bounded batches, what is already unreachable; and copies the store."""

from collections.abc import Iterable
from itertools import islice
from typing import TYPE_CHECKING, Any

from perdure.actors.alarms import Alarms
from perdure.actors.chores import Steps
from perdure.storage import run_index
from perdure.storage.copy import LiveCopy
from perdure.storage.table import Table

if TYPE_CHECKING:
    from perdure.actors.engine import Engine

RUNS_PER_BATCH = 128
KEYS_PER_BATCH = 1_000


class Janitor:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._store = engine.store
        self._sweeping = False
        self.alarms: list[Alarms] = []
        if (retention := engine.options.retention) is not None:
            self.alarms.append(Alarms(self._store.closed, engine.clock, self._expire, retention))

    def expect_expiry(self, closed_at: float) -> None:
        for alarms in self.alarms:
            alarms.expect(closed_at)

    def wake(self) -> None:
        def sweep_once() -> Steps:
            try:
                yield from self.sweep()
            finally:
                self._sweeping = False

        if not self._sweeping:
            self._sweeping = True
            self._engine.chores.add(sweep_once())

    def sweep(self) -> Steps:
        """The trash goes first, so an erased space loses its mark only when nothing is left."""
        while self._empty_trash() or self._clear_erased_space():
            yield

    def copy(self, destination: str | None) -> Steps:
        """Back the store up or, with no destination, compact it."""
        store = self._store
        yield from self.sweep()
        while store.copy is not None:
            yield
        copy = store.copy = LiveCopy(store.backend, destination)
        try:
            while not copy.advance():
                yield
        except BaseException:
            copy.abandon()
            raise
        finally:
            store.copy = None

    def _expire(self, key: bytes) -> None:
        def remove() -> None:
            record = self._store.runs.get(key)
            if record is not None and not run_index.is_erased(self._store, record):
                self._engine.runs.remove(record)

        self._engine.supervisor.attempt(remove)  # a damaged record is left where it is

    def _empty_trash(self) -> bool:
        store, budget = self._store, KEYS_PER_BATCH
        runs = list(islice(store.trash.stored_keys(), 2 * RUNS_PER_BATCH))
        for run in runs:
            owned = (store.log, store.sent, store.streams, store.snapshots, store.blobs)
            budget -= _delete_under(run, owned, budget)
            if budget == 0:
                break
            store.trash.delete(run)
        return bool(runs)

    def _clear_erased_space(self) -> bool:
        store = self._store
        space = next(store.erased.stored_keys(), None)
        if space is None:
            return False
        runs = list(islice(store.by_space.stored_keys(space), RUNS_PER_BATCH))
        for key in runs:
            run_index.remove_run(store, store.runs.require(key[len(space) :]), counted=False)
        schedules = list(islice(store.schedules_by_space.scan(space), RUNS_PER_BATCH))
        for _, schedule_id in schedules:
            self._engine.schedules.remove(schedule_id)
        if not (runs or schedules or _delete_under(space, [store.kv], KEYS_PER_BATCH)):
            store.erased.delete(space)
        return True


def _delete_under(prefix: bytes, tables: Iterable[Table[Any]], most: int) -> int:
    deleted = 0
    for table in tables:
        for key in list(islice(table.stored_keys(prefix), most - deleted)):
            table.delete(key)
            deleted += 1
    return deleted
