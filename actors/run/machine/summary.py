"""Derives a run's record, which the indexes and most reads go by, from its state."""

from msgspec.structs import replace

from perdure.actors.run.machine.decide import has_cleanup
from perdure.actors.run.machine.node import Phase, Role
from perdure.actors.run.machine.state import RUNNING, RunState
from perdure.storage.schema.events import RunStatus
from perdure.storage.schema.records import BacklogPlace, RunRecord

ALREADY = 0.001  # seconds before now, so that no rounding makes it a time to come


def summarise(
    old: RunRecord,
    state: RunState,
    *,
    executing: bool,
    now: float,
    backlog: tuple[BacklogPlace, ...] = (),
) -> RunRecord:
    """The run's record as it should be; `old` itself if nothing differs."""
    lifecycle, graph, verdict = state.lifecycle, state.graph, state.lifecycle.verdict
    may_wake = state.spawns or graph.timers or state.journals.timers or lifecycle.deadline
    if (  # it goes on running, as after most messages, so the rest cannot have changed
        old.status is RUNNING
        and old.active
        and graph.ready
        and verdict is None
        and lifecycle.may_dispatch
        and not (backlog or old.backlog or old.quarantined)
        and old.wake_at == (_wake_at(state, now) if may_wake else None)
        and lifecycle.tags == old.tags
    ):
        return old
    status, wake_at = state.status, _wake_at(state, now)
    closed = lifecycle.closed_at is not None
    only_input_helps = bool(graph.listeners) and not graph.ready and not graph.asleep
    is_busy = executing or bool(state.spawns or state.cancels)
    stalled = not closed and not is_busy and (lifecycle.held or only_input_helps)
    # Blocked clean-up hides behind the verdict's status, so it stays active in order to be found.
    finishing = verdict is not None and not closed and (not lifecycle.cleaning_up or lifecycle.held)
    active = executing or finishing or (lifecycle.may_dispatch and bool(graph.ready))
    if backlog:  # which loads it in its turn, unless some of its ready nodes have no place there
        active = sum(len(place.nodes) for place in backlog) < len(graph.ready)
    is_final = verdict is not None and (closed or not (has_cleanup(state) or state.cancels))
    final = verdict if is_final else old.verdict
    reason = lifecycle.blocked or (verdict.reason if verdict else None)
    # Only items and clean-up, which are nodes beyond the plan's, can fail in a completed run.
    may_be_marred = closed and len(state.nodes) > len(state.plan.steps)
    failures = _failures(state) if may_be_marred and status is RunStatus.COMPLETED else None
    if (
        status is old.status
        and active == old.active
        and stalled == old.stalled
        and wake_at == old.wake_at
        and reason == old.reason
        and final == old.verdict
        and lifecycle.closed_at == old.closed_at
        and lifecycle.tags == old.tags
        and backlog == old.backlog
        and failures == old.failures
        and not old.quarantined
    ):
        return old
    return replace(
        old,
        status=status,
        active=active,
        stalled=stalled,
        reason=reason,
        wake_at=wake_at,
        verdict=final,
        closed_at=lifecycle.closed_at,
        quarantined=False,
        tags=lifecycle.tags,
        backlog=backlog,
        failures=failures,
    )


def _failures(state: RunState) -> dict[str, int] | None:
    """Those that a completed run's status does not tell of."""
    found: dict[str, int] = {}
    for node in state.nodes if state.graph.has_had_failure else ():
        if node.phase is Phase.FAILED and (node.map is not None or node.role is not Role.STEP):
            label = state.graph.label(node)
            found[label] = found.get(label, 0) + (node.map is not None)
    return found or None


def _wake_at(state: RunState, now: float) -> float | None:
    lifecycle = state.lifecycle
    if state.spawns:
        return now - ALREADY  # so the next slice is built in the next turn, or after a restart
    if lifecycle.began_at is None and lifecycle.verdict is None:
        until = lifecycle.start.queued_until
        return until if until is not None and until > now else None
    at = None if lifecycle.deadline is None else lifecycle.wake_at
    if state.has_timers():
        for timer in (state.graph.next_timer(), state.journals.next_timer()):
            if timer and (at is None or timer[0] < at):
                at = timer[0]
    return at
