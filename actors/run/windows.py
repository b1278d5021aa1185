"""Bounds how many of a run's ready nodes are on offer at once, as with a large map.

Nodes that need the same executor and queue would go one after another anyway. So only the first of
them are given executions, and the others are deferred until those have been launched.
"""

from collections import deque
from collections.abc import Iterator, Sequence

from perdure.actors.dispatch.execution import Window
from perdure.actors.run.instance import RunInstance
from perdure.actors.run.task_builder import route_of
from perdure.storage.schema.records import Route

WINDOW = 256  # executions that wait to be launched


def defer(run: RunInstance, ready: Sequence[int]) -> list[int]:
    """Put nodes behind their windows. The result is those that fit none, and go at once."""
    services, nodes = run.services, run.state.nodes
    windows = services.tracker.windows.setdefault(run.ref, {})
    others = [index for index in run.queues if index in run.state.graph.ready]
    for like in _alike(run, ready):
        function = services.task_builder.find_code(run.state, nodes[like[0]])
        if isinstance(function, str):
            return [like[0]]  # which blocks the run
        queue = None if function.queue is None else function.queue.name
        if (window := windows.get(way := (function.executor, function.is_async, queue))) is None:
            window = windows[way] = Window(run.record.workflow, queue, deque(), deque())
        window.deferred.extend(like)
    return others


def refill(run: RunInstance) -> Iterator[int]:
    """The deferred nodes that there is room for. The caller offers each before it asks again."""
    tracker = run.services.tracker
    if (windows := tracker.windows.get(run.ref)) is None:
        return
    for way, window in list(windows.items()):
        offered, deferred = window.offered, window.deferred
        while offered and (offered[0].launched or not offered[0].wanted):
            offered.popleft()
        if len(offered) > WINDOW // 2:
            continue
        while deferred and len(offered) < WINDOW:
            index = deferred.popleft()
            if index in run.state.graph.ready and index not in tracker.owned_by(run.ref):
                run.orders.setdefault(index, window.order)
                yield index
                if (execution := tracker.owned_by(run.ref).get(index)) is not None:
                    offered.append(execution)
                    window.order = window.order or execution.order
        if not deferred:
            del windows[way]
    if not windows:
        del tracker.windows[run.ref]


def deferred_by_route(run: RunInstance) -> dict[Route, list[int]]:
    """For the backlog, where they wait with the first of their window. Later ones may be over."""
    found: dict[Route, list[int]] = {}
    ready, owned = run.state.graph.ready, run.services.tracker.owned_by(run.ref)
    for window in run.services.tracker.windows.get(run.ref, {}).values():
        nodes = [index for index in window.deferred if index in ready and index not in owned]
        found.setdefault(route_of(run.state, window.offered[0]), []).extend(nodes)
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
