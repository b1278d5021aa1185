"""A run's log in the store: appending to it, and folding it from the latest snapshot."""

from collections.abc import Iterator
from typing import cast

import msgspec

from perdure.actors.catalog import Catalog
from perdure.actors.run.state import SNAPSHOT_VERSION, Frozen, RunState
from perdure.storage.errors import CorruptStore
from perdure.storage.events import RunEvent, RunStarted
from perdure.storage.records import RunRecord, Snapshot
from perdure.storage.store import Store
from perdure.storage.table import u64

# A snapshot is taken when replay would cost about as much as writing one, so the two together
# stay linear in the number of events.
FEWEST_EVENTS_PER_SNAPSHOT = 256
SNAPSHOT_BYTES_PER_EVENT = 32


def start_of(store: Store, record: RunRecord) -> RunStarted:
    return cast(RunStarted, store.log.require(u64(record.number) + u64(0))[0])


class RunLog:
    """Each record holds the events that one commit added."""

    __slots__ = ("_key", "_records", "_store", "_until_snapshot")

    def __init__(self, store: Store, number: int) -> None:
        self._store = store
        self._key = u64(number)
        self._records = 0
        self._until_snapshot = FEWEST_EVENTS_PER_SNAPSHOT

    def append(self, events: list[RunEvent], state: RunState | None) -> None:
        """`state`, if it can be trusted, is the fold of everything up to the last of `events`."""
        self._store.log.put(self._key + u64(self._records), events)
        self._records += 1
        self._until_snapshot -= len(events)
        if self._until_snapshot <= 0 and state is not None and state.life.closed_at is None:
            snapshot = Snapshot(SNAPSHOT_VERSION, self._records, state.freeze())
            self._store.snapshots.put(self._key, snapshot)
            self._note_snapshot(snapshot)

    def replay(self, catalog: Catalog, *, use_snapshot: bool = True) -> RunState:
        """Fold the log, staged records included."""
        state = None
        snapshot = self._store.snapshots.get(self._key) if use_snapshot else None
        if snapshot is not None and snapshot.version == SNAPSHOT_VERSION:
            frozen = msgspec.msgpack.decode(snapshot.state, type=Frozen)
            state = RunState.thaw(catalog.plan(frozen.life.start.graph), frozen)
            self._records = snapshot.records
            self._note_snapshot(snapshot)
        for event in self.events():
            self._until_snapshot -= 1
            if state is not None:
                state.apply(event)
            elif isinstance(event, RunStarted):
                state = RunState.begin(catalog.plan(event.graph), event)
            else:
                break
        if state is None:
            raise CorruptStore("the run's log has lost its beginning; restore a backup")
        return state

    def events(self) -> Iterator[RunEvent]:
        """The events that this object has not yet read or written."""
        while (record := self._store.log.get(self._key + u64(self._records))) is not None:
            self._records += 1
            yield from record

    def _note_snapshot(self, snapshot: Snapshot) -> None:
        worth = len(snapshot.state) // SNAPSHOT_BYTES_PER_EVENT
        self._until_snapshot = max(worth, FEWEST_EVENTS_PER_SNAPSHOT)
