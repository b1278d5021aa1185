"""A run's state and history, folded in the dashboard from the pages of its log.

The engine only copies bytes for it, so looking at a large run holds up no other. An update reads
just the records that are new.
"""

import threading
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import msgspec
from msgspec.structs import replace

from perdure._base.ops import Port
from perdure.actors.protocol import queries
from perdure.actors.protocol.calls import RunRef
from perdure.actors.protocol.views import EventView, RunInfo, StepStatus
from perdure.actors.run import views
from perdure.actors.run.activity_views import ActivityViews
from perdure.actors.run.machine.fast_fold import apply_all
from perdure.actors.run.machine.plan import Plan
from perdure.actors.run.machine.state import RunState
from perdure.storage.errors import CorruptStore
from perdure.storage.schema.events import (
    NodeEvent,
    RunEvent,
    RunStarted,
    StepCompleted,
    StepStarted,
)

PAGE_BYTES, SHORT_BYTES = 2**17, 2**15

Subject = int | str  # of an event: a node, an activity's label, or else the kind of a run's event

_decode = msgspec.msgpack.Decoder(list[RunEvent]).decode


class RunCopy:
    """Hold `lock` while using it. Events are numbered from 1, as in `run.history()`."""

    state: RunState
    _page: queries.LogPage
    _info: RunInfo | None
    _cleanup: dict[str, int] | None

    def __init__(self, port: Port, run: RunRef, plan_of: Callable[[bytes], Plan]) -> None:
        self._port, self._run, self._plan_of = port, run, plan_of
        self.lock = threading.Lock()
        self.previews: dict[tuple[int, int], str] = {}  # of large values, by blob and length
        self._start_again()

    def __len__(self) -> int:
        return len(self._events)

    def catch_up(self, deadline: float) -> bool:
        """Read at least a page, and on until `deadline`. True if that was the whole log."""
        while True:
            self._take(page := self._read(PAGE_BYTES))
            if page.is_last or time.monotonic() > deadline:
                return page.is_last

    def catch_up_if_near(self) -> bool:
        """Read the rest of the log if that is short, and say whether it was."""
        page = self._read(SHORT_BYTES)
        if is_near := page.is_last and sum(map(len, page.records)) <= SHORT_BYTES:
            self._take(page)
        return is_near

    def info(self) -> RunInfo:
        """What `run.info()` gives."""
        if self._info is None:
            info = views.info(self._page.record, self.state, self._page.delays)
            self._info = replace(info, steps=info.steps | self._calls.steps(self.state))
        return self._info

    def node_of(self, label: str) -> int | None:
        """The node of a step or a clean-up step. An activity's call has none."""
        if (step := self.state.plan.position.get(label)) is not None:
            return step
        if self._cleanup is None:
            nodes, graph = enumerate(self.state.nodes), self.state.graph
            self._cleanup = {graph.label(n): i for i, n in nodes if n.role and n.map is None}
        return self._cleanup.get(label)

    def items_of(self, node: int) -> dict[StepStatus, list[int]]:
        """The nodes of a map's items, by status."""
        if node not in self._items:
            found, nodes = defaultdict[StepStatus, list[int]](list), self.state.nodes
            for index in range(*nodes[node].items or (0, 0)):
                found[views.status_of(nodes[index])].append(index)
            self._items[node] = dict(found)
        return self._items[node]

    def event(self, number: int) -> EventView:
        event = self._events[number - 1]
        shown = self._of_calls.get(number) or (event, None, views.kind_of(type(event)))
        return views.event_view(self.state, *shown)

    def newest_first(self, subject: Subject) -> Iterator[int]:
        """The numbers of the events about one subject."""
        number = self._latest.get(subject, 0)
        while number:
            yield number
            number = self._earlier[number - 1]

    def history_of(self, subject: Subject) -> Sequence[int]:
        """The same, oldest first and, for a map, with those of its items."""
        items = self.state.nodes[subject].items if isinstance(subject, int) else None
        if items is None:
            return list(self.newest_first(subject))[::-1]
        first, stop = items
        nodes = enumerate(self._nodes, 1)
        return [number for number, node in nodes if first <= node < stop or node == subject]

    def _read(self, size: int) -> queries.LogPage:
        page: queries.LogPage = self._port.perform(queries.ReadLog(self._run, self._records, size))
        return page

    def _take(self, page: queries.LogPage) -> None:
        try:
            self._fold(page)
        except BaseException:
            self._start_again()
            raise

    def _start_again(self) -> None:
        self._records = 0
        self._calls = ActivityViews()
        self._events: list[RunEvent] = []
        self._of_calls: dict[int, views.ShownEvent] = {}  # by number, the events of activities
        self._nodes = array("q")  # of each event, or -1
        self._earlier = array("q")  # of each event: the number of its subject's previous one, or 0
        self._latest: dict[Subject, int] = {}
        self._forget_derived()

    def _forget_derived(self) -> None:
        self._info = self._cleanup = None
        self._items: dict[int, dict[StepStatus, list[int]]] = {}

    def _fold(self, page: queries.LogPage) -> None:
        if page.record.quarantined:
            raise CorruptStore("the run cannot be rebuilt from its log")
        try:
            log = [event for record in page.records for event in _decode(record)]
        except msgspec.DecodeError as error:
            raise CorruptStore(f"the run's log does not decode ({error})") from error
        is_first = not self._records
        if is_first:
            if not (log and isinstance(log[0], RunStarted)):
                raise CorruptStore("the run's log has lost its beginning; restore a backup")
            self.state = RunState.begin(self._plan_of(log[0].graph), log[0])
        if log or (page.record, page.delays) != (self._page.record, self._page.delays):
            self._forget_derived()
        apply_all(self.state, log[is_first:])
        self._index(log)
        self._records += len(page.records)
        self._page = replace(page, records=[])

    def _index(self, log: list[RunEvent]) -> None:
        latest, earlier, nodes, shown = self._latest, self._earlier, self._nodes, self._events
        workers, number = self._calls.workers, len(shown)
        subject: Subject
        for event in log:
            # These two are most of a large log, and are never about an activity's call.
            if type(event) is StepCompleted:
                nodes.append(subject := event.node)
            elif type(event) is StepStarted:
                nodes.append(subject := event.node)
                workers[subject] = event.worker
            elif (found := views.as_shown(event, self._calls)) is None:
                continue
            elif (call := found[1]) is not None:
                nodes.append(-1)
                subject, self._of_calls[number + 1] = call.name, found
            elif isinstance(event, NodeEvent):
                nodes.append(subject := event.node)
            else:
                nodes.append(-1)
                subject = of_run(found[2])
            earlier.append(latest.get(subject, 0))
            latest[subject] = number = number + 1
            shown.append(event)


def of_run(kind: str) -> Subject:
    """The subject of the run's own events of one kind. No label holds a NUL."""
    return f"\0{kind}"
