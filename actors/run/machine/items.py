"""Makes the nodes of a map's items and of their undos. They may be very many, so it works in parts.

Nothing that is made here can be seen until `Readiness` appends it to a run's nodes.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, repeat
from typing import Any, TypeAlias

from msgspec import Struct

from perdure.actors.run.machine.node import COMPLETED, READY, STEP, UNDO, Node, Phase
from perdure.storage.schema.values import Value

ITEMS_PER_PART = 5_000

Container: TypeAlias = list[Any] | dict[Any, Any]  # that may be large, and so is freed in parts


class Items(Struct):
    """New nodes for one map. `ready` has the indexes that they get if they begin at `first`."""

    first: int
    arguments: Sequence[Value] = ()
    nodes: list[Node] = []
    ready: dict[int, None] = {}

    def ready_from(self, first: int) -> dict[int, None]:
        """`ready`, for where they do begin: another map may have come before them."""
        if first == self.first:
            return self.ready
        return dict.fromkeys(map((first - self.first).__add__, self.ready))

    def add_part(self, step: int, done: dict[int, Value]) -> bool:
        """False if none was left. Those that an earlier run has `done` are completed."""
        part = range(len(self.arguments))[len(self.nodes) :][:ITEMS_PER_PART]
        self.nodes += item_nodes(step, part, self.arguments[part.start : part.stop], READY)
        self.ready |= dict.fromkeys(range(self.first + part.start, self.first + part.stop))
        for item in filter(done.__contains__, part) if done else ():
            self.nodes[item].phase, self.nodes[item].result = COMPLETED, done[item]
            del self.ready[self.first + item]
        return bool(part)

    def add_undos(self, index: int, nodes: list[Node], first: int, stop: int) -> Iterator[int]:
        """For the node at `index`, which undoes a range of `nodes`. It yields each part's size."""
        for part in parts(range(first, stop)):
            self.nodes += [
                Node(item.step, 0, UNDO, READY, None, index, item.item, item.argument)
                for item in nodes[part.start : part.stop]
                if was_dispatched(item)
            ]
            yield len(part)
        for part in parts(range(self.first, self.first + len(self.nodes))[::-1]):
            self.ready |= dict.fromkeys(part)
            yield len(part)


def is_large(count: int) -> bool:
    return count > ITEMS_PER_PART


def do_part(work: Iterator[int]) -> bool:
    """Go on with work that yields its sizes, until they make up one part. True if it has ended."""
    return all(total < ITEMS_PER_PART for total in accumulate(work))


def item_nodes(
    step: int, items: range, arguments: Iterable[Value], phase: Phase = Phase.PENDING
) -> Iterable[Node]:
    """The loop is left to `map`, which is far quicker."""
    shared = step, 0, STEP, phase, None, step  # the fields before `item`
    return map(Node, *map(repeat, shared), items, arguments)


def was_dispatched(node: Node) -> bool:
    """A result that came from a checkpoint counts: its step ran, in an earlier run."""
    return node.executions > 0 or node.result is not None


def parts(whole: range) -> Iterator[range]:
    return (whole[start : start + ITEMS_PER_PART] for start in range(0, len(whole), ITEMS_PER_PART))
