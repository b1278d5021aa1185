"""Keeps the indexes and counts in step with the runs' records."""

import heapq
from collections.abc import Iterable, Iterator
from itertools import islice

from perdure.storage import attribute_index, backlog_index, blocks
from perdure.storage.schema.events import RunStatus
from perdure.storage.schema.records import SHARED_SPACE, RunRecord
from perdure.storage.store import Store
from perdure.storage.table import Table, instant, last_number, u64

ALL_SPACES = b""
CLOSED = "."

_STATUS_PREFIX = {
    (status, active): f"{status}{'+' if active else '-'}".encode()
    for status in RunStatus
    for active in (False, True)
}


def add_run(store: Store, record: RunRecord) -> None:
    """Store a new run's record, and enter it in the indexes and counts."""
    key = u64(record.number)
    store.ids.put(record.id.encode(), record.number)
    if record.space != SHARED_SPACE:
        store.by_space.put(u64(record.space) + key, True)
    store.by_workflow.put(workflow_prefix(record.workflow) + key, True)
    store.runs.put(key, record)
    _set_entries(store, key, record, True)
    if record.tags or record.parent or record.retry_of:
        attribute_index.add(store, record)
    _recount(store, record.space, None, _count_name(record))
    _recount_workflow(store, record, None, record.status)
    if not record.number % blocks.SIZE:
        store.stale.wake()


def update_run(store: Store, old: RunRecord, new: RunRecord) -> None:
    """Replace a run's record, and move its entries in the indexes and counts to match."""
    key = u64(new.number)
    store.runs.put(key, new)
    _set_entries(store, key, old, None)
    _set_entries(store, key, new, True)
    if old.tags != new.tags:
        attribute_index.remove(store, old)
        attribute_index.add(store, new)
    if old.backlog != new.backlog:
        backlog_index.set_entries(store, old, present=False)
        backlog_index.set_entries(store, new, present=True)
    if old.status is not new.status or old.closed_at != new.closed_at:
        _recount(store, new.space, _count_name(old), _count_name(new))
    if old.status is not new.status:
        _recount_workflow(store, new, old.status, new.status)
    if new.number < store.stale.below:
        blocks.note_change(store, old, new)


def remove_run(store: Store, record: RunRecord, *, counted: bool = True) -> None:
    """Make a run unreachable. What it owns goes to the trash, to be deleted in batches."""
    key = u64(record.number)
    if store.ids.get(record.id.encode()) == record.number:  # else a newer run has taken the id
        store.ids.delete(record.id.encode())
    store.by_space.delete(u64(record.space) + key)
    store.by_workflow.delete(workflow_prefix(record.workflow) + key)
    store.runs.delete(key)
    _set_entries(store, key, record, None)
    attribute_index.remove(store, record)
    if record.closed_at is not None:
        store.kept.delete(kept_key(record))
    backlog_index.set_entries(store, record, present=False)
    if counted:
        _recount(store, record.space, _count_name(record), None)
    _recount_workflow(store, record, record.status, None)
    if record.number < store.stale.below:
        blocks.note_removal(store, record.number)
    store.trash.put(key, True)


def forget_counts(store: Store, space: int) -> int:
    """Take an erased space's runs out of the totals, and say how many they were."""
    gone = store.counts.get(u64(space)) or {}
    totals = store.counts.get(ALL_SPACES) or {}
    store.counts.put(ALL_SPACES, {s: count - gone.get(s, 0) for s, count in totals.items()})
    store.counts.delete(u64(space))
    return sum(gone.values())


def count_by_status(store: Store, space: int | None = None) -> dict[RunStatus, int]:
    """The runs of one account's space, or of the whole store."""
    counts = store.counts.get(ALL_SPACES if space is None else u64(space)) or {}
    return {status: counts.get(status, 0) + counts.get(status + CLOSED, 0) for status in RunStatus}


