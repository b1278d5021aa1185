"""Bounds how many of a run's ready nodes are on offer at once, as with a large map.

Nodes that need the same executor and queues would go one after another anyway. So only the first of
them are given executions, and the others are deferred until those have been launched.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice

from perdure.actors.dispatch.execution import Needs, Window, Windows
from perdure.actors.protocol.code import KEY_QUEUE, FunctionSpec
from perdure.actors.run.instance import RunInstance
from perdure.actors.run.machine.items import is_large
from perdure.actors.run.machine.node import Node
from perdure.actors.run.task_builder import is_split, route_of
from perdure.storage.schema.records import Route

WINDOW = 256  # executions that wait to be launched
SHARED_UP_TO = 4  # windows' worth of items; a larger map has windows of its own


def are_many(run: RunInstance, ready: Sequence[int]) -> bool:
    """Whether these nodes must go through windows, where others may be waiting already."""
    tracker = run.services.tracker
    return len(ready) + len(tracker.owned_by(run.ref)) > WINDOW or run.ref in tracker.windows


def defer(run: RunInstance, ready: Sequence[int]) -> list[int]:
    """Put nodes behind their windows. The result is those that fit none, and go at once."""
    services, at_once = run.services, list[int]()
    windows = services.tracker.windows.setdefault(run.ref, Windows())
    for like in _alike(run, ready):
        function = services.task_builder.find_code(run.state, node := run.state.nodes[like[0]])
        if isinstance(function, str):
            return [like[0]]  # which blocks the run
        if is_split(run.state, node):  # which waits for no queue
            at_once += like
            continue
        for awaited, some in _by_awaited_queue(run, like).items():
            if (needs := _needs_of(run, node, function, awaited)) not in windows.by_needs:
                windows.by_needs[needs] = Window(run.record.workflow, awaited or needs.queue)
            windows.by_needs[needs].deferred |= dict.fromkeys(some, _order_for(run, needs))
            windows.due[needs] = None
    return at_once


def remove(run: RunInstance, index: int) -> None:
    """Take a node out of its window, if it is deferred. Call it before its needs change."""
    if (windows := run.services.tracker.windows.get(run.ref)) is None:
        return
    function = run.services.task_builder.find_code(run.state, node := run.state.nodes[index])
    if not isinstance(function, str):
        needs = _needs_of(run, node, function, _awaited_by(run, index))
        if needs in windows.by_needs:
            windows.by_needs[needs].deferred.pop(index, None)
            windows.due[needs] = None


def refill(run: RunInstance) -> Iterator[int]:
    """The deferred nodes that there is room for. The caller offers each before it asks again."""
    if (windows := run.services.tracker.windows.get(run.ref)) is None:
        return
    while due := windows.due:
        windows.due = {}
        for needs in filter(windows.by_needs.__contains__, due):
            window = windows.by_needs[needs]
            if needs not in map(_held_by, windows.holding):
                yield from _fill(run, window, needs)
            is_for_key = (needs.awaited or "").startswith(KEY_QUEUE)
            if is_for_key and window.deferred and needs.map is not None:
                windows.holding.add(needs)
            elif needs in windows.holding:
                windows.holding.remove(needs)
                windows.due[_held_by(needs)] = None
            if not (window.deferred or window.offered):
                del windows.by_needs[needs]
    if not windows.by_needs:
        del run.services.tracker.windows[run.ref]


def keep_from_backlog(run: RunInstance) -> bool:
    """A held window would have no place there, and very many nodes take long to go and return."""
    tracker = run.services.tracker
    if (windows := tracker.windows.get(run.ref)) is None:
        return False
    is_costly = is_large(len(run.state.graph.ready)) and not tracker.is_overcrowded
    return is_costly or bool(windows.holding)


def deferred_by_route(run: RunInstance) -> dict[Route, list[int]]:
    """For the backlog, where they wait with the first of their window."""
    found = defaultdict[Route, list[int]](list)
    for needs, window in run.services.tracker.windows.get(run.ref, Windows()).by_needs.items():
        if nodes := [index for index in window.deferred if _is_deferred(run, index, needs)]:
            found[route_of(run.state, window.offered[0])] += nodes
    return found


def _needs_of(run: RunInstance, node: Node, function: FunctionSpec, awaited: str | None) -> Needs:
    items = 0 if node.map is None else len(run.state.nodes[node.map].item_range)
    return Needs(
        (function.executor, function.is_async),
        None if function.queue is None else function.queue.name,
        awaited,
        node.undo is not None,
        node.map if items > SHARED_UP_TO * WINDOW else None,
    )


def _order_for(run: RunInstance, needs: Needs) -> int:
    """The one that their executions would get, were they offered now."""
    before = run.forerunner
    if before is not None and before.has_waited_for(needs.lane, needs.queue):
        return before.order
    return run.services.tracker.next_order(run.now)


def _fill(run: RunInstance, window: Window, needs: Needs) -> Iterator[int]:
    offered, deferred = window.offered, window.deferred
    while offered and (offered[0].launched or not offered[0].wanted):
        offered.popleft()
    if len(offered) > WINDOW // 2:
        return
    while deferred and len(offered) < WINDOW:
        for index in list(islice(deferred, WINDOW - len(offered))):
            order = deferred.pop(index)
            if _is_deferred(run, index, needs):
                run.orders.setdefault(index, order)
                yield index
                if (execution := run.services.tracker.owned_by(run.ref).get(index)) is not None:
                    offered.append(execution)
                    execution.needs = needs


def _is_deferred(run: RunInstance, index: int, needs: Needs) -> bool:
    """Whether a node in this window still waits there. It may be over, or in another by now."""
    return (
        index in run.state.graph.ready
        and index not in run.services.tracker.owned_by(run.ref)
        and _awaited_by(run, index) == needs.awaited
    )


def _held_by(for_key: Needs) -> Needs:
    """While many of a map's items wait for a key, the rest stay deferred.

    They would most likely conflict too, and so do their outside work long before they could commit.
    """
    return for_key._replace(awaited=None)


def _awaited_by(run: RunInstance, index: int) -> str | None:
    return run.queues[index][0].name if index in run.queues else None


def _by_awaited_queue(run: RunInstance, nodes: Sequence[int]) -> Mapping[str | None, Sequence[int]]:
    if not run.queues:
        return {None: nodes}
    found = defaultdict[str | None, list[int]](list)
    for index in nodes:
        found[_awaited_by(run, index)].append(index)
    return found


def _alike(run: RunInstance, ready: Sequence[int]) -> Iterator[Sequence[int]]:
    """Cut `ready` into pieces that have one function: neighbouring items of a map, or one node."""
    nodes, start = run.state.nodes, 0
    while start < len(ready):
        node, stop = nodes[ready[start]], start + 1
        if node.map is not None and (items := nodes[node.map].items) is not None:
            stop = _end_of_row(ready, stop, *items)
        yield ready[start:stop]
        start = stop


def _end_of_row(ready: Sequence[int], place: int, low: int, high: int) -> int:
    """The first place from `place` on whose node is not from `low` to below `high`."""
    stride = 1
    while piece := ready[place : place + stride]:  # in strides, as the row may be very long
        if low <= min(piece) and max(piece) < high:
            place, stride = place + len(piece), 2 * stride
        elif stride > 1:
            stride = 1
        else:
            break
    return place
