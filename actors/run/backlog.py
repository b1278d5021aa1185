"""Loads the runs of the backlog as their turns come.

While many runs are loaded, one whose steps all have to wait leaves them in the store's backlog, and
its actor goes. In admission, one placeholder stands for each line of the backlog. It has the
account, priority, order, lane and limits of the line's first step, so it waits just as that would.

The store alone says what is in a line. A placeholder may be ahead of its line, as when the first
run was cancelled, and is put right when its turn comes.
"""

from collections.abc import Callable
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from perdure.actors.core import logs
from perdure.actors.core.jobs import Batches
from perdure.actors.core.unit_of_work import UnitOfWork
from perdure.actors.dispatch.admission import Admission
from perdure.actors.dispatch.execution import Placeholder
from perdure.actors.run.task_builder import TaskBuilder
from perdure.storage import backlog_index
from perdure.storage.backlog_index import LINE, ORDER, RANK, ROUTE, SPACE
from perdure.storage.errors import CorruptStore
from perdure.storage.schema.records import Route, RunRecord
from perdure.storage.store import Store
from perdure.storage.table import last_number

RUNS_PER_LOAD = 64
MOST_LOADED_AHEAD = 2048  # over all lines, unless they are more than that
LINES_PER_BATCH = 256
# Runs whose code is missing are loaded only to be blocked, so they come after all that can run.
NO_LANE, LAST = ("", False), -(2**64)


class Turn(NamedTuple):
    """Why a run is being loaded."""

    route: Route  # whose turn has come
    is_committed: bool  # all that the run has done


class Backlog:
    """`lines` has each stored line's placeholder, and `turns` the runs that are being loaded."""

    def __init__(
        self, store: Store, work: UnitOfWork, admission: Admission, builder: TaskBuilder
    ) -> None:
        self._store, self._work, self._admission, self._builder = store, work, admission, builder
        self.lines: dict[bytes, Placeholder] = {}
        self.turns: dict[int, Turn] = {}

    def restore(self) -> Batches:
        """Give each stored line its placeholder. No run is read."""
        store = self._store
        for route in list(store.routes.stored_keys()):
            self._admission.go_after(backlog_index.order_at_end(store, route, newest=True))
        for count, (key, account) in enumerate(backlog_index.first_of_each_line(store), 1):
            self._note(key, account or None, store.routes.require(key[ROUTE]).route)
            if count % LINES_PER_BATCH == 0:
                yield

    def expect(self, record: RunRecord) -> None:
        """Whoever stages a record with places in the backlog must say so."""
        for place in record.backlog:
            key = backlog_index.key_of(record, place)
            self._work.after_commit(partial(self._note, key, record.account, place.route))

    def follow_code(self, workflow: str) -> None:
        """Code was registered, which may name other executors and queues."""
        self._admission.queues.clear()
        for old in [each for each in self.lines.values() if each.route.code == workflow]:
            self._replace(old, self._placeholder(old.key, old.account, old.route))

    def load_due(
        self,
        read_ahead: Callable[[int], bool],
        wake: Callable[[list[int]], None],
        has_acted: Callable[[int], bool],
    ) -> int | None:
        """Load the first runs of the line at which admission has stopped, and say how many.

        None if it has come to one with a long log, of which it reads only a page in each turn.
        `wake` returns once the runs have offered their steps.
        """
        due, self._admission.due = self._admission.due, None
        assert due is not None
        most = max(1, min(RUNS_PER_LOAD, MOST_LOADED_AHEAD // len(self.lines)))
        try:
            keys = backlog_index.keys_from(self._store, due.key, most + 1)
        except CorruptStore as error:
            logs.error("a line of the backlog cannot be read, and is left", exc_info=error)
            keys = []
        batch, today = [], self._placeholder(due.key, due.account, due.route)
        if keys and (keys[0], today.lane, today.limits) == (due.key, due.lane, due.limits):
            # Those of a lower priority could stay loaded for long, so they are left.
            batch = list(takewhile(lambda key: key[RANK] == due.key[RANK], keys[:most]))
        turns = {n: Turn(due.route, not has_acted(n)) for n in map(last_number, batch)}
        self.turns, loaded = turns, list(takewhile(read_ahead, turns))
        wake(loaded)
        self.turns = {}
        if len(keys) > len(loaded):
            self._replace(due, self._placeholder(keys[len(loaded)], due.account, due.route))
        else:
            self._admission.withdraw(self.lines.pop(due.key[LINE]))
        return len(loaded) if len(loaded) == len(turns) else None

    def _note(self, key: bytes, account: str | None, route: Route) -> None:
        old = self.lines.get(key[LINE])
        if old is None or key < old.key:
            self._replace(old, self._placeholder(key, account, route))

    def _replace(self, old: Placeholder | None, new: Placeholder) -> None:
        self.lines[new.key[LINE]] = new
        self._admission.add(new)
        if old is not None:  # last, so that its account keeps its turn
            self._admission.withdraw(old)

    def _placeholder(self, key: bytes, account: str | None, route: Route) -> Placeholder:
        way = self._builder.way_of(route, int.from_bytes(key[SPACE]))
        lane, limits = way or (NO_LANE, ())
        priority = backlog_index.priority_in(key) if way else LAST
        order = int.from_bytes(key[ORDER])
        return Placeholder(lane, account, priority, order, limits, key=key, route=route)
