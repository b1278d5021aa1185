"""A run's whole state, as the one fold of its events that serves live running and recovery."""

from bisect import insort
from collections import deque
from operator import itemgetter

import msgspec
from msgspec import Struct

from perdure.actors.protocol.journal_keys import parts_of
from perdure.actors.run.machine import node as node_machine
from perdure.actors.run.machine.journals import Journals
from perdure.actors.run.machine.lifecycle import Life
from perdure.actors.run.machine.node import Node, Phase, Role
from perdure.actors.run.machine.plan import Plan
from perdure.actors.run.machine.readiness import Readiness
from perdure.storage.schema import events
from perdure.storage.schema.events import Carried, Entry, RunStatus, Site, UndoCall
from perdure.storage.schema.values import Value

# Raise this when the layout of Frozen, Life or Node changes; older snapshots are then ignored.
SNAPSHOT_VERSION = 2

NOTHING_CARRIED = Carried()


class OwedUndo(Struct, array_like=True):
    """A call of an activity that began, and that clean-up would undo."""

    step: int  # the caller
    undo: UndoCall
    result: Value | None = None
    child: str | None = None  # the run that carries it out, if it has an executor of its own


class Frozen(Struct, array_like=True):
    """What a snapshot holds. The rest of a run's state is derived from it."""

    life: Life
    nodes: list[Node]
    inbox: dict[str, list[tuple[int, Value]]]
    children: dict[str, tuple[int, str]]
    first_failure: int | None
    changes: int
    labels: dict[str, int]
    undos: dict[str, OwedUndo]


