"""A run's whole state, as the one fold of its events that serves live running and recovery."""

from bisect import insort
from collections import deque
from collections.abc import Collection, Sequence
from itertools import islice
from operator import itemgetter

import msgspec
from msgspec import Struct

from perdure.actors.protocol.journal_keys import calls_in, parts_of
from perdure.actors.run.machine import node as node_machine
from perdure.actors.run.machine.items import Container
from perdure.actors.run.machine.journals import Journals
from perdure.actors.run.machine.lifecycle import Lifecycle
from perdure.actors.run.machine.node import FAILED, FIRST_SETTLED, READY, STEP, Node, Phase, Role
from perdure.actors.run.machine.plan import Plan
from perdure.actors.run.machine.readiness import Readiness
from perdure.storage.schema import events
from perdure.storage.schema.events import (
    NO_ITEM,
    AttemptState,
    Entry,
    Inherited,
    PartialWork,
    RunStatus,
    Site,
    UndoCall,
)
from perdure.storage.schema.values import Value

# Raise this when Frozen, Lifecycle or Node changes by more than a last field with a default. Older
# snapshots are then ignored.
SNAPSHOT_VERSION = 2

NOTHING_INHERITED = Inherited()
RUNNING = RunStatus.RUNNING
NODE_ALONE = {events.StepStarted, events.StepCompleted, events.StepWoke}  # which need no `match`


def settlement_key(label: str, item: int | None) -> str:
    return label if item is None else f"{label}\0{item}"


class OwedUndo(Struct, array_like=True):
    """A call of an activity that clean-up would undo, if it has begun."""

    step: int  # the caller
    undo: UndoCall
    result: Value | None = None
    child: str | None = None  # the run that carries it out, if it has an executor of its own
    has_begun: bool = False


class Cancels(Struct, array_like=True):
    """The children that a decided run has yet to cancel."""

    children: list[str]  # never empty
    kill: bool


class Frozen(Struct, array_like=True):
    """What a snapshot holds. The rest of a run's state is derived from it."""

    lifecycle: Lifecycle
    nodes: list[Node]
    inbox: dict[str, list[tuple[int, Value]]]
    children: dict[str, tuple[int, str]]
    first_failure: int | None
    changes: int
    labels: dict[str, int]
    undos: dict[str, OwedUndo]
    exhausted: list[tuple[int, str | None]]
    by_hand: dict[str, Value]
    spawns: tuple[Value, ...] = ()
    cancels: Cancels | None = None


