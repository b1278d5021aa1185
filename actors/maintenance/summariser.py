"""Writes, in the background, the summaries of blocks of runs that counts are read from."""

import contextlib
from collections.abc import Callable
from itertools import takewhile

from perdure.actors.core.jobs import BackgroundJobs, Batches
from perdure.storage import attribute_index, blocks, run_sets, traffic
from perdure.storage.errors import CorruptStore
from perdure.storage.schema.records import BlockTraffic, RunSets
from perdure.storage.store import Counter, Store
from perdure.storage.table import last_number, u64


class Summariser:
    """It takes one block for each commit. Readers do without whatever it has yet to reach."""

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
            store.counters.put(Counter.SUMMARISED.value, reached + blocks.SIZE)
            self._write(reached)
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
            self._write(start)
            after = u64(start + blocks.SIZE - 1)
            yield

    def _write(self, start: int) -> None:
        """After many changes it starts afresh, so that a tag that has become common gets a set."""
        store, key = self._store, u64(start)
        found = store.changed.scan(after=u64(start + blocks.SIZE), reverse=True, limit=blocks.SIZE)
        marks = list(takewhile(key.__le__, (mark for mark, _ in found)))
        new: tuple[RunSets | None, BlockTraffic | None] = None, None
        with contextlib.suppress(CorruptStore):  # that is for whoever reads the damaged run
            old_sets, old_traffic = store.run_sets.get(key), store.traffic.get(key)
            if old_sets and old_traffic and len(marks) < blocks.SIZE // 2:
                runs = store.runs.require_many(marks)
            else:
                old_sets, old_traffic, runs = None, None, blocks.records_of(store, start)
            if runs or old_sets:
                new = run_sets.fold(old_sets, runs), traffic.fold(old_traffic, runs)
        store.run_sets.put(key, new[0])
        store.traffic.put(key, new[1])
        for mark in marks:
            store.changed.delete(mark)
