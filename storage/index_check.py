"""Checks that the tables which format 2 adds agree with the runs' records."""

import contextlib
from collections.abc import Iterator

from perdure.storage import (
    attribute_index,
    backlog_index,
    blocks,
    run_index,
    run_sets,
    time_index,
    traffic,
)
from perdure.storage.errors import CorruptStore
from perdure.storage.schema.records import BlockTraffic, RunRecord, RunSets
from perdure.storage.store import Store
from perdure.storage.table import last_number, u64


class IndexCheck:
    """Its methods give the problems that they find."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._indexed_from = attribute_index.indexed_from(store)
        self._previous: RunRecord | None = None

    def check_run(self, record: RunRecord) -> Iterator[str]:
        """Whether the indexes find a run. Runs must come in the order of their numbers."""
        places = (backlog_index.key_of(record, place) for place in record.backlog)
        if None in map(self._store.backlog.get, places):
            yield "it is missing from the backlog, so it would never get its turn"
        if record.number < self._indexed_from:
            return
        store, previous, self._previous = self._store, self._previous, record
        if not all(map(store.by_attribute.get, attribute_index.keys_of(record))):
            yield "it cannot be found by its tags, its parent or the run that it retries"
        is_set_back = previous is not None and previous.created_at > record.created_at
        if previous and is_set_back and self._stretch_of(record) <= previous.number:
            yield "it cannot be found by its time"

    def check_entries(self) -> Iterator[str]:
        """Whether each entry belongs to a run, and so will be erased with it."""
        store = self._store
        with contextlib.suppress(CorruptStore):  # a damaged record is reported where it is met
            for key in store.by_attribute.stored_keys():
                record = store.runs.get(key[-8:])
                if record is None or key not in attribute_index.keys_of(record):
                    yield _stray("the index by attribute", key[-8:])
            for key in store.kept.stored_keys():
                record = store.runs.get(key[-8:])
                if record is None or key != run_index.kept_key(record):
                    yield _stray("the index of kept runs", key[-8:])
            for key in store.backlog.stored_keys():
                record = store.runs.get(key[-8:])
                if not (
                    record and key in (backlog_index.key_of(record, p) for p in record.backlog)
                ):
                    yield _stray("the backlog", key[-8:])
            for digest, number in store.joins.scan():
                run = u64(number)
                is_known = store.runs.get(run) is not None or store.trash.get(run)
                if not (is_known and store.joins_by_run.get(run + digest)):
                    yield _stray("the table of joins", run)
            yield from self._check_summaries()

    def _check_summaries(self) -> Iterator[str]:
        """Whether each stored summary, once brought up to date, is what its runs' records give."""
        store = self._store
        for start in map(last_number, list(store.run_sets.stored_keys())):
            runs, numbers = blocks.records_of(store, start), range(start, start + blocks.SIZE)
            sets = blocks.read(store, store.run_sets, run_sets.fold, numbers)[0].get(start)
            times = blocks.read(store, store.traffic, traffic.fold, numbers)[0].get(start)
            if not (sets and times and _agree(runs, sets, times)):
                yield f"the summary of the runs from number {start} on does not match them"

    def _stretch_of(self, record: RunRecord) -> int:
        return time_index.start_of_stretch(self._store, record.number + 1)


def _agree(runs: list[RunRecord], sets: RunSets, times: BlockTraffic) -> bool:
    blank = RunSets({}, dict.fromkeys(sets.terms, b""), run_sets.fold(None, runs).spaces)

    def counts(summary: BlockTraffic) -> set[object]:
        return {*traffic.counts(summary, 0, summary.latest, traffic.RESOLUTIONS[-1])}

    return sets == run_sets.fold(blank, runs) and counts(times) == counts(traffic.fold(None, runs))


def _stray(table: str, run: bytes) -> str:
    return f"{table} has a stray entry for run number {int.from_bytes(run)}"
