"""The store: every table, and the one commit that covers them all."""

from collections.abc import Callable
from enum import Enum
from typing import Any

from perdure.storage.backends.protocol import FIRST_FORMAT, Backend
from perdure.storage.copy import LiveCopy
from perdure.storage.errors import StorageError
from perdure.storage.event_log import EventLog
from perdure.storage.schema.graph import PackedGraph
from perdure.storage.schema.purge_events import PurgeEvent
from perdure.storage.schema.records import (
    Account,
    BlockTraffic,
    Emission,
    Hooks,
    Refusal,
    RouteRecord,
    RunRecord,
    RunSets,
    ScheduleRecord,
    Snapshot,
)
from perdure.storage.schema.values import MAX_INLINE_SIZE, Value
from perdure.storage.table import RedoLog, Table
from perdure.storage.tally import Tally


class Counter(Enum):
    """Numbers that never repeat in a store."""

    EPOCH = b"epoch"
    RUN = b"run"
    BLOB = b"blob"
    SPACE = b"space"
    JOB = b"job"
    PLACE = b"place"
    SUMMARISED = b"summarised"  # the first run that no summary of a block covers


class Staleness:
    """How far the summaries of blocks lag behind the runs. It errs only on the high side."""

    def __init__(self) -> None:
        self.below = 2**63  # a run from this number on is in no summary
        self.is_known = False
        self.changes = 0
        self.dropped: set[bytes] = set()
        self.meanwhile: set[int] | None = None  # the runs that change while a block is being read
        self.wake: Callable[[], None] = lambda: None  # says that it is time to write them

    def raise_to(self, number: int) -> None:
        self.below, self.is_known = max(self.below, number) if self.is_known else number, True


