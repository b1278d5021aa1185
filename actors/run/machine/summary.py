"""Derives a run's record, which the indexes and most reads go by, from its state."""

from msgspec.structs import replace

from perdure.actors.run.machine.decide import has_cleanup
from perdure.actors.run.machine.state import RunState
from perdure.storage.schema.records import BacklogPlace, RunRecord


def summarise(
    old: RunRecord,
    state: RunState,
    *,
    executing: bool,
    now: float,
    backlog: tuple[BacklogPlace, ...] = (),
) -> RunRecord:
    """The run's record as it should be; `old` itself if nothing differs."""
    life, graph, verdict = state.life, state.graph, state.life.verdict
    closed = life.closed_at is not None
    only_input_helps = bool(graph.listeners) and not graph.ready and not graph.asleep
    stalled = not closed and not executing and (life.held or only_input_helps)
    # Blocked clean-up hides behind the verdict's status, so it stays active in order to be found.
    finishing = verdict is not None and not closed and (not life.cleaning_up or life.held)
    active = executing or finishing or (life.may_dispatch and bool(graph.ready))
    if backlog:  # which loads it in its turn, unless some of its ready nodes have no place there
        active = sum(len(place.nodes) for place in backlog) < len(graph.ready)
    final = verdict if verdict is not None and (closed or not has_cleanup(state)) else None
    reason = life.blocked or (verdict.reason if verdict else None)
    status, wake_at = state.status, _wake_at(state, now)
    if (
        status is old.status
        and active == old.active
        and stalled == old.stalled
        and wake_at == old.wake_at
        and reason == old.reason
        and final == old.verdict
        and life.closed_at == old.closed_at
        and life.tags == old.tags
        and backlog == old.backlog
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
        closed_at=life.closed_at,
        quarantined=False,
        tags=life.tags,
        backlog=backlog,
    )


def _wake_at(state: RunState, now: float) -> float | None:
    life = state.life
    if life.began_at is None and life.verdict is None:
        until = life.start.queued_until
        return until if until is not None and until > now else None
    at = life.wake_at
    for alarm in (state.graph.next_alarm(), state.journals.changes and state.journals.next_alarm()):
        if alarm and (at is None or alarm[0] < at):
            at = alarm[0]
    return at
