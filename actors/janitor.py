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

RUNS_PER_BATCH = 64
KEYS_PER_BATCH = 500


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
        def sweep_until_clean() -> Steps:
            try:
                while any(self._store.trash.stored_keys()) or any(self._store.erased.stored_keys()):
                    yield from self.sweep()
            finally:
                self._sweeping = False

        if not self._sweeping:
            self._sweeping = True
            self._engine.chores.add(sweep_until_clean())

    def sweep(self) -> Steps:
        """Delete what is unreachable now. It ends even if more runs expire with every commit."""
        spaces = list(self._store.erased.stored_keys())
        for space in spaces:
            while self._clear_erased_space(space):
                yield
        yield from self._empty_trash()
        for space in spaces:  # a space loses its mark only when nothing is left of it
            self._store.erased.delete(space)
            yield

    def copy(self, destination: str | None) -> Steps:
        """Back the store up or, with no destination, compact it."""
        store = self._store
        sweep = self.sweep()
        # A backup is a way out of a full disk. It then takes along what awaits deletion.
        while not (destination and self._engine.commits.failure) and next(sweep, True) is None:
            yield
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

    def _empty_trash(self) -> Steps:
        """Batches go in key order, so all that is there now has gone once its last run has."""
        trash = self._store.trash
        last = next(trash.scan(reverse=True), None)
        while last is not None and trash.get(last[0]):
            self._delete_oldest_trash()
            yield

    def _delete_oldest_trash(self) -> None:
        store, budget = self._store, KEYS_PER_BATCH
        self._engine.commits.claim_reserve()
        owned = (store.log, store.sent, store.streams, store.snapshots, store.blobs)
        for run in list(islice(store.trash.stored_keys(), 2 * RUNS_PER_BATCH)):
            budget -= _delete_under(run, owned, budget)
            if budget == 0:
                break
            store.trash.delete(run)

    def _clear_erased_space(self, space: bytes) -> bool:
        """Remove one batch of its runs, schedules and keys. False if it had none left."""
        store = self._store
        self._engine.commits.claim_reserve()
        runs = list(islice(store.by_space.stored_keys(space), RUNS_PER_BATCH))
        for key in runs:
            run_index.remove_run(store, store.runs.require(key[len(space) :]), counted=False)
        schedules = list(islice(store.schedules_by_space.scan(space), RUNS_PER_BATCH))
        for _, schedule_id in schedules:
            self._engine.schedules.remove(schedule_id)
        return bool(runs or schedules or _delete_under(space, [store.kv], KEYS_PER_BATCH))


def _delete_under(prefix: bytes, tables: Iterable[Table[Any]], most: int) -> int:
    deleted = 0
    for table in tables:
        for key in list(islice(table.stored_keys(prefix), most - deleted)):
            table.delete(key)
            deleted += 1
    return deleted
