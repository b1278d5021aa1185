"""A run's log in the store: appending to it, and folding it from the latest snapshot."""

import struct
from collections.abc import Callable, Iterator
from typing import cast

import msgspec
from msgspec import Struct, field

from perdure.actors.run.catalog import Catalog
from perdure.actors.run.machine.state import SNAPSHOT_VERSION, Frozen, RunState
from perdure.storage.errors import CorruptStore
from perdure.storage.schema.events import (
    CleanupBegan,
    MapExpanded,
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
# A snapshot is written and read in one go, unlike a log. So a run with many nodes has one only
# after it has had `RARELY` events for each, which a map alone never does.
MANY_NODES, RARELY = 5_000, 10
EVENTS_PER_PAGE = 500
MAY_NEED_PREPARING = {MapExpanded, CleanupBegan}

_record_key = struct.Struct("!QQ").pack  # of a run's number and the record's


def start_of(store: Store, record: RunRecord) -> RunStarted:
    """A run's first event, read without a replay."""
    return cast(RunStarted, store.log.require(_record_key(record.number, 0))[0])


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


class RunLog(Struct, eq=False):
    """One run's log. Each record holds the events that one commit added."""

    _store: Store
    _number: int
    _records: int = 0
    _open_key: bytes = b""
    until_snapshot: int = field(default_factory=lambda: FEWEST_EVENTS_PER_SNAPSHOT)  # in events
    snapshot_size: int = 0  # of the latest, in bytes
    readied_at: float = 0.0  # when a node last became ready, in the events that `replay` read

    @property
    def has_staged(self) -> bool:
        """Whether this object has appended an event since the last commit."""
        return self._open_key in self._store.log.open

    def append(self, event: RunEvent) -> None:
        table = self._store.log
        if self._open_key not in table.open:
            self._open_key = _record_key(self._number, self._records)
            self._records += 1
            self.until_snapshot -= 1
        elif type(event) is not StepProgressed:  # which mostly takes the place of an earlier one
            self.until_snapshot -= 1
        table.append(self._open_key, event)

    def take_snapshot(self, state: RunState) -> None:
        """`state` must be the fold of every event so far."""
        if len(state.nodes) >= MANY_NODES and -self.until_snapshot < RARELY * len(state.nodes):
            return
        snapshot = Snapshot(SNAPSHOT_VERSION, self._records, state.freeze())
        self._store.snapshots.put(u64(self._number), snapshot)
        self._open_key = b""  # a snapshot covers whole records
        self._note_snapshot(snapshot)

    def replay(self, catalog: Catalog, *, use_snapshot: bool = True) -> RunState:
        """Fold the log, staged records included."""
        return Replay(self, catalog, use_snapshot=use_snapshot).finish()

    def load_snapshot(self, catalog: Catalog) -> RunState | None:
        """The state at the latest snapshot, from which reading then goes on."""
        snapshot = self._store.snapshots.get(u64(self._number))
        if snapshot is None or snapshot.version != SNAPSHOT_VERSION:
            return None
        frozen = msgspec.msgpack.decode(snapshot.state, type=Frozen)
        self._records = snapshot.records
        self._note_snapshot(snapshot)
        return RunState.thaw(catalog.plan(frozen.lifecycle.start.graph), frozen)

    def read_page(self) -> tuple[list[RunEvent], bool]:
        """The next of `events`, in whole records, and whether they are the last."""
        page: list[RunEvent] = []
        while len(page) < EVENTS_PER_PAGE:
            if (record := self._store.log.get(_record_key(self._number, self._records))) is None:
                return page, True
            self._records += 1
            page += record
        return page, False

    def continued_in(self, store: Store) -> "RunLog":
        """A reader of the same log in another view of the store, from where this one stands."""
        return RunLog(store, self._number, self._records)

    def events(self) -> Iterator[RunEvent]:
        """The events that this object has not yet read or written."""
        while (record := self._store.log.get(_record_key(self._number, self._records))) is not None:
            self._records += 1
            yield from record

    def _note_snapshot(self, snapshot: Snapshot) -> None:
        self.snapshot_size = len(snapshot.state)
        worth = self.snapshot_size // SNAPSHOT_BYTES_PER_EVENT
        self.until_snapshot = max(worth, FEWEST_EVENTS_PER_SNAPSHOT)


class Replay:
    """The fold of a log, made a page at a time. `page` has the events that were folded last.

    `watch` is called after each event but the first.
    """

    def __init__(
        self,
        log: RunLog,
        catalog: Catalog,
        *,
        use_snapshot: bool = True,
        watch: Callable[[RunState, RunEvent], None] | None = None,
    ) -> None:
        self.log, self._catalog, self._watch = log, catalog, watch
        self.page: list[RunEvent] = []
        self._left: list[RunEvent] = []  # read, but from the event on that is being prepared for
        self._state = log.load_snapshot(catalog) if use_snapshot else None
        self._suspended_at: float | None = None

    @property
    def state(self) -> RunState:
        if self._state is None:
            raise CorruptStore("the run's log has lost its beginning; restore a backup")
        return self._state

    def advance(self) -> bool:
        """Fold the next page. True if that was the last."""
        log, state = self.log, self._state
        page, is_last = (self._left, False) if self._left else log.read_page()
        self.page, self._left, skipped = page, [], 0
        if state is None and page and isinstance(start := page[0], RunStarted):
            self._state, skipped = RunState.begin(self._catalog.plan(start.graph), start), 1
        state = self.state
        for place, event in enumerate(page[skipped:], skipped):
            if type(event) in MAY_NEED_PREPARING and not state.prepare_for(event):
                self.page, self._left, is_last = page[:place], page[place:], False
                break
            readied = len(state.graph.newly_ready)
            state.apply(event)
            if self._watch is not None:
                self._watch(state, event)
            # A node that was lost, or suspended only for a queue, has been ready all along.
            if type(event) is StepWaiting:
                self._suspended_at = event.at
            elif len(state.graph.newly_ready) > readied and type(event) is not StepLost:
                log.readied_at = log.readied_at if event.at == self._suspended_at else event.at
        log.until_snapshot -= len(self.page)
        return is_last

    def finish(self) -> RunState:
        while not self.advance():
            pass
        return self.state
