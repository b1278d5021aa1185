"""The index of runs by their attributes: each tag, their parent, and the run that they retry.

A store of format 1 has no such index. Its runs are entered by a migration, newest first, so at any
time the index covers the runs from some number on. The time index covers the same ones.
"""

import contextlib
from collections.abc import Mapping

from msgspec.structs import replace

from perdure.storage.errors import CorruptStore
from perdure.storage.schema.events import RunStarted
from perdure.storage.schema.records import RunRecord
from perdure.storage.store import Store
from perdure.storage.table import u64

INDEXED_FROM = b""  # a key of the table `migration`
FIRST_RUN, NO_RUN = 1, 2**63


def indexed_from(store: Store) -> int:
    """The number of the oldest run that the indexes cover. `NO_RUN` if the store has none."""
    if store.is_migrated:
        return FIRST_RUN
    number = (store.migration.get(INDEXED_FROM) or [NO_RUN])[0]
    store.is_migrated = number == FIRST_RUN and INDEXED_FROM not in store.migration.staged
    return number


def has_indexes(store: Store) -> bool:
    """If not, the store may be of format 1, and only tables of that format may be written."""
    return indexed_from(store) != NO_RUN


def is_complete(store: Store) -> bool:
    return indexed_from(store) == FIRST_RUN


def prefixes(
    tags: Mapping[str, str] | None, parent: str | None, retry_of: str | None
) -> list[bytes]:
    """Where the index lists the runs that have each of these attributes."""
    found = [f"t{name}\0{value}\0" for name, value in (tags or {}).items()]
    found += [f"{kind}{run}\0" for kind, run in (("p", parent), ("r", retry_of)) if run is not None]
    return [prefix.encode() for prefix in found]


def keys_of(record: RunRecord) -> list[bytes]:
    number = u64(record.number)
    return [prefix + number for prefix in prefixes(record.tags, record.parent, record.retry_of)]


def add(store: Store, record: RunRecord) -> None:
    if has_indexes(store):
        for key in keys_of(record):
            store.by_attribute.put(key, True)


def remove(store: Store, record: RunRecord) -> None:
    for key in keys_of(record):
        store.by_attribute.delete(key)


def first_event(store: Store, record: RunRecord) -> RunStarted | None:
    """A run's first event, or None if that is damaged."""
    with contextlib.suppress(CorruptStore):
        events = store.log.get(u64(record.number) + u64(0))
        if events and isinstance(events[0], RunStarted):
            return events[0]
    return None


def with_attributes(store: Store, record: RunRecord, start: RunStarted | None) -> RunRecord:
    """The record of a run that is not indexed yet, with what its log and its caller can add.

    An earlier release never writes these fields, and drops them when it rewrites a record.
    """
    parent = record.parent
    if parent is None and record.caller is not None:
        with contextlib.suppress(CorruptStore):
            parent = store.runs.require(u64(record.caller)).id
    tags = record.tags or (start.tags if start else None)
    retry_of = record.retry_of or (start.retry_of if start else None)
    return replace(record, tags=tags, parent=parent, retry_of=retry_of)


def complete(store: Store, record: RunRecord) -> RunRecord:
    """Any run's record, with all that is known of its attributes."""
    if record.number >= indexed_from(store):
        return record
    return with_attributes(store, record, first_event(store, record))
