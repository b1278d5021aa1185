"""A run's log in the store: appending to it, and folding it from the latest snapshot."""

from collections.abc import Iterator
from typing import cast

import msgspec

from perdure.actors.run.catalog import Catalog
from perdure.actors.run.machine.state import SNAPSHOT_VERSION, Frozen, RunState
from perdure.storage.errors import CorruptStore
from perdure.storage.schema.events import (
    RunEvent,
    RunStarted,
    StepLost,
    StepProgressed,
    StepWaiting,
)
from perdure.storage.schema.records import RunRecord, Snapshot
from perdure.storage.store import Store
from perdure.storage.table import u64

# A snapshot is taken when replay would cost about as much as writing one, so the two together
# stay linear in the number of events.
FEWEST_EVENTS_PER_SNAPSHOT = 256
SNAPSHOT_BYTES_PER_EVENT = 32


def start_of(store: Store, record: RunRecord) -> RunStarted:
    """A run's first event, read without a replay."""
    return cast(RunStarted, store.log.require(u64(record.number) + u64(0))[0])


def encoded_records(store: Store, number: int, start: int, size: int) -> tuple[list[bytes], bool]:
    """About `size` bytes of a log's committed records, and whether they reach its end."""
    key, records = u64(number), list[bytes]()
    for place, record in store.log.stored_bytes(key, key + u64(start)):
        if place != key + u64(start + len(records)):
            break  # a replay ends at a gap too
        if size <= 0:
            return records, False
        records.append(record)
        size -= len(record)
    return records, True


class RunLog:
    """One run's log. Each record holds the events that one commit added."""

    __slots__ = (
        "_key",
        "_open_key",
        "_records",
        "_store",
        "readied_at",
        "snapshot_size",
        "until_snapshot",
    )

    def __init__(self, store: Store, number: int) -> None:
        self._store = store
        self._key = u64(number)
        self._records = 0
        self._open_key = b""
        self.until_snapshot = FEWEST_EVENTS_PER_SNAPSHOT  # in events
        self.snapshot_size = 0  # of the latest, in bytes
        self.readied_at = 0.0  # when a node last became ready, in the events that `replay` read

    @property
    def has_staged(self) -> bool:
        """Whether this object has appended an event since the last commit."""
        return self._open_key in self._store.log.open

    def append(self, event: RunEvent) -> None:
        table = self._store.log
        if self._open_key not in table.open:
            self._open_key = self._key + u64(self._records)
            self._records += 1
        elif type(event) is StepProgressed:
            self.until_snapshot += 1  # it mostly takes the place of an earlier one
        table.append(self._open_key, event)
        self.until_snapshot -= 1

    def take_snapshot(self, state: RunState) -> None:
        """`state` must be the fold of every event so far."""
        snapshot = Snapshot(SNAPSHOT_VERSION, self._records, state.freeze())
        self._store.snapshots.put(self._key, snapshot)
        self._open_key = b""  # a snapshot covers whole records
        self._note_snapshot(snapshot)

    def replay(self, catalog: Catalog, *, use_snapshot: bool = True) -> RunState:
        """Fold the log, staged records included."""
        state = None
        snapshot = self._store.snapshots.get(self._key) if use_snapshot else None
        if snapshot is not None and snapshot.version == SNAPSHOT_VERSION:
            frozen = msgspec.msgpack.decode(snapshot.state, type=Frozen)
            state = RunState.thaw(catalog.plan(frozen.lifecycle.start.graph), frozen)
            self._records = snapshot.records
            self._note_snapshot(snapshot)
        suspended_at = None
        for event in self.events():
            self.until_snapshot -= 1
            if state is not None:
                readied = len(state.graph.newly_ready)
                state.apply(event)
                # A node that was lost, or suspended only for a queue, has been ready all along.
                if type(event) is StepWaiting:
                    suspended_at = event.at
                elif len(state.graph.newly_ready) > readied and type(event) is not StepLost:
                    self.readied_at = self.readied_at if event.at == suspended_at else event.at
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
        self.snapshot_size = len(snapshot.state)
        worth = self.snapshot_size // SNAPSHOT_BYTES_PER_EVENT
        self.until_snapshot = max(worth, FEWEST_EVENTS_PER_SNAPSHOT)
