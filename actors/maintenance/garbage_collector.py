"""Deletes, in bounded batches, the records of deleted runs and of erased accounts."""

from collections.abc import Iterable
from itertools import islice
from typing import Any

from perdure.actors.core.jobs import BackgroundJobs, Batches
from perdure.actors.core.unit_of_work import UnitOfWork
from perdure.actors.schedules.scheduler import Scheduler
from perdure.storage import run_index
from perdure.storage.store import Store
from perdure.storage.table import Table

RUNS_PER_BATCH = 64
KEYS_PER_BATCH = 500
LARGEST_SCALE = 8  # of a batch, while runs are removed faster than plain batches delete them


class GarbageCollector:
    """What it deletes is already unreachable, and marked in the table `trash` or `erased`."""

    def __init__(
        self, store: Store, work: UnitOfWork, jobs: BackgroundJobs, scheduler: Scheduler
    ) -> None:
        self._store, self._work, self._jobs, self._scheduler = store, work, jobs, scheduler
        self._sweeping = False
        self._owed = 0  # about how many runs were removed and not yet deleted

    def wake(self) -> None:
        """Something was removed. Sweep in the background, until nothing is left."""

        def sweep_until_clean() -> Batches:
            try:
                while any(self._store.trash.stored_keys()) or any(self._store.erased.stored_keys()):
                    yield from self.sweep()
            finally:
                self._sweeping, self._owed = False, 0

        self._owed += 1
        if not self._sweeping:
            self._sweeping = True
            self._jobs.add(sweep_until_clean())

    def sweep(self) -> Batches:
        """Delete what is unreachable now. It ends even if more runs expire with every commit."""
        spaces = list(self._store.erased.stored_keys())
        for space in spaces:
            while self._clear_erased_space(space):
                yield
        yield from self._empty_trash()
        for space in spaces:  # a space loses its mark only when nothing is left of it
            self._store.erased.delete(space)
            yield

    def _empty_trash(self) -> Batches:
        """Batches go in key order, so all that is there now has gone once its last run has."""
        trash = self._store.trash
        last = next(trash.scan(reverse=True), None)
        while last is not None and trash.get(last[0]):
            self._delete_oldest_trash()
            yield

    def _delete_oldest_trash(self) -> None:
        scale = min(1 + self._owed // (2 * RUNS_PER_BATCH), LARGEST_SCALE)
        store, budget = self._store, scale * KEYS_PER_BATCH
        self._work.may_spend_reserve = True
        runs = list(islice(store.trash.stored_keys(), scale * 2 * RUNS_PER_BATCH))
        # Most tables have nothing of any of them, which one scan shows.
        has_joins = store.joins_by_run.has_any_between(runs[0], runs[-1])
        tables: list[Table[Any]] = [
            store.log,
            store.sent,
            store.streams,
            store.snapshots,
            store.blobs,
        ]
        owned = [table for table in tables if table.has_any_between(runs[0], runs[-1])]
        for run in runs:
            for key in list(store.joins_by_run.stored_keys(run, limit=budget)) if has_joins else ():
                store.joins.delete(key[len(run) :])
                store.joins_by_run.delete(key)
                budget -= 1
            budget -= _delete_under(run, owned, budget)
            if budget == 0:
                break
            store.trash.delete(run)
            self._owed = max(self._owed - 1, 0)

    def _clear_erased_space(self, space: bytes) -> bool:
        """Remove one batch of its runs, schedules and keys. False if it had none left."""
        store = self._store
        self._work.may_spend_reserve = True
        runs = list(islice(store.by_space.stored_keys(space), RUNS_PER_BATCH))
        for key in runs:
            run_index.remove_run(store, store.runs.require(key[len(space) :]), counted=False)
        schedules = list(islice(store.schedules_by_space.scan(space), RUNS_PER_BATCH))
        for _, schedule_id in schedules:
            self._scheduler.remove(schedule_id)
        keyed = store.kv, store.account_rates, store.refusals
        return bool(runs or schedules or _delete_under(space, keyed, KEYS_PER_BATCH))


def _delete_under(prefix: bytes, tables: Iterable[Table[Any]], most: int) -> int:
    deleted = 0
    for table in tables:
        for key in list(islice(table.stored_keys(prefix), most - deleted)):
            table.delete(key)
            deleted += 1
    return deleted
