"""Offers a run's ready nodes for dispatch, takes them back, or leaves them in the backlog."""

from collections.abc import Container, Iterable
from itertools import chain

from perdure.actors.dispatch.execution import Execution
from perdure.actors.run import repairs, windows
from perdure.actors.run.instance import RunInstance
from perdure.actors.run.machine.node import READY
from perdure.actors.run.task_builder import route_of
from perdure.storage.schema.records import BacklogPlace, Route

OFFERS_PER_TURN = 10_000  # of one run

Places = tuple[BacklogPlace, ...]


def recover_orders(run: RunInstance) -> None:
    """Nodes that were ready at the last close, or while blocked, go before those readied since."""
    if run.state.graph.ready and run.services.runs_steps:
        since = max(run.log.readied_at, run.state.lifecycle.began_at or 0.0)
        order = run.services.task_builder.order_since(since, is_from_before=run.record.active)
        run.orders = dict.fromkeys(run.state.graph.ready, order)


def follow_state(run: RunInstance) -> Places:
    """Make the run's executions match its state. The result is its places in the backlog."""
    state, services = run.state, run.services
    places: Places = ()
    for index in state.journals.answered:
        _leave_queue(run, index)
    if (may_dispatch := state.lifecycle.may_dispatch) and state.spawns:
        return ()  # the nodes that become ready meanwhile stay in `newly_ready`
    if may_dispatch and not services.runs_steps:
        ready = state.graph.ready.keys() - state.journals.answered
        places = tuple(place for place in run.record.backlog if ready >= set(place.nodes))
    elif may_dispatch and (state.graph.newly_ready or not run.is_offering):
        _offer(run)
    if services.tracker.windows and state.lifecycle.may_dispatch:
        _offer_each(run, windows.refill(run), (), False)
    run.forerunner = None
    if not (run.is_offering and state.lifecycle.may_dispatch):
        state.graph.newly_ready.clear()
    elif state.graph.newly_ready:
        run.peers.wake_later(run.record.number)
        return ()
    if not run.is_offering:
        return places
    if may_dispatch and state.lifecycle.blocked is None:  # offering may have blocked it
        if not (services.tracker.is_crowded and services.tracker.must_all_wait(run.ref)):
            return ()
        if windows.keep_from_backlog(run):
            return ()
        places = _places_of(run)
    run.is_offering = False
    if services.tracker.windows or services.tracker.owned_by(run.ref):
        services.tracker.withdraw(run.ref)
    return places


def _leave_queue(run: RunInstance, index: int) -> None:
    """A step with a new answer goes on without a place in its activity's queue, in its old turn."""
    execution = run.services.tracker.owned_by(run.ref).get(index)
    if execution is None and index in run.queues and index in run.state.graph.ready:
        windows.remove(run, index)
        run.state.graph.newly_ready.append(index)
    run.queues.pop(index, None)
    if execution is not None and execution.reserved and not execution.launched:
        run.services.tracker.take_back(execution)
        run.orders[index] = execution.order
        run.state.graph.newly_ready.append(index)


def _offer(run: RunInstance) -> None:
    """Take the first of `newly_ready`. If they are very many, the rest are left for later turns."""
    graph = run.state.graph
    if not run.is_offering:
        run.is_offering, graph.newly_ready = True, list(graph.ready)
    elif len(graph.newly_ready) > OFFERS_PER_TURN and run.peers.will_wake(run.record.number):
        return
    candidates = graph.newly_ready[:OFFERS_PER_TURN]
    del graph.newly_ready[:OFFERS_PER_TURN]
    called, is_committed = _take_from_backlog(run) if run.record.backlog else ((), False)
    offered: Iterable[int] = candidates
    if windows.are_many(run, candidates):
        offered = chain(windows.defer(run, candidates), windows.refill(run))
    _offer_each(run, offered, called, is_committed)


def _offer_each(
    run: RunInstance, candidates: Iterable[int], called: Container[int], is_committed: bool
) -> None:
    state, tracker, builder = run.state, run.services.tracker, run.services.task_builder
    for index in candidates:
        node = state.nodes[index]
        if node.phase is not READY or index in tracker.owned_by(run.ref):
            continue
        function = builder.find_code(state, node)
        if isinstance(function, str):
            run.block(index, function)
            return
        if state.lifecycle.start.inherited and not repairs.inherit(run, index):
            continue
        order = run.orders.pop(index, 0) if run.orders else 0
        execution = builder.build(run.ref, run.record, state, index, function, order)
        if run.queues and index in run.queues:
            builder.reserve(execution, *run.queues.pop(index))
        if index in called:
            execution.has_turn = True
        # A run that has had its turn is finished first, since loading it costs as much as a step.
        before = run.forerunner
        if before is not None and before.has_waited_for(execution.lane, execution.queue):
            execution.order, execution.has_turn = order or before.order, not tracker.is_overcrowded
        tracker.offer(execution, run.now, is_committed=is_committed)


def _take_from_backlog(run: RunInstance) -> tuple[set[int], bool]:
    """Give nodes their orders and queues back.

    The result is those whose turn has come, and whether they may go without waiting for a commit.
    """
    turn, called = run.services.backlog.turns.get(run.record.number), set[int]()
    for place in run.record.backlog:
        run.orders |= dict.fromkeys(place.nodes, place.order)
        if (queue := run.services.task_builder.queue_named(place.route.queue)) is not None:
            for index in set(place.nodes).difference(run.state.journals.answered):
                if _undo_queue(run, index) != queue.name:  # which it waits in anyway
                    run.queues[index] = queue, (place.calls or {}).get(index)
        if turn is not None and turn.route == place.route:
            called.update(place.nodes)
    return called, turn is not None and turn.is_committed and not run.log.has_staged


def _undo_queue(run: RunInstance, index: int) -> str | None:
    undo = run.state.nodes[index].undo
    return None if undo is None or undo.queue is None else undo.queue[0]


def _places_of(run: RunInstance) -> Places:
    by_route: dict[Route, list[Execution]] = {}
    for execution in run.services.tracker.owned_by(run.ref).values():
        by_route.setdefault(route_of(run.state, execution), []).append(execution)
    deferred, places = windows.deferred_by_route(run), []
    for route, executions in by_route.items():
        calls = {each.node: each.reserved_for for each in executions}
        for index in deferred.get(route, ()):
            calls[index] = run.queues[index][1] if index in run.queues else None
        order = min(execution.order for execution in executions)
        named = {index: call for index, call in calls.items() if call}
        places.append(BacklogPlace(route, executions[0].priority, order, (*calls,), named or None))
    return tuple(places)