class RunState(Struct, eq=False, gc=False):
    """All that is known of one run. Only `apply` changes it.

    It and its parts are kept from the cycle collector, so none may refer to what holds it.
    """

    lifecycle: Lifecycle
    graph: Readiness
    plan: Plan  # the graph's, as are the nodes
    nodes: list[Node]
    journals: Journals
    # Input that no wait has taken yet, each with the number of its arrival.
    inbox: dict[str, deque[tuple[int, Value]]] = {}
    children: dict[str, tuple[int, str]] = {}  # called runs still out: node and key
    first_failure: int | None = None
    labels: dict[str, int] = {}  # how often each activity has been called
    undos: dict[str, OwedUndo] = {}  # by node and key, oldest first
    # The nodes, and the keys of the calls, that have spent their attempts. Some may be over.
    exhausted: dict[tuple[int, str | None], None] = {}
    by_hand: dict[str, Value] = {}  # what people have settled, by `settlement_key`
    spawns: deque[Value] | None = None  # the slices of spawned runs that have yet to be built
    cancels: Cancels | None = None

    @classmethod
    def begin(cls, plan: Plan, start: events.RunStarted) -> "RunState":
        inherited, settled = start.inherited or {}, {}
        for step, brought in inherited.items():
            if brought.skipped or brought.result is not None:
                settled[step] = Phase.SKIPPED if brought.skipped else Phase.COMPLETED
        lifecycle = Lifecycle.begin(start, plan.graph.timeout)
        graph = Readiness.begin(plan, settled, start.at)
        state = cls(lifecycle, graph, plan, graph.nodes, Journals(graph.nodes))
        for step in settled:
            state.nodes[step].result = inherited[step].result
            if inherited[step].arguments:
                state.graph.keep_items(step, inherited[step].arguments, start.at)
        if inherited:
            state._inherit_calls(inherited)
        return state

    @classmethod
    def thaw(cls, plan: Plan, frozen: Frozen) -> "RunState":
        graph = Readiness.restore(plan, frozen.nodes)
        journals = Journals.restore(frozen.nodes, frozen.changes)
        state = cls(frozen.lifecycle, graph, plan, frozen.nodes, journals)
        state.labels, state.undos = frozen.labels, frozen.undos
        state.exhausted, state.by_hand = dict.fromkeys(frozen.exhausted), frozen.by_hand
        state.inbox = {name: deque(values) for name, values in frozen.inbox.items()}
        state.children, state.first_failure = frozen.children, frozen.first_failure
        state.spawns = deque(frozen.spawns) if frozen.spawns else None
        state.cancels = frozen.cancels
        return state

    def freeze(self) -> bytes:
        inbox = {name: list(values) for name, values in self.inbox.items()}
        frozen = Frozen(
            self.lifecycle,
            self.nodes,
            inbox,
            self.children,
            self.first_failure,
            self.journals.changes,
            self.labels,
            self.undos,
            list(self.exhausted),
            self.by_hand,
            tuple(self.spawns or ()),
            self.cancels,
        )
        return msgspec.msgpack.encode(frozen)

    def inherited(self, step: int) -> Inherited:
        return (self.lifecycle.start.inherited or {}).get(step, NOTHING_INHERITED)

    @property
    def unread(self) -> dict[str, int]:
        """By name, how many inputs no wait has taken."""
        return {name: len(inputs) for name, inputs in self.inbox.items()}

    def partial_work(self, node: Node) -> PartialWork | None:
        """What a step or an item had done in the run that this one retries."""
        item = NO_ITEM if node.item is None else node.item
        return self.inherited(node.step).partial.get(item) if node.role is Role.STEP else None

    @property
    def status(self) -> RunStatus:
        lifecycle = self.lifecycle
        if lifecycle.verdict is not None:
            return lifecycle.verdict.status
        if lifecycle.blocked is not None:
            return RunStatus.BLOCKED
        if lifecycle.paused:
            return RunStatus.PAUSED
        if lifecycle.began_at is None:
            return RunStatus.QUEUED
        return RUNNING if self.graph.ready or self.spawns else RunStatus.WAITING

    def prepare_items(self, index: int, arguments: Sequence[Value]) -> bool:
        """As that of `Readiness`, for a map that is about to expand."""
        done = self.inherited(self.nodes[index].step).items
        return self.graph.prepare_items(index, arguments, done)

    def prepare_for(self, event: events.Event) -> bool:
        """Do ahead one part of what applying `event` takes. True if no more is to come."""
        if type(event) is events.MapExpanded:
            return self.prepare_items(event.node, event.items)
        if type(event) is events.CleanupBegan and self.needs_undo:
            return self.graph.prepare_undos(sum(each.has_begun for each in self.undos.values()))
        return True

    def containers(self) -> list[Container]:
        """Those that grow with the run, for whoever is done with it and must free them in parts."""
        return [*self.graph.containers(), *self.journals.containers(), self.children, self.undos]

    def has_timers(self) -> bool:
        """False if no node and no call waits for a time, as in most runs."""
        return bool(self.graph.timers or self.journals.timers)

    def apply(self, event: events.Event) -> None:
        if not isinstance(event, events.NodeEvent):
            self._apply_to_run(event)
            return
        node = self.nodes[event.node]
        if type(event) in NODE_ALONE:
            phase = node_machine.apply(node, event)
        else:
            phase = self._apply_to_node(node, event)
        if phase is None:
            return
        if phase is FAILED and self.first_failure is None and self.fails_the_run(node):
            self.first_failure = event.node
        elif phase < FIRST_SETTLED and self.lifecycle.chosen and node.role is STEP:
            phase = Phase.PASSED_OVER  # after Succeed, only an execution in flight may finish
        self.graph.move(event.node, phase, event.at)

    def _apply_to_run(self, event: events.Event) -> None:
        self.lifecycle.apply(event)
        match event:
            case events.RunDecided() | events.RunClosed():
                if self.graph.unsettled:
                    self._settle_rest(Phase.CANCELLED, event.at)
            case events.InputSent():
                self._keep_input(event.name, event.value)
            case events.SpawnsStored():
                self.spawns = self.spawns or deque()
                self.spawns += event.slices
            case events.SpawnsBuilt() if self.spawns:
                self.spawns.popleft()
            case events.CancelsDeferred():
                self.cancels = Cancels(list(islice(self.children, event.sent, None)), event.kill)
            case events.CancelsSent() if self.cancels is not None:
                del self.cancels.children[: event.count]
                self.cancels = self.cancels if self.cancels.children else None
            case events.ResultChosen():
                self._settle_rest(Phase.PASSED_OVER, event.at, keep=set(event.in_flight))
            case events.CleanupBegan():
                begun = (each for each in self.undos.values() if each.has_begun)
                owed = [(each.step, each.undo, each.result) for each in begun]
                self.graph.begin_cleanup(undo=self.needs_undo, calls=owed, at=event.at)
            case events.RunUnblocked(accepted_for=int(index)):
                self.journals.changes += 1  # so that it is never 0
                self.nodes[index].accepted_until = self.journals.changes

    @property
    def needs_undo(self) -> bool:
        return (self.plan.has_undo or bool(self.undos)) and self.status is not RunStatus.COMPLETED

    def _settle_rest(self, phase: Phase, at: float, keep: Collection[int] = ()) -> None:
        self.graph.settle_rest(phase, at, keep)
        self.graph.dropped.append(self.journals.drop_timers(keep))

    def _inherit_calls(self, inherited: dict[int, Inherited]) -> None:
        """Take over the undos, labels and inputs that must be there before any step runs."""
        undos = [(kept, step) for step, brought in inherited.items() for kept in brought.undos]
        for kept, step in sorted(undos, key=lambda pair: pair[0].place):
            owed = OwedUndo(step, kept.undo, kept.result, has_begun=True)
            self.undos[f"{step}/{kept.key or kept.place}"] = owed
            self._count_label(*calls_in(kept.undo.spec.name))
        for work in (work for brought in inherited.values() for work in brought.partial.values()):
            for name, value in work.inputs:
                self._keep_input(name, value)

    def _keep_input(self, name: str, value: Value) -> None:
        self.journals.changes += 1
        self.inbox.setdefault(name, deque()).append((self.journals.changes, value))

    def _count_label(self, activity: str, calls: int) -> None:
        """A step of the same name counts as the first call, but is not one."""
        calls -= activity in self.plan.position
        self.labels[activity] = max(self.labels.get(activity, 0), calls)

    def _apply_to_node(self, node: Node, event: events.NodeEvent) -> Phase | None:
        """The result is the phase that the node must now enter, if any."""
        phase = None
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
            case events.StepWaiting(wait=wait):
                if wait.key and self.journals.entry(event.node, wait.key) is None:  # as in format 1
                    site = Site(inputs=() if wait.input is None else (wait.input,))
                    self._record(
                        event.node, wait.key, Entry(site=site, open=True, until=wait.until)
                    )
                phase = node_machine.apply(node, event)
            case events.StepRetrying() | events.StepExhausted():
                self.journals.forget_raised(event.node)
                phase = node_machine.apply(node, event)
                if node.is_exhausted:
                    self.exhausted[event.node, None] = None
            case events.StepSettled():
                phase = self._settle_by_hand(node, event)
            case events.MapExpanded():
                done = self.inherited(node.step).items
                self.graph.expand(event.node, event.items, done, event.at)
            case _:
                phase = node_machine.apply(node, event)
        return phase

    def _settle_by_hand(self, node: Node, event: events.StepSettled) -> Phase | None:
        if event.key is not None:
            entry = self.journals.entry(event.node, event.key)
            assert entry is not None and entry.site is not None
            self.by_hand[settlement_key(entry.site.label, None)] = event.value
            self.children.pop(entry.child or "", None)
            return self._record(event.node, event.key, Entry(event.value))
        self.by_hand[settlement_key(self.graph.label(node), node.item)] = event.value
        phase = node_machine.apply(node, event)
        if node.role is Role.STEP:
            return phase
        self.graph.complete_cleanup(event.node, event.at)
        return None

    def _record(self, index: int, key: str, entry: Entry) -> Phase | None:
        """Change a journal. A node that was suspended becomes ready if it can now go on."""
        old = self.journals.entry(index, key)
        if old is None and entry.site is not None and entry.site.label:
            label = entry.site.label  # under an alias, its key has another name
            self._count_label(*((label, 1) if label == parts_of(key)[1] else calls_in(label)))
        elif entry.cancelled and old and old.input is not None and old.value is not None:
            name, sent = old.input  # which the caller never saw, so it is unread again
            insort(self.inbox.setdefault(name, deque()), (sent, old.value), key=itemgetter(0))
        if entry.child is not None and entry.verdict is None:
            self.children[entry.child] = index, key
        elif entry.child is not None:
            self.children.pop(entry.child, None)
        if self.undos and (owed := self.undos.get(f"{index}/{key}")) is not None:
            owed.child = entry.child or owed.child
            is_running = entry.attempts is not None and entry.attempts.state is AttemptState.RUNNING
            if not owed.has_begun and (is_running or not entry.open):
                owed.has_begun = True
                self.undos[f"{index}/{key}"] = self.undos.pop(f"{index}/{key}")
            if entry.is_answered and entry.error is None:
                owed.result = entry.value if entry.verdict is None else entry.verdict.result
        if old is None and entry.site is None and entry.verdict is not None:
            return None  # the child of an earlier round has ended
        if entry.attempts is not None and entry.is_exhausted:
            self.exhausted[index, key] = None
        may_go_on = self.journals.record(index, key, entry)
        return READY if may_go_on and self.nodes[index].wait is not None else None

    def fails_the_run(self, node: Node) -> bool:
        """Whether its failure would, unlike that of a collected item or of clean-up."""
        collected = node.map is not None and self.plan.steps[node.step].collect
        return node.role is Role.STEP and not collected