class Store:
    """The tables over one backend. Writes to them are staged, and committed as one batch.

    A second `Store` on the same backend, never written to, is a view of what is committed.
    The backend's format is raised to `least_format` before the first commit.
    """

    def __init__(self, backend: Backend, least_format: int = FIRST_FORMAT) -> None:
        self.backend, self._least_format = backend, least_format
        self.copy: LiveCopy | None = None  # in progress, so it must see every commit
        self.is_migrated = False  # set once that is seen to have committed, to save a read
        self.stale = Staleness()
        self._redo = RedoLog()
        self.mark = self._redo.keys.__len__  # how many writes were staged since the last commit
        self._tables: dict[bytes, Table[Any]] = {}  # by tag
        table = self._table

        # Tags keep the tables that a start writes close together, so that it dirties few pages,
        # and large values away from the keys that are often looked up in vain.
        self.by_workflow: Table[bool] = table(b"0", bool)  # name, NUL, run
        self.gated: Table[bool] = table(b"1", bool)  # account whose gate is held
        self.hooks: Table[Hooks] = table(b"A", Hooks)  # one record
        self.graphs: Table[PackedGraph] = table(b"B", PackedGraph)  # digest
        self.workflows: Table[bytes] = table(b"C", bytes)  # name: its newest graph's digest
        self.schedules: Table[ScheduleRecord] = table(b"D", ScheduleRecord)  # id
        self.ticks: Table[str] = table(b"E", str)  # time, schedule id
        self.schedules_by_space: Table[str] = table(b"F", str)  # space, schedule id
        self.purge_log: Table[list[PurgeEvent]] = table(b"G", list[PurgeEvent])  # job id
        self.purge_queue: Table[int] = table(b"H", int)  # place: job id
        self.last_purge: Table[int] = table(b"I", int)  # account: job id
        self.erased: Table[bool] = table(b"J", bool)  # space whose records await deletion
        self.trash: Table[bool] = table(b"K", bool)  # run whose records await deletion
        self.rates: Table[float] = table(b"L", float)  # queue, NUL, token: when it began
        self.accounts: Table[Account] = table(b"M", Account)  # name
        self.ids: Table[int] = table(b"N", int)  # run id: run
        self.serial: Table[bool] = table(b"O", bool)  # space, serial key, NUL, run
        self.timers: Table[bool] = table(b"P", bool)  # time, run
        self.by_space: Table[bool] = table(b"Q", bool)  # space, run
        self.closed: Table[bool] = table(b"R", bool)  # time, run
        self.counters: Table[int] = table(b"S", int)  # Counter
        self.counts = self._tables[b"T"] = Tally(backend, self._redo, b"T")  # space; none for all
        self.by_status: Table[bool] = table(b"U", bool)  # status, whether active, run
        self.runs: Table[RunRecord] = table(b"V", RunRecord)  # run
        self.log = self._tables[b"W"] = EventLog(backend, self._redo, b"W")  # run, record number
        self.sent: Table[bool] = table(b"X", bool)  # run, id of an input
        self.streams: Table[Emission] = table(b"Y", Emission)  # run, cursor
        self.kv: Table[bytes] = table(b"Z", bytes)  # space, key
        self.snapshots: Table[Snapshot] = table(b"a", Snapshot)  # run
        self.blobs: Table[bytes] = table(b"b", bytes)  # run, blob
        # Route, space, priority, order, run: the account's name.
        self.backlog: Table[str] = table(b"p", str)
        self.backlog_ages: Table[bool] = table(b"q", bool)  # route, order, run
        self.routes: Table[RouteRecord] = table(b"r", RouteRecord)  # route
        self.account_rates: Table[float] = table(b"s", float)  # space, then as in `rates`
        self.workflow_counts = self._tables[b"t"] = Tally(backend, self._redo, b"t")  # name

        # Format 2 adds these.
        self.migration: Table[list[int]] = table(b"c", list[int])  # how far the indexes reach
        self.by_attribute: Table[bool] = table(b"d", bool)  # tag, parent or original; run
        self.stretches: Table[bool] = table(b"e", bool)  # run before which the clock was set back
        self.kept: Table[bool] = table(b"f", bool)  # outcome, closing time, run
        self.joins: Table[int] = table(b"g", int)  # digest of a start: the run that it joined
        self.joins_by_run: Table[bool] = table(b"h", bool)  # run, digest of a start
        self.run_sets: Table[RunSets] = table(b"u", RunSets)  # a block's first run
        self.traffic: Table[BlockTraffic] = table(b"v", BlockTraffic)  # the same
        self.changed: Table[bool] = table(b"w", bool)  # run that those two are behind on
        self.refusals: Table[Refusal] = table(b"x", Refusal)  # space, row of the inbox

        self._staged = [table.staged for table in self._tables.values()]

    @property
    def keeps_first_format(self) -> bool:
        """Whether the first release can still open the store after the next commit."""
        return max(self.backend.format_version, self._least_format) == FIRST_FORMAT

    def staged_size(self) -> int:
        """How many bytes the next commit would write, keys apart."""
        return sum(map(len, filter(None, self._batch().values())))

    def roll_back(self, mark: int) -> None:
        """Drop the writes that were staged since `mark`."""
        keys, values = self._redo.keys, self._redo.values
        if dropped := set(keys[mark:]):
            del keys[mark:], values[mark:]
            for key in dropped:
                self._tables[key[:1]].forget(key[1:])
            for key, written in zip(keys, values, strict=True):
                if key in dropped:
                    self._tables[key[:1]].redo(key[1:], written)

    def commit(self) -> None:
        """Make the staged writes durable. If that fails they stay staged, for another try."""
        batch = self._batch()
        if self.backend.format_version < self._least_format:
            self.backend.upgrade_format(self._least_format)
        try:
            self.backend.commit(batch)
        except StorageError:
            if self.copy is not None:  # it may have landed all the same, and not be tried again
                self.copy.mirror({key: self.backend.get(key) for key in batch})
            raise
        for staged in filter(None, self._staged):
            staged.clear()
        del self._redo.keys[:], self._redo.values[:]
        if self.copy is not None:
            self.copy.mirror(batch)

    def allocate(self, counter: Counter) -> int:
        """The counter's next number, from 1."""
        number = (self.counters.get(key := counter.value) or 0) + 1
        self.counters.put(key, number)
        return number

    def stow(self, run_key: bytes, encoded: bytes) -> Value:
        """Keep a large value out of the log, and so out of memory and of every replay."""
        return encoded if len(encoded) <= MAX_INLINE_SIZE else self.add_blob(run_key, encoded)

    def add_blob(self, run_key: bytes, encoded: bytes) -> int:
        blob = self.allocate(Counter.BLOB)
        self.blobs.put(run_key + blob.to_bytes(8), encoded)
        return blob

    def fetch(self, run_key: bytes, value: Value) -> bytes:
        """The bytes for which `stow` gave `value`."""
        if isinstance(value, bytes):
            return value
        return self.blobs.require(run_key + value.to_bytes(8))

    def _batch(self) -> dict[bytes, bytes | None]:
        self.log.seal()
        self.counts.seal()
        self.workflow_counts.seal()
        return dict(zip(self._redo.keys, self._redo.values, strict=True))

    def _table(self, tag: bytes, schema: Any) -> Table[Any]:
        self._tables[tag] = Table(self.backend, self._redo, tag, schema)
        return self._tables[tag]
