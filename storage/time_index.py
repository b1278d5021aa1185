"""Finds runs by when they were created, with no index entry for each.

Runs are numbered in the order of their creation, so the table of runs is itself sorted by time,
except where the clock was set back. Those places are marked, and split it into sorted *stretches*.
"""

from collections.abc import Callable

from perdure.storage import attribute_index
from perdure.storage.errors import CorruptStore
from perdure.storage.schema.records import RunRecord
from perdure.storage.store import Store
from perdure.storage.table import last_number, u64


def note_new_run(store: Store, record: RunRecord) -> None:
    """Begin a stretch with this run, unless the one before it was created no later."""
    earlier = store.runs.scan(after=u64(record.number), reverse=True, limit=1)
    try:
        is_in_order = all(other.created_at <= record.created_at for _, other in earlier)
    except CorruptStore:
        is_in_order = False
    if not is_in_order and attribute_index.has_indexes(store):
        begin_stretch(store, record.number)


def begin_stretch(store: Store, number: int) -> None:
    store.stretches.put(u64(number), True)


def start_of_stretch(store: Store, before: int) -> int:
    """The first number of the stretch that holds the number just below `before`."""
    marks = store.stretches.scan(after=u64(before), reverse=True, limit=1)
    return next((last_number(key) for key, _ in marks), attribute_index.FIRST_RUN)


def first_that(store: Store, numbers: range, is_late: Callable[[RunRecord], bool]) -> int:
    """A binary search within one stretch: runs below the result are not late, and the rest are."""
    low, high = numbers.start, numbers.stop
    while low < high:
        middle = (low + high) // 2
        _, record = next(store.runs.scan(after=u64(middle - 1), limit=1), (None, None))
        if record is None or record.number >= high or is_late(record):
            high = middle
        else:
            low = record.number + 1
    return low
