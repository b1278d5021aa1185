"""The state machine of a run's graph: which nodes are ready, and what the others wait for.

It is pure. Readiness is counted per edge and nothing recurses, so any graph costs linear time.
The first nodes are the graph's steps; items and clean-up are appended as they come to exist.
"""

import heapq
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import compress, count, repeat, starmap
from operator import attrgetter

from perdure.actors.run.machine.items import (
    Container,
    Items,
    do_part,
    is_large,
    item_nodes,
    was_dispatched,
)
from perdure.actors.run.machine.node import (
    EXPANDED,
    FAILED,
    FIRST_SETTLED,
    PENDING,
    READY,
    RETRYING,
    STEP,
    UNDO,
    UNDOING,
    WAITING,
    Node,
    Phase,
    Role,
)
from perdure.actors.run.machine.plan import Plan
from perdure.storage.schema.events import UndoCall
from perdure.storage.schema.graph import StepSpec
from perdure.storage.schema.values import NONE, Value

_is_running = attrgetter("running")


class Readiness:
    """A run's nodes, indexed by what each is waiting for."""

    def __init__(self, plan: Plan, nodes: list[Node]) -> None:
        self.plan = plan
        self.nodes = nodes
        # The rest is derived from the nodes. Dicts serve as ordered sets.
        self.unsettled = 0
        self.ready: dict[int, None] = {}
        self.newly_ready: list[int] = []
        self.gathered: dict[int, None] = {}  # maps whose items have all settled
        self.listeners: dict[str, dict[int, None]] = {}  # by input name, longest waiting first
        self.asleep = 0  # nodes that wait for a timer or a child, and not for input
        self.timers: list[tuple[float, int]] = []
        self.encoded: dict[int, list[bytes]] = {}  # by map, the parts of its result made ahead
        self.has_had_failure = False  # of any node, which a person may have completed since
        self.dropped: list[Container] = []  # by `settle_rest`, which has no time to free them
        self._last_wait = 0
        self._first_undo = self._finish = -1
        self._call_undos: dict[int, list[int]] = {}  # by the step that made the calls
        self._prepared: dict[int, Items] | None = None  # by the index of a map, or of its undo
        self._undo_parts: Iterator[int] | None = None

    @classmethod
    def begin(cls, plan: Plan, settled: dict[int, Phase], at: float) -> "Readiness":
        """A new run's graph, in which the `settled` steps of a checkpoint will not run."""
        self = cls(plan, [*starmap(Node, enumerate(plan.parent_counts))])
        self.unsettled = len(self.nodes)
        for index, phase in settled.items():
            self.nodes[index].kept_as = phase
        for index in plan.roots:
            self.move(index, READY, at)
        return self

    @classmethod
    def restore(cls, plan: Plan, nodes: list[Node]) -> "Readiness":
        self = cls(plan, nodes)
        self._last_wait = max(node.wait_order for node in nodes)
        self._find_cleanup(0)
        indexes = list(range(len(nodes)))
        for _, node in self.all_but_items():
            if node.role is UNDO and node.items is not None:  # whose items go from the last
                indexes[slice(*node.items)] = reversed(node.item_range)
        for index in sorted(indexes, key=lambda index: nodes[index].wait_order):
            self.unsettled += nodes[index].phase < FIRST_SETTLED
            self.has_had_failure |= nodes[index].phase is FAILED
            self._index(index, nodes[index])
        return self

    def spec(self, node: Node) -> StepSpec:
        if node.undo is not None:
            return node.undo.spec
        finish = self.plan.graph.on_finish
        return finish if finish and node.role is Role.FINISH else self.plan.steps[node.step]

    def label(self, node: Node) -> str:
        """What a node is shown as."""
        name = self.spec(node).name
        return f"undo:{name}" if node.role in UNDOING else name

    def items_of(self, node: Node) -> list[Node]:
        return [] if node.items is None else self.nodes[slice(*node.items)]

    def all_but_items(self) -> Iterator[tuple[int, Node]]:
        """The steps and the clean-up, with their indexes. Items are not even looked at."""
        index = 0
        while index < len(self.nodes):
            if (node := self.nodes[index]).map is None:
                yield index, node
                index += 1
            else:
                index += len(self.nodes[node.map].item_range)

    def undo_of(self, step: int) -> Node | None:
        return None if self._first_undo < 0 else self.nodes[self._first_undo + step]

    def running(self) -> Iterator[int]:
        """The ready nodes that have begun. They may be very many, so the loop is left to `map`."""
        return compress(self.ready, map(_is_running, map(self.nodes.__getitem__, self.ready)))

    def containers(self) -> list[Container]:
        prepared = (made.nodes for made in (self._prepared or {}).values())
        return [self.nodes, self.timers, *self.dropped, *prepared]

    def next_timer(self) -> tuple[float, int] | None:
        timers = self.timers
        while timers and self.nodes[timers[0][1]].wake_at != timers[0][0]:
            heapq.heappop(timers)
        return timers[0] if timers else None

    def move(self, index: int, phase: Phase, at: float) -> None:
        """Put a node in a phase. If that settles it, pass the news on to what depends on it."""
        moves: list[tuple[int, Phase]] = []
        while True:
            node = self.nodes[index]
            if node.phase < FIRST_SETTLED:
                if phase is READY and node.kept_as is not None:
                    phase = node.kept_as
                self._enter(index, node, phase, at)
                if phase >= FIRST_SETTLED:
                    self._release_dependents(index, node, moves)
            if not moves:
                return
            index, phase = moves.pop()

    def complete_cleanup(self, index: int, at: float) -> None:
        """Take a clean-up step as done: at once or, if its turn has yet to come, in that turn."""
        node = self.nodes[index]
        if node.phase is Phase.PENDING:
            node.kept_as = Phase.COMPLETED
        elif node.phase is Phase.FAILED:  # what waited for it has gone on already
            node.phase, node.ended_at = Phase.COMPLETED, at
        else:
            self.move(index, Phase.COMPLETED, at)

    def settle_rest(self, phase: Phase, at: float, keep: Collection[int] = ()) -> None:
        """The nodes may be very many, so they are spared `_enter`, and the indexes start anew.

        They keep their journals and waits, which take long to free. Nothing reads those any more.
        """
        nodes = self.nodes
        rest = [node for index, node in enumerate(nodes) if index not in keep] if keep else nodes
        for node in rest:
            if node.phase < FIRST_SETTLED:
                node.phase, node.running, node.ended_at = phase, False, at
        self.dropped += self.ready, self.timers, *self.listeners.values()
        kept = [index for index in keep if nodes[index].phase < FIRST_SETTLED]
        self.ready = {index: None for index in self.ready if index in keep} if keep else {}
        self.unsettled, self.gathered, self.listeners, self.asleep = len(kept), {}, {}, 0
        self.timers = []
        for index in kept:
            if index not in self.ready:
                self._index(index, nodes[index])

    def prepare_items(self, index: int, arguments: Sequence[Value], done: dict[int, Value]) -> bool:
        """Make ahead one part of the nodes that `expand` will need. True if no more is to come.

        This changes nothing that can be seen. It spreads the cost of a large map over many calls.
        """
        if not is_large(len(arguments)):
            return True
        self._prepared = self._prepared or {}
        if (made := self._prepared.get(index)) is None or made.arguments is not arguments:
            made = self._prepared[index] = Items(len(self.nodes), arguments)
        return not made.add_part(index, done)

    def prepare_undos(self, calls: int) -> bool:
        """The same for the undos of maps, before `begin_cleanup` with this many `calls`."""
        if not is_large(len(self.nodes) - len(self.plan.steps)):
            return True
        if self._undo_parts is None:
            self._prepared = {}
            self._undo_parts = _make_undos(self.plan, self.nodes, calls, self._prepared)
        return do_part(self._undo_parts)

    def expand(self, index: int, items: Sequence[Value], done: dict[int, Value], at: float) -> None:
        """Do what `move` would for each of a map's items, and far quicker."""
        made = self._prepared.pop(index, None) if self._prepared else None
        if made is None or len(made.arguments) != len(items):
            made = Items(len(self.nodes), items)
        while len(made.nodes) < len(items):
            made.add_part(index, done)
        if made.arguments is not items:  # some have been stored as blobs since
            for node, argument in zip(made.nodes, items, strict=True):
                node.argument = argument
        for node in compress(made.nodes, map(done.__contains__, count())) if done else ():
            node.ended_at = at
        ready = made.ready_from(self._append_items(index, made.nodes))
        self.nodes[index].unmet = len(ready)
        self.unsettled -= len(items) - len(ready)
        self._enter(index, self.nodes[index], EXPANDED, at)
        self._add_ready(ready)

    def keep_items(self, index: int, items: Sequence[Value], at: float) -> None:
        """Give a map that an earlier run completed its items, so that each can be undone."""
        unmet = self.nodes[index].unmet
        first = self._append_items(index, item_nodes(index, range(len(items)), items))
        for item in range(first, len(self.nodes)):
            self.nodes[item].result = NONE
            self._enter(item, self.nodes[item], Phase.COMPLETED, at)
        self.nodes[index].unmet = unmet  # it waits for its parents, if for anything

    def begin_cleanup(
        self, *, undo: bool, at: float, calls: Sequence[tuple[int, UndoCall, Value | None]] = ()
    ) -> None:
        """Append the graph's mirror image, so that undo runs in reverse; then `on_finish`.

        `calls` are those of activities, oldest first, each with its step and result. Their undos
        go one at a time, newest first: after those of the later steps, and before their own step's.
        """
        added = []
        if undo:
            added = [Node(i, len(below), Role.UNDO) for i, below in enumerate(self.plan.children)]
        if self.plan.graph.on_finish is not None:
            added.append(Node(0, len(added), Role.FINISH))
        for newer, (step, call, result) in enumerate(reversed(calls) if undo else ()):
            unmet = len(self.plan.children[step]) + bool(newer)
            added.append(Node(step, unmet, Role.CALL_UNDO, state=result, undo=call))
            added[step].unmet += 1
        first = len(self.nodes)
        self.nodes += added
        self.unsettled += len(added)
        self._find_cleanup(first)
        for index in [first + i for i, node in enumerate(added) if node.unmet == 0]:
            for move in self._open(index):
                self.move(*move, at)

    def _enter(self, index: int, node: Node, phase: Phase, at: float) -> None:
        if node.phase is READY:
            del self.ready[index]
        elif node.phase is not PENDING:
            self._unindex(index, node)
        node.phase, node.running = phase, False
        if phase >= FIRST_SETTLED:
            node.ended_at = at
            node.journal = node.state = node.wait = node.wake_at = None
            self.unsettled -= 1
            if phase is FAILED:
                self.has_had_failure = True
            return
        if phase is WAITING or phase is RETRYING:
            node.wait_order = self._last_wait = self._last_wait + 1
        else:
            node.wait = node.wake_at = None
        self._index(index, node)

    def _index(self, index: int, node: Node) -> None:
        if node.phase is READY:
            self.ready[index] = None
            self.newly_ready.append(index)
        elif node.phase is WAITING or node.phase is RETRYING:
            if node.wait is not None and node.wait.input is not None:
                self.listeners.setdefault(node.wait.input, {})[index] = None
            else:
                self.asleep += 1
            if node.wake_at is not None:
                heapq.heappush(self.timers, (node.wake_at, index))
        elif node.phase is Phase.EXPANDED and node.unmet == 0 and node.role is Role.STEP:
            self.gathered[index] = None

    def _unindex(self, index: int, node: Node) -> None:
        if node.phase is Phase.EXPANDED:
            self.gathered.pop(index, None)
        elif node.wait is not None and node.wait.input is not None:
            del self.listeners[node.wait.input][index]
            if not self.listeners[node.wait.input]:
                del self.listeners[node.wait.input]
        else:
            self.asleep -= 1

    def _release_dependents(self, settled: int, node: Node, moves: list[tuple[int, Phase]]) -> None:
        if node.map is not None:
            dependents = [node.map]
        elif node.role is not STEP:
            dependents = self._cleanup_after(settled, node)
        else:
            dependents = self.plan.children[node.step]
            if node.phase >= FAILED:
                moves += zip(dependents, repeat(Phase.PASSED_OVER))
                return
        for index in reversed(dependents):  # `moves` is a stack
            dependent = self.nodes[index]
            dependent.unmet -= 1
            if dependent.unmet == 0 and dependent.phase < FIRST_SETTLED:
                moves += self._open(index)

    def _cleanup_after(self, index: int, node: Node) -> list[int]:
        """The nodes that wait for this node of the clean-up."""
        dependents: list[int] = []
        if node.role is UNDO:
            for parent in self.plan.steps[node.step].after:
                dependents += [self._first_undo + parent, *self._call_undos.get(parent, ())]
            if self._finish >= 0:
                dependents.append(self._finish)
        elif node.role is Role.CALL_UNDO:
            dependents = [self._first_undo + node.step]
            if index + 1 < len(self.nodes) and self.nodes[index + 1].role is Role.CALL_UNDO:
                dependents.append(index + 1)
        return dependents

    def _open(self, index: int) -> list[tuple[int, Phase]]:
        """The moves, first to last, that follow when a node has nothing left to wait for."""
        node = self.nodes[index]
        if node.phase is EXPANDED:
            return [(index, EXPANDED if node.role is STEP else Phase.COMPLETED)]
        if node.role is not UNDO or node.kept_as is not None:
            return [(index, READY)]
        return self._open_undo(index, node)

    def _open_undo(self, index: int, node: Node) -> list[tuple[int, Phase]]:
        spec, done = self.plan.steps[node.step], self.nodes[node.step]
        if spec.undoable and spec.over is None and was_dispatched(done):
            return [(index, READY)]
        if not spec.undoable or done.items is None:
            return [(index, Phase.PASSED_OVER)]
        if (made := self._prepared.pop(index, None) if self._prepared else None) is None:
            made = Items(len(self.nodes))
            for _ in made.add_undos(index, self.nodes, *done.items):
                pass
        if not made.nodes:
            return [(index, Phase.PASSED_OVER)]
        ready = made.ready_from(self._append_items(index, made.nodes))
        self._add_ready(ready)
        return [(index, EXPANDED)]

    def _add_ready(self, ready: dict[int, None]) -> None:
        self.newly_ready += ready
        if self.ready:
            self.ready |= ready
        else:  # as it mostly is, so very many need not be copied
            self.ready = ready

    def _append_items(self, index: int, items: Iterable[Node]) -> int:
        owner, first = self.nodes[index], len(self.nodes)
        self.nodes += items
        owner.items, owner.unmet = (first, len(self.nodes)), len(self.nodes) - first
        self.unsettled += owner.unmet
        return first

    def _find_cleanup(self, first: int) -> None:
        """No node before `first` is part of it."""
        roles = [node.role for node in self.nodes[first:]]
        self._first_undo = first + roles.index(Role.UNDO) if Role.UNDO in roles else -1
        self._finish = first + roles.index(Role.FINISH) if Role.FINISH in roles else -1
        for index, role in enumerate(roles, first):
            if role is Role.CALL_UNDO:
                self._call_undos.setdefault(self.nodes[index].step, []).append(index)


def _make_undos(plan: Plan, nodes: list[Node], calls: int, into: dict[int, Items]) -> Iterator[int]:
    """It expects the clean-up to go from the last step to the first. Any other costs only time."""
    first_undo = len(nodes)
    first = first_undo + len(plan.steps) + (plan.graph.on_finish is not None) + calls
    for step in reversed(range(len(plan.steps))):
        if plan.steps[step].undoable and (items := nodes[step].items) is not None:
            made = Items(first)
            yield from made.add_undos(first_undo + step, nodes, *items)
            into[first_undo + step] = made
            first += len(made.nodes)
