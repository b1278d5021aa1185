"""Describes the retry of a closed run, and finds the retries that a run has had."""

from collections.abc import Iterator
from functools import partial

from msgspec import Struct

from perdure.actors.core.jobs import BackgroundJobs
from perdure.actors.run.catalog import Catalog
from perdure.actors.run.log import Replay, RunLog
from perdure.actors.run.machine import inheritance, repairs
from perdure.actors.run.machine.items import do_part
from perdure.actors.run.machine.partial_work import PastRecorder
from perdure.actors.run.messages import NewRun
from perdure.storage import attribute_index, run_index
from perdure.storage.schema.events import FailedUndo
from perdure.storage.schema.records import RunRecord
from perdure.storage.schema.values import Value
from perdure.storage.store import Store
from perdure.storage.table import u64


class _Reading(Struct):
    """How far a closed run has been read for its retry."""

    replay: Replay
    recorder: PastRecorder
    done_items: dict[int, dict[int, Value]] = {}
    collecting: Iterator[int] | None = None  # those, once the log has been folded


class Retries:
    """Reads the runs that are retried. `salts` never repeats, even across openings."""

    def __init__(
        self,
        store: Store,
        committed: Store,
        catalog: Catalog,
        jobs: BackgroundJobs,
        salts: Iterator[int],
    ) -> None:
        self._store, self._committed, self._catalog, self._salts = store, committed, catalog, salts
        self._jobs = jobs
        self._partly_read: dict[int, _Reading] = {}  # by run

    def read_ahead(self, number: int) -> bool:
        """Fold one more page of a closed run's log for `describe`. True if none is left.

        It reads only what has committed, since a staged record may yet grow or be dropped.
        """
        if self._committed.runs.require(u64(number)).closed_at is None:
            return True
        earlier = self._partly_read.pop(number, None)
        reading = earlier or self._begin_reading(number)
        is_last = reading.replay.advance()
        self._partly_read[number] = reading
        if not is_last or (earlier and reading.replay.page):  # a long log's end has its own turn
            return False
        if reading.collecting is None:
            state = reading.replay.state
            reading.collecting = inheritance.collect_done_items(state, reading.done_items)
        return do_part(reading.collecting)

    def forget_read_ahead(self, number: int) -> None:
        self._partly_read.pop(number, None)

    def describe(self, old: RunRecord, run_id: str, from_step: str | None = None) -> NewRun:
        reading = self._partly_read.pop(old.number, None) or self._begin_reading(old.number)
        reading.replay.log = reading.replay.log.continued_in(self._store)
        past = reading.recorder.past(reading.replay.finish(), reading.done_items)
        fetch, lifecycle = partial(self._store.fetch, u64(old.number)), past.state.lifecycle
        start = lifecycle.start
        step = repairs.failed_undo(past.state)
        self._jobs.free_gradually(*past.state.containers())  # from a later turn on
        return NewRun(
            run_id,
            self._catalog.resolve(old.workflow),
            fetch(start.input),
            old.account,
            old.space,
            priority=start.priority,
            trace=start.trace,
            serial_key=old.serial_key,
            inherited=inheritance.for_retry(past, from_step, next(self._salts), fetch),
            nonce=start.nonce,
            scheduled_at=start.scheduled_at,
            tags=lifecycle.tags,
            retry_of=old,
            is_alert=start.is_alert,
            failed_undo=lifecycle.failed_undo
            if step is None
            else FailedUndo(old.number, old.id, step),
        )

    def descendants(self, record: RunRecord) -> list[RunRecord]:
        """A run's retries and theirs, as far as they are still stored."""
        return self._with_retries([record])[1:]

    def chain(self, record: RunRecord) -> list[RunRecord]:
        """The oldest stored run that this one stems from by retries, and all its descendants."""
        while record.retry_of is not None:
            original = run_index.find_run(self._store, record.retry_of)
            if original is None or original.number >= record.number:  # its id was used again
                break
            record = original
        return self._with_retries([record])

    def latest(self, run_id: str) -> RunRecord | None:
        """The run with this id or, if a person has retried it, the newest of its retries.

        Those may outlive it.
        """
        record = run_index.find_run(self._store, run_id)
        found = self._with_retries([record] if record else self._retries_of(run_id, after=0))
        return max(found, key=lambda each: each.number, default=None)

    def is_settled(self, failed: FailedUndo) -> bool | None:
        """Whether every undo of that run has completed since. None if the run is gone."""
        if self._store.runs.get(u64(failed.number)) is None:
            return None
        return repairs.failed_undo(RunLog(self._store, failed.number).replay(self._catalog)) is None

    def _begin_reading(self, number: int) -> _Reading:
        log, recorder = RunLog(self._committed, number), PastRecorder()
        replay = Replay(log, self._catalog, use_snapshot=False, watch=recorder.note)
        return _Reading(replay, recorder)

    def _with_retries(self, found: list[RunRecord]) -> list[RunRecord]:
        for run in found:  # which grows meanwhile
            if run.retried:
                found += self._retries_of(run.id, after=run.number)
        return found

    def _retries_of(self, run_id: str, after: int) -> list[RunRecord]:
        """Those up to the number `after` retried an older run that had the same id."""
        store, (prefix,) = self._store, attribute_index.prefixes(None, None, run_id)
        numbers = run_index.numbers_under(store.by_attribute, prefix, before=None, limit=None)
        return [store.runs.require(u64(number)) for number in numbers if number > after]
