"""Folds many events at once, with a fast path for the two that make up most of a map's log."""

from collections.abc import Iterable

from perdure.actors.run.machine.node import Phase
from perdure.actors.run.machine.state import RunState
from perdure.storage.schema.events import RunEvent, StepCompleted, StepStarted


def apply_all(state: RunState, log: Iterable[RunEvent]) -> None:
    """The same as `state.apply` for each event, which the simulation holds it to."""
    nodes, graph, ready, completed = state.nodes, state.graph, Phase.READY, Phase.COMPLETED
    for event in log:
        if type(event) is StepStarted:
            node = nodes[event.node]
            node.running, node.worker = True, event.worker
            node.executions += 1
            if node.started_at is None:
                node.started_at = event.at
        elif (
            type(event) is StepCompleted
            and (node := nodes[event.node]).map is not None
            and node.phase is ready
            and (owner := nodes[node.map]).unmet > 1  # the last item moves its map on
        ):
            node.phase, node.running, node.result = completed, False, event.value
            node.error = node.journal = node.state = None
            node.ended_at = event.at
            del graph.ready[event.node]
            graph.unsettled -= 1
            owner.unmet -= 1
        else:
            state.apply(event)
