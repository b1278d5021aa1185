"""Checks a store from its pages up to its runs. It works on a copy."""

from collections import Counter
from collections.abc import Iterator
from pathlib import Path

from msgspec import Struct

from perdure._cli.store_copy import opened_copy
from perdure.actors.run import views
from perdure.actors.run.catalog import Catalog
from perdure.actors.run.log import RunLog
from perdure.storage import attribute_index, run_index
from perdure.storage.backends.postgres.address import PostgresStore
from perdure.storage.errors import CorruptStore
from perdure.storage.index_check import IndexCheck
from perdure.storage.schema.records import RunRecord
from perdure.storage.store import Store
from perdure.storage.table import Table, u64


class Findings(Struct):
    """What `perdure verify` has counted, and the problems that it found."""

    records: int = 0
    runs: int = 0
    problems: list[str] = []


def verify_store(place: Path | PostgresStore) -> Findings:
    findings = Findings()
    try:
        with opened_copy(place) as backend:
            findings.records = backend.verify()
            _check_contents(Store(backend), findings)
    except CorruptStore as error:
        findings.problems.append(str(error))
    return findings


def _check_contents(store: Store, findings: Findings) -> None:
    catalog, statuses = Catalog(store), Counter[str]()
    snapshots = set(store.snapshots.stored_keys())
    indexes = IndexCheck(store)
    for key in store.runs.stored_keys():
        subject = f"run number {int.from_bytes(key)}"
        try:
            record = store.runs.require(key)
            unindexed = list(indexes.check_run(record))
            if run_index.is_erased(store, record):
                continue
            subject = f"run {record.id!r}"
            findings.problems += (f"{subject}: {problem}" for problem in unindexed)
            findings.runs += 1
            statuses[record.status] += 1
            for problem in _check_run(store, catalog, record, has_snapshot=key in snapshots):
                findings.problems.append(f"{subject}: {problem}")
        except Exception as error:  # whatever stops a replay here would stop it in a host
            cause = error if isinstance(error, CorruptStore) else f"it does not replay ({error!r})"
            findings.problems.append(f"{subject}: {cause}")
    for table in vars(store).values():
        if isinstance(table, Table) and table not in (store.runs, store.log):
            for _ in table.scan():  # which decodes each record
                pass
    findings.problems += indexes.check_entries()
    if statuses != Counter(run_index.count_by_status(store)):
        findings.problems.append("the counts by status do not match the runs")


def _check_run(
    store: Store, catalog: Catalog, record: RunRecord, *, has_snapshot: bool
) -> Iterator[str]:
    key = u64(record.number)
    state = RunLog(store, record.number).replay(catalog, use_snapshot=False)
    if any(found != key + u64(n) for n, found in enumerate(store.log.stored_keys(key))):
        yield "its log has a gap"
    elif not record.quarantined and state.status is not record.status:
        yield f"it is recorded as {record.status}, but its log leaves it {state.status}"
    elif (
        not record.quarantined
        and attribute_index.complete(store, record).tags != state.lifecycle.tags
    ):
        yield "its tags are not those in its log"
    elif has_snapshot:
        resumed = RunLog(store, record.number).replay(catalog)
        if views.info(record, resumed) != views.info(record, state):
            yield "its snapshot does not agree with its log"
    if store.ids.get(record.id.encode()) != record.number:
        yield "it cannot be found by its id"
    for event in views.history(state, RunLog(store, record.number).events()):
        if event.value is not None:
            store.fetch(key, event.value)