def count_by_workflow(store: Store) -> dict[str, dict[str, int]]:
    """And then by status. It is empty until a store of format 1 has been migrated."""
    if attribute_index.indexed_from(store) > attribute_index.FIRST_RUN:
        return {}
    return {name.decode(): counts for name, counts in store.workflow_counts.scan()}


def count_unclosed(store: Store, space: int) -> int:
    """How many of a space's runs have not closed."""
    counts = store.counts.get(u64(space)) or {}
    return sum(counts.get(status, 0) for status in RunStatus)


def find_run(store: Store, run_id: str) -> RunRecord | None:
    number = store.ids.get(run_id.encode())
    record = None if number is None else store.runs.require(u64(number))
    return None if record is None or is_erased(store, record) else record


def first_in_line(store: Store, record: RunRecord) -> int | None:
    """The oldest unclosed run that shares this one's serial key."""
    if record.serial_key is None:
        return None
    first = store.serial.scan(serial_prefix(record.space, record.serial_key), limit=1)
    return next((last_number(key) for key, _ in first), None)


def is_erased(store: Store, record: RunRecord) -> bool:
    """Whether a purge has erased the run's account, so that its records only await deletion."""
    return record.space != SHARED_SPACE and store.erased.get(u64(record.space)) is not None


def numbers_with_status(
    store: Store,
    statuses: Iterable[RunStatus],
    *,
    before: int | None,
    only_active: bool = False,
    limit: int | None = None,
) -> Iterator[int]:
    """The runs with one of `statuses`, newest first."""
    prefixes = [
        _STATUS_PREFIX[status, active]
        for status in statuses
        for active in ((True,) if only_active else (True, False))
    ]
    scans = (
        numbers_under(store.by_status, prefix, before=before, limit=limit) for prefix in prefixes
    )
    return islice(heapq.merge(*scans, reverse=True), limit)


def numbers_under(
    index: Table[bool], prefix: bytes, *, before: int | None, limit: int | None
) -> Iterator[int]:
    """The runs that an index lists under `prefix`, newest first."""
    after = None if before is None else prefix + u64(before)
    entries = index.scan(prefix, after=after, reverse=True, limit=limit)
    return (last_number(key) for key, _ in entries)


def workflow_prefix(name: str) -> bytes:
    return f"{name}\0".encode()


def serial_prefix(space: int, serial_key: str | None) -> bytes:
    """The prefix in the table `serial` of the unclosed runs that share a serial key."""
    return u64(space) + f"{serial_key}\0".encode()


def kept_key(record: RunRecord) -> bytes:
    """A closed run's key in the table `kept`."""
    return record.status.encode() + instant(record.closed_at or 0.0) + u64(record.number)


def _set_entries(store: Store, key: bytes, record: RunRecord, entry: bool | None) -> None:
    """Write the index entries that depend on a run's state or, with None, delete them."""
    store.by_status.put(_STATUS_PREFIX[record.status, record.active] + key, entry)
    if record.wake_at is not None:
        store.timers.put(instant(record.wake_at) + key, entry)
    if record.closed_at is not None:
        store.closed.put(instant(record.closed_at) + key, entry)
    elif record.serial_key is not None:
        store.serial.put(serial_prefix(record.space, record.serial_key) + key, entry)


def _count_name(record: RunRecord) -> str:
    """What a run is counted under: its status, with a mark once it is closed."""
    return record.status if record.closed_at is None else record.status + CLOSED


def _recount(store: Store, space: int, old: str | None, new: str | None) -> None:
    """Move one run from the count `old` to the count `new`, for its space and in the totals."""
    store.counts.move(ALL_SPACES, old, new)
    if space != SHARED_SPACE:
        store.counts.move(u64(space), old, new)


def _recount_workflow(store: Store, record: RunRecord, old: str | None, new: str | None) -> None:
    """A run that the migration has yet to reach is counted then, as it then is."""
    if store.is_migrated or record.number >= attribute_index.indexed_from(store):
        store.workflow_counts.move(record.workflow.encode(), old, new)
