"""Runs in blocks of consecutive numbers, whose summaries let a count skip the runs' records.

A summary is only a cache. Starting or ending a run never rewrites one: the newest blocks have none,
and a change to an older run leaves a mark in the table `changed`. A reader brings a summary up to
date from the marked runs, and makes a missing one from the records, so it is always exact.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from itertools import takewhile
from typing import TypeAlias, TypeVar

from perdure.storage.schema.records import RunRecord
from perdure.storage.store import Counter, Store
from perdure.storage.table import Table, last_number, u64

SIZE = 2_048  # runs
BLOCKS_PER_PAGE = 32
# How much a reader may have to read for itself before the summaries are written again.
NEWEST_BLOCKS, MOST_CHANGED, MOST_DROPPED = 4, 4_096, 4

S = TypeVar("S")
# Gives a summary with some of its runs as they are now or, from None, that of a whole block.
Fold: TypeAlias = Callable[[S | None, Sequence[RunRecord]], S]


def start_of(number: int) -> int:
    """The first number of a run's block, which also names that block."""
    return number - number % SIZE


def summarised_to(store: Store) -> int:
    """No run from this number on is in a summary."""
    return store.counters.get(Counter.SUMMARISED.value) or 0


def due_to(store: Store) -> int:
    """The runs below this number are old enough to be summarised."""
    return start_of(store.counters.get(Counter.RUN.value) or 0) - NEWEST_BLOCKS * SIZE


def note_change(store: Store, old: RunRecord, new: RunRecord) -> None:
    """Mark a run below `store.stale.below`, if its summaries no longer fit it."""
    is_same = old.status is new.status and old.closed_at == new.closed_at and old.tags == new.tags
    if not is_same and _may_be_summarised(store, new.number):
        store.changed.put(u64(new.number), True)
        store.stale.changes += 1
        if store.stale.meanwhile is not None:
            store.stale.meanwhile.add(new.number)
        if store.stale.changes >= MOST_CHANGED:
            store.stale.wake()


def note_removal(store: Store, number: int) -> None:
    """Drop the summaries of a run below `store.stale.below`, since they hold its tags."""
    if _may_be_summarised(store, number):
        key = u64(start_of(number))
        store.run_sets.delete(key)
        store.traffic.delete(key)
        store.changed.put(key, True)  # so that they are made again
        store.stale.dropped.add(key)
        if store.stale.meanwhile is not None:
            store.stale.meanwhile.add(number)
        if len(store.stale.dropped) >= MOST_DROPPED:
            store.stale.wake()


def entries_of(table: Table[S], numbers: range) -> list[tuple[bytes, S]]:
    """Those of a table whose keys are runs' numbers, oldest first."""
    found = table.scan(after=u64(numbers.start - 1) if numbers.start else None, limit=len(numbers))
    stop = u64(numbers.stop)
    return list(takewhile(lambda entry: entry[0] < stop, found))


def records_of(store: Store, start: int) -> list[RunRecord]:
    """The runs of one block, oldest first."""
    return [run for _, run in entries_of(store.runs, range(start, start + SIZE))]


def read(
    store: Store, table: Table[S], fold: Fold[S], numbers: range
) -> tuple[dict[int, S], int | None]:
    """The summaries of the newest blocks that overlap `numbers`, and where the next page begins.

    It takes four reads of the backend, and decodes at most a block's worth of records.
    """
    newest = next(store.runs.scan(after=u64(numbers.stop), reverse=True, limit=1), None)
    if newest is None or newest[1].number < numbers.start:
        return {}, None
    top = start_of(newest[1].number)
    wanted = range(top, start_of(numbers.start) - 1, -SIZE)[:BLOCKS_PER_PAGE]
    stored = table.scan(after=u64(top + 1), reverse=True, limit=len(wanted))
    unbroken = takewhile(lambda p: p[0] == last_number(p[1][0]), zip(wanted, stored, strict=False))
    if summaries := {start: summary for start, (_, summary) in unbroken}:
        summaries = _brought_up_to_date(store, summaries, fold)
    else:
        summaries = {top: fold(None, records_of(store, top))}
    oldest = min(summaries)
    return summaries, oldest if oldest > numbers.start else None


def bits_of(numbers: Iterable[int]) -> int:
    """A set of the runs of one block, with a bit for each."""
    digits, size, one = bytearray(b"0" * SIZE), SIZE, ord("1")
    for number in numbers:
        digits[number % size] = one
    return int(digits[::-1], 2)


def pack(bits: int) -> bytes:
    return bits.to_bytes((bits.bit_length() + 7) // 8)


def _may_be_summarised(store: Store, number: int) -> bool:
    if not store.stale.is_known:
        store.stale.raise_to(summarised_to(store))
    return number < store.stale.below


def _brought_up_to_date(store: Store, summaries: dict[int, S], fold: Fold[S]) -> dict[int, S]:
    """Leaves out the older ones if they have too many marks for one page."""
    oldest = min(summaries)
    marks = store.changed.scan(after=u64(max(summaries) + SIZE), reverse=True, limit=SIZE + 1)
    numbers = list(takewhile(oldest.__le__, (last_number(key) for key, _ in marks)))
    if len(numbers) > SIZE:
        oldest = start_of(numbers[-1]) + SIZE
    changed = defaultdict[int, list[RunRecord]](list)
    for run in store.runs.require_many([u64(number) for number in numbers if number >= oldest]):
        changed[start_of(run.number)].append(run)
    return {
        start: fold(summary, changed[start]) if start in changed else summary
        for start, summary in summaries.items()
        if start >= oldest
    }