class RunState:
    """All that is known of one run. Only `apply` changes it."""

    __slots__ = (
        "children", "first_failure", "graph", "inbox", "journals", "labels", "life", "nodes",
        "plan", "undos",
    )  # fmt: skip

    def __init__(self, life: Life, graph: Readiness, changes: int = 0) -> None:
        self.life = life
        self.graph = graph
        self.plan = graph.plan
        self.nodes = graph.nodes
        # Input that no wait has taken yet, each with the number of its arrival.
        self.inbox: dict[str, deque[tuple[int, Value]]] = {}
        self.children: dict[str, tuple[int, str]] = {}  # called runs still out: node and key
        self.first_failure: int | None = None
        self.journals = Journals(graph.nodes, changes)
        self.labels: dict[str, int] = {}  # how often each activity has been called
        self.undos: dict[str, OwedUndo] = {}  # by node and key, oldest first

    @classmethod
    def begin(cls, plan: Plan, start: events.RunStarted) -> "RunState":
        carried = start.carried or {}
        settled = {
            step: Phase.SKIPPED if brought.skipped else Phase.COMPLETED
            for step, brought in carried.items()
            if brought.skipped or brought.result is not None
        }
        state = cls(Life.begin(start, plan.graph.timeout), Readiness.begin(plan, settled, start.at))
        for step in settled:
            state.nodes[step].result = carried[step].result
            if carried[step].arguments:
                state.graph.keep_items(step, carried[step].arguments, start.at)
        return state

    @classmethod
    def thaw(cls, plan: Plan, frozen: Frozen) -> "RunState":
        state = cls(frozen.life, Readiness.restore(plan, frozen.nodes), frozen.changes)
        state.labels, state.undos = frozen.labels, frozen.undos
        state.inbox = {name: deque(values) for name, values in frozen.inbox.items()}
        state.children, state.first_failure = frozen.children, frozen.first_failure
        return state

    def freeze(self) -> bytes:
        inbox = {name: list(values) for name, values in self.inbox.items()}
        frozen = Frozen(
            self.life,
            self.nodes,
            inbox,
            self.children,
            self.first_failure,
            self.journals.changes,
            self.labels,
            self.undos,
        )
        return msgspec.msgpack.encode(frozen)

    def carried(self, step: int) -> Carried:
        return (self.life.start.carried or {}).get(step, NOTHING_CARRIED)

    @property
    def unread(self) -> dict[str, int]:
        """By name, how many inputs no wait has taken."""
        return {name: len(inputs) for name, inputs in self.inbox.items()}

    @property
    def status(self) -> RunStatus:
        life = self.life
        if life.verdict is not None:
            return life.verdict.status
        if life.blocked is not None:
            return RunStatus.BLOCKED
        if life.paused:
            return RunStatus.PAUSED
        if life.began_at is None:
            return RunStatus.QUEUED
        return RunStatus.RUNNING if self.graph.ready else RunStatus.WAITING

    def apply(self, event: events.Event) -> None:
        if isinstance(event, events.NodeEvent):
            self._apply_to_node(event)
            return
        self.life.apply(event)
        match event:
            case events.RunDecided() if self.graph.unsettled:
                self.graph.settle_rest(Phase.CANCELLED, event.at)
            case events.InputSent():
                self.journals.changes += 1
                sent = self.journals.changes, event.value
                self.inbox.setdefault(event.name, deque()).append(sent)
            case events.ResultChosen():
                self.graph.settle_rest(Phase.PASSED_OVER, event.at, keep=set(event.in_flight))
            case events.CleanupBegan():
                owed = [(each.step, each.undo, each.result) for each in self.undos.values()]
                self.graph.begin_cleanup(undo=self.needs_undo, calls=owed, at=event.at)
            case events.RunUnblocked(accepted_for=int(index)):
                self.nodes[index].accepted_until = self.journals.changes

    @property
    def needs_undo(self) -> bool:
        return (self.plan.has_undo or bool(self.undos)) and self.status is not RunStatus.COMPLETED

    def _apply_to_node(self, event: events.NodeEvent) -> None:
        node = self.nodes[event.node]
        match event:
            case events.EntryRecorded() | events.EntryChanged():
                phase = self._record(event.node, event.key, event.entry)
            case events.InputReceived():
                sent, node.last_input = self.inbox[event.name].popleft()
                if not self.inbox[event.name]:
                    del self.inbox[event.name]
                phase = self._record(
                    event.node, event.key, Entry(node.last_input, input=(event.name, sent))
                )
            case events.UndoRegistered():
                self.undos[f"{event.node}/{event.key}"] = OwedUndo(node.step, event.undo)
                return
            case events.StepWaiting(wait=wait):
                if wait.key and self.journals.entry(event.node, wait.key) is None:  # as in format 1
                    site = Site(inputs=() if wait.input is None else (wait.input,))
                    self._record(
                        event.node, wait.key, Entry(site=site, open=True, until=wait.until)
                    )
                phase = node_machine.apply(node, event)
            case events.StepRetrying():
                self.journals.forget_raised(event.node)
                phase = node_machine.apply(node, event)
            case events.MapExpanded():
                done = self.carried(node.step).items
                self.graph.expand(event.node, event.items, done, event.at)
                return
            case _:
                phase = node_machine.apply(node, event)
        if phase is None:
            return
        if phase is Phase.FAILED and self.first_failure is None and self._fails_the_run(node):
            self.first_failure = event.node
        elif phase < node_machine.FIRST_SETTLED and self.life.chosen and node.role is Role.STEP:
            phase = Phase.PASSED_OVER  # after Succeed, only an execution in flight may finish
        self.graph.move(event.node, phase, event.at)

    def _record(self, index: int, key: str, entry: Entry) -> Phase | None:
        """Change a journal. A node that was suspended becomes ready if it can now go on."""
        old = self.journals.entry(index, key)
        if old is None and entry.site is not None and entry.site.label:
            activity = parts_of(key)[1]
            self.labels[activity] = self.labels.get(activity, 0) + 1
        elif entry.cancelled and old and old.input is not None and old.value is not None:
            name, sent = old.input  # which the caller never saw, so it is unread again
            insort(self.inbox.setdefault(name, deque()), (sent, old.value), key=itemgetter(0))
        if entry.child is not None and entry.verdict is None:
            self.children[entry.child] = index, key
        elif entry.child is not None:
            self.children.pop(entry.child, None)
        if self.undos and (owed := self.undos.get(f"{index}/{key}")) is not None:
            owed.child = entry.child
            if entry.is_answered and entry.error is None:
                owed.result = entry.value if entry.verdict is None else entry.verdict.result
        if old is None and entry.verdict is not None:
            return None  # the child of an earlier round has ended
        may_go_on = self.journals.record(index, key, entry)
        return Phase.READY if may_go_on and self.nodes[index].wait is not None else None

    def _fails_the_run(self, node: Node) -> bool:
        collected = node.map is not None and self.plan.steps[node.step].collect
        return node.role is Role.STEP and not collected
