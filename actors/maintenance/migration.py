"""Enters the runs of a format 1 store in the indexes that format 2 adds.

It goes from the newest run to the oldest. Each batch commits with the number that it has reached,
and nothing else is remembered between two, so it goes on from there after a kill.
"""

from itertools import islice

from msgspec.structs import replace

from perdure.actors.core import logs
from perdure.actors.core.jobs import Batches
from perdure.actors.core.unit_of_work import UnitOfWork
from perdure.actors.run.registry import RunRegistry
from perdure.storage import attribute_index, run_index, time_index
from perdure.storage.attribute_index import FIRST_RUN, INDEXED_FROM
from perdure.storage.errors import CorruptStore
from perdure.storage.schema.events import RunStarted, RunStatus
from perdure.storage.schema.records import RunRecord
from perdure.storage.store import Counter, Store
from perdure.storage.table import u64

RUNS_PER_BATCH = 512
UNPAIRED = b"r"  # then a nonce, in the table `migration`: retries whose original is yet to come


class Migration:
    """Only a system that runs steps may use it, since that raises the store's format."""

    def __init__(self, store: Store, work: UnitOfWork, runs: RunRegistry) -> None:
        self._store, self._work, self._runs = store, work, runs

    def begin(self) -> None:
        """Have every run from now on indexed as it is created."""
        if not attribute_index.has_indexes(self._store):
            self._reach((self._store.counters.get(Counter.RUN.value) or 0) + 1)

    def finish(self) -> Batches:
        """Index the older runs. If damage prevents it, they are still found, by a scan."""
        store = self._store
        while not attribute_index.is_complete(store):
            if (error := self._work.attempt(self._index_batch)) is not None:
                logs.error("the store's older runs cannot be indexed", exc_info=error)
                return
            yield
        while left := list(islice(store.migration.stored_keys(UNPAIRED), RUNS_PER_BATCH)):
            for key in left:
                store.migration.delete(key)
            yield

    def _reach(self, number: int) -> None:
        self._store.migration.put(INDEXED_FROM, [number])

    def _index_batch(self) -> None:
        store = self._store
        before = attribute_index.indexed_from(store)
        found = run_index.numbers_with_status(store, RunStatus, before=before, limit=RUNS_PER_BATCH)
        numbers = list(found)
        # A batch ends on a run that was read. If that is gone by now, a stretch begins in doubt.
        newer = self._read(before)
        for record in filter(None, map(self._read, numbers)):
            if newer is None or newer.created_at < record.created_at:
                time_index.begin_stretch(store, record.number + 1)
            self._index(newer := record)
        self._reach(numbers[-1] if len(numbers) == RUNS_PER_BATCH else FIRST_RUN)

    def _index(self, old: RunRecord) -> None:
        self._store.workflow_counts.move(old.workflow.encode(), None, old.status)
        start = attribute_index.first_event(self._store, old)
        new = attribute_index.with_attributes(self._store, old, start)
        if start is not None and self._pair_retries(new, start):
            new = replace(new, retried=True)
        if new.tags or new.parent or new.retry_of or new.retried:
            self._runs.amend(new)

    def _pair_retries(self, record: RunRecord, start: RunStarted) -> bool:
        """Find the retries of this run, and say whether it has any.

        Format 1 does not say what a run retries, but a retry has its original's nonce. So it is
        taken for a retry of the newest run with that nonce which had closed when it was created.
        """
        table, key = self._store.migration, UNPAIRED + start.nonce
        waiting = table.get(key)
        is_first, unpaired, has_retry = start.inherited is None, [], False
        for retry in filter(None, map(self._read, waiting or ())):
            if is_first or (record.closed_at is not None and record.closed_at <= retry.created_at):
                self._runs.amend(replace(retry, retry_of=record.id))
                has_retry = True
            else:
                unpaired.append(retry.number)
        if not is_first and record.retry_of is None:  # a retry, or a start from a checkpoint
            unpaired.append(record.number)
        if waiting or unpaired:
            table.put(key, unpaired or None)
        return has_retry

    def _read(self, number: int) -> RunRecord | None:
        """A damaged record must not hold back the others."""
        try:
            return self._store.runs.get(u64(number))
        except CorruptStore:
            return None
