"""Bounds how many of a run's ready nodes are on offer at once, as with a large map.

Nodes that need the same executor and queues would go one after another anyway. So only the first of
them are given executions, and the others are deferred until those have been launched.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from perdure.actors.dispatch.execution import Needs, Window, Windows
from perdure.actors.protocol.code import KEY_QUEUE
from perdure.actors.run.instance import RunInstance
from perdure.actors.run.task_builder import route_of
from perdure.storage.schema.records import Route

WINDOW = 256  # executions that wait to be launched


def are_many(run: RunInstance, ready: Sequence[int]) -> bool:
    return len(ready) + len(run.services.tracker.owned_by(run.ref)) > WINDOW


def defer(run: RunInstance, ready: Sequence[int]) -> list[int]:
    """Put nodes behind their windows. The result is one that has no code, if there is such."""
    services, nodes = run.services, run.state.nodes
    windows = services.tracker.windows.setdefault(run.ref, Windows())
    if len(ready) <= WINDOW:  # or those that keep coming back would keep their window's order
        for index in (each for each in ready if _is_unoffered(run, each)):
            run.orders.setdefault(index, services.tracker.next_order(run.now))
    for like in _alike(run, ready):
        function = services.task_builder.find_code(run.state, nodes[like[0]])
        if isinstance(function, str):
            return [like[0]]
        queue = None if function.queue is None else function.queue.name
        for awaited, some in _by_awaited_queue(run, like).items():
            needs = Needs(function.executor, function.is_async, queue, awaited)
            if needs not in windows.by_needs:
                windows.by_needs[needs] = Window(run.record.workflow, awaited or queue)
            windows.by_needs[needs].deferred.extend(some)
            windows.due[needs] = None
    return []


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
            if window.deferred and (needs.awaited or "").startswith(KEY_QUEUE):
                windows.holding.add(needs)
            elif needs in windows.holding:
                windows.holding.remove(needs)
                windows.due[_held_by(needs)] = None
            if not (window.deferred or window.offered):
                del windows.by_needs[needs]
    if not windows.by_needs:
        del run.services.tracker.windows[run.ref]


def is_any_held(run: RunInstance) -> bool:
    windows = run.services.tracker.windows.get(run.ref)
    return windows is not None and bool(windows.holding)


def deferred_by_route(run: RunInstance) -> dict[Route, list[int]]:
    """For the backlog, where they wait with the first of their window. None may be held."""
    found = defaultdict[Route, list[int]](list)
    for needs, window in run.services.tracker.windows.get(run.ref, Windows()).by_needs.items():
        if nodes := [index for index in window.deferred if _is_deferred(run, index, needs)]:
            found[route_of(run.state, window.offered[0])] += nodes
    return found


def _fill(run: RunInstance, window: Window, needs: Needs) -> Iterator[int]:
    offered, deferred = window.offered, window.deferred
    while offered and (offered[0].launched or not offered[0].wanted):
        offered.popleft()
    if len(offered) > WINDOW // 2:
        return
    while deferred and len(offered) < WINDOW:
        if _is_deferred(run, index := deferred.popleft(), needs):
            run.orders.setdefault(index, window.order)
            yield index
            if (execution := run.services.tracker.owned_by(run.ref).get(index)) is not None:
                offered.append(execution)
                execution.needs, window.order = needs, window.order or execution.order
    if not deferred:
        window.order = 0


def _is_deferred(run: RunInstance, index: int, needs: Needs) -> bool:
    """Whether a node in this window still waits there. It may be over, or in another by now."""
    awaited = run.queues[index][0].name if index in run.queues else None
    return awaited == needs.awaited and _is_unoffered(run, index)


def _is_unoffered(run: RunInstance, index: int) -> bool:
    return index in run.state.graph.ready and index not in run.services.tracker.owned_by(run.ref)


def _held_by(for_key: Needs) -> Needs:
    """While many nodes wait for a key, those like them stay deferred.

    They would most likely conflict too, and so do their outside work long before they could commit.
    """
    return for_key._replace(awaited=None)


def _by_awaited_queue(run: RunInstance, nodes: Sequence[int]) -> Mapping[str | None, Sequence[int]]:
    if not (queues := run.queues):
        return {None: nodes}
    found = defaultdict[str | None, list[int]](list)
    for index in nodes:
        found[queues[index][0].name if index in queues else None].append(index)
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
