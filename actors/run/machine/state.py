"""A run's whole state, as the one fold of its events that serves live running and recovery."""

from collections import deque

import msgspec
from msgspec import Struct

from perdure.actors.run.machine import node as node_machine
from perdure.actors.run.machine.lifecycle import Life
from perdure.actors.run.machine.node import Node, Phase, Role
from perdure.actors.run.machine.plan import Plan
from perdure.actors.run.machine.readiness import Readiness
from perdure.storage.schema import events
from perdure.storage.schema.events import Carried, Entry, RunStatus
from perdure.storage.schema.values import Value

# Raise this when the layout of Frozen, Life or Node changes; older snapshots are then ignored.
SNAPSHOT_VERSION = 1

NOTHING_CARRIED = Carried()


class Frozen(Struct, array_like=True):
    life: Life
    nodes: list[Node]
    inbox: dict[str, list[Value]]
    children: dict[str, tuple[int, str]]
    first_failure: int | None


class RunState:
    __slots__ = ("children", "first_failure", "graph", "inbox", "life", "nodes", "plan")

    def __init__(self, life: Life, graph: Readiness) -> None:
        self.life = life
        self.graph = graph
        self.plan = graph.plan
        self.nodes = graph.nodes
        self.inbox: dict[str, deque[Value]] = {}  # input that no wait has taken yet
        self.children: dict[str, tuple[int, str]] = {}  # called runs still out: node and key
        self.first_failure: int | None = None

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
        state = cls(frozen.life, Readiness.restore(plan, frozen.nodes))
        state.inbox = {name: deque(values) for name, values in frozen.inbox.items()}
        state.children, state.first_failure = frozen.children, frozen.first_failure
        return state

    def freeze(self) -> bytes:
        inbox = {name: list(values) for name, values in self.inbox.items()}
        frozen = Frozen(self.life, self.nodes, inbox, self.children, self.first_failure)
        return msgspec.msgpack.encode(frozen)

    def carried(self, step: int) -> Carried:
        return (self.life.start.carried or {}).get(step, NOTHING_CARRIED)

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
                self.inbox.setdefault(event.name, deque()).append(event.value)
            case events.ResultChosen():
                self.graph.settle_rest(Phase.PASSED_OVER, event.at, keep=set(event.in_flight))
            case events.CleanupBegan():
                self.graph.begin_cleanup(undo=self.needs_undo, at=event.at)

    @property
    def needs_undo(self) -> bool:
        return self.plan.has_undo and self.status is not RunStatus.COMPLETED

    def _apply_to_node(self, event: events.NodeEvent) -> None:
        node = self.nodes[event.node]
        match event:
            case events.EntryRecorded(key=key, entry=entry):
                if entry.child is not None and entry.verdict is None:
                    self.children[entry.child] = event.node, key
                elif entry.child is not None:
                    del self.children[entry.child]
                phase = node_machine.remember(node, key, entry)
            case events.InputReceived():
                node.last_input = self.inbox[event.name].popleft()
                if not self.inbox[event.name]:
                    del self.inbox[event.name]
                phase = node_machine.remember(node, event.key, Entry(node.last_input))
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

    def _fails_the_run(self, node: Node) -> bool:
        collected = node.map is not None and self.plan.steps[node.step].collect
        return node.role is Role.STEP and not collected
