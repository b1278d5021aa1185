"""Writes, in the background, the summaries of blocks of runs that counts are read from."""

import contextlib
from collections.abc import Callable, Generator
from typing import TypeVar

from perdure.actors.core.jobs import BackgroundJobs, Batches
from perdure.storage import attribute_index, blocks, run_sets, traffic
from perdure.storage.errors import CorruptStore
from perdure.storage.schema.records import BlockTraffic, RunSets
from perdure.storage.store import Counter, Store
from perdure.storage.table import Table, last_number, u64

T = TypeVar("T")

ENTRIES_PER_BATCH = 512


class Summariser:
    """It takes one block at a time. Readers do without whatever it has yet to reach."""

    def __init__(self, store: Store, jobs: BackgroundJobs, has_room: Callable[[], bool]) -> None:
        self._store, self._jobs, self._has_room = store, jobs, has_room
        self._is_working = self._is_wanted = False
        store.stale.wake = self.wake
        store.stale.changes = blocks.MOST_CHANGED  # an earlier owner may have left any number

    def wake(self) -> None:
        self._is_wanted = True
        if not self._is_working:
            self._is_working = True
            self._jobs.add(self._work())

    def _work(self) -> Batches:
        try:
            while self._is_wanted and attribute_index.is_complete(self._store):
                self._is_wanted = False
                yield from self._add_new_blocks()
                yield from self._refresh_marked_blocks()
        finally:
            self._is_working = False

    def _add_new_blocks(self) -> Batches:
        store = self._store
        while (reached := blocks.summarised_to(store)) < blocks.due_to(store) and self._has_room():
            store.stale.raise_to(reached + blocks.SIZE)
            if (yield from self._write(reached)):
                store.counters.put(Counter.SUMMARISED.value, reached + blocks.SIZE)
            yield

    def _refresh_marked_blocks(self) -> Batches:
        """It waits until there is much to do, as each block costs a whole summary."""
        store, stale, after = self._store, self._store.stale, None
        if stale.changes < blocks.MOST_CHANGED and len(stale.dropped) < blocks.MOST_DROPPED:
            return
        stale.changes, stale.dropped = 0, set()
        while self._has_room() and (mark := next(store.changed.scan(after=after, limit=1), None)):
            start = blocks.start_of(last_number(mark[0]))
            if start >= blocks.summarised_to(store):  # its first summary was rolled back
                return
            yield from self._write(start)
            after = u64(start + blocks.SIZE - 1)
            yield

    def _write(self, start: int) -> Generator[None, None, bool]:
        """Read a block over several batches, and stage its summaries. False if there is no room."""
        store, key, numbers = self._store, u64(start), range(start, start + blocks.SIZE)
        store.stale.meanwhile = meanwhile = set[int]()
        new: tuple[RunSets | None, BlockTraffic | None] = None, None

        def changed_meanwhile() -> set[bytes]:
            return set(map(u64, meanwhile.intersection(numbers)))

        try:
            marks = set((yield from _read(store.changed, numbers)))
            with contextlib.suppress(CorruptStore):  # that is for whoever reads the damaged run
                old_sets, old_traffic = store.run_sets.get(key), store.traffic.get(key)
                if old_sets and old_traffic and len(marks) < blocks.SIZE // 2:
                    runs = store.runs.require_many(sorted(marks | changed_meanwhile()))
                else:  # afresh, so that a tag that has become common gets a set
                    old_sets, old_traffic = None, None
                    read = yield from _read(store.runs, numbers)
                    again = {each: store.runs.get(each) for each in changed_meanwhile()}
                    runs = list(filter(None, (read | again).values()))
                if runs or old_sets:
                    new = run_sets.fold(old_sets, runs), traffic.fold(old_traffic, runs)
        finally:
            store.stale.meanwhile = None
        if has_room := self._has_room():
            store.run_sets.put(key, new[0])
            store.traffic.put(key, new[1])
            for mark in {key, *marks, *changed_meanwhile()}:
                store.changed.delete(mark)
        return has_room


def _read(table: Table[T], numbers: range) -> Generator[None, None, dict[bytes, T]]:
    """A block's entries, a part in each batch."""
    entries: dict[bytes, T] = {}
    for first in range(0, len(numbers), ENTRIES_PER_BATCH):
        entries.update(blocks.entries_of(table, numbers[first : first + ENTRIES_PER_BATCH]))
        yield
    return entries
