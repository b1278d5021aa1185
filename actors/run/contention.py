"""What a run does about steps and activities that read and write a key which others do too.

Each runs freely at first. After a conflict it waits in that key's queue, where it cannot conflict
on that key with another that reads it.
"""

from perdure.actors.dispatch.execution import Execution
from perdure.actors.dispatch.key_queues import queue_name
from perdure.actors.protocol import tasks
from perdure.actors.protocol.code import key_queue
from perdure.actors.run import effects
from perdure.actors.run.effects import CONFLICT
from perdure.actors.run.instance import RunInstance
from perdure.actors.run.machine.node import Phase
from perdure.storage.schema.events import AttemptState, Entry


def commit_in_turn(
    run: RunInstance, execution: Execution, call: str | None, staged: tasks.Effects
) -> tasks.Lost | tasks.Raised | None:
    """As `commit_effects`, but it is a conflict too if another has the turn at one of the keys."""
    queues = run.services.tracker.key_queues
    queue = _taken_by_another(run, execution, call, staged) if queues.turns else None
    refusal = CONFLICT if queue else effects.commit_effects(run, staged)
    if refusal is CONFLICT:
        queue = queue or queue_name(effects.changed_key(run, staged) or b"")
        queues.note_conflict(execution, queue, run.now - (execution.began_at or run.now))
        if call is None:
            run.queues[execution.node], run.forerunner = (key_queue(queue), None), None
    return refusal


def may_attempt(run: RunInstance, execution: Execution, begin: tasks.BeginActivity) -> bool:
    """A call that has conflicted needs the turn, unless it has a queue of its own to wait in."""
    entry = run.state.journals.entry(execution.node, begin.key)
    if execution.contested is None or begin.queue is not None or not _has_conflicted(entry):
        return True
    return run.services.tracker.key_queues.acquire(execution, begin.key, execution.contested)


def after_execution(run: RunInstance, execution: Execution) -> None:
    """End its turns. If it has left behind a call that conflicted, the next one waits for that."""
    index, queue = execution.node, execution.contested
    run.services.tracker.key_queues.end_turns(execution)
    if queue is None or index in run.queues or run.state.nodes[index].phase is not Phase.READY:
        return
    calls = (key for key, entry in run.state.journals.awaited(index) if _has_conflicted(entry))
    if (call := next(calls, None)) is not None:
        run.queues[index], run.forerunner = (key_queue(queue), call), None


def _taken_by_another(
    run: RunInstance, execution: Execution, call: str | None, staged: tasks.Effects
) -> str | None:
    """The queue of such a key. One that has a turn itself never yields, or two could in turn."""
    turns, taken = run.services.tracker.key_queues.turns, None
    for queue in map(queue_name, staged.reads):
        if (turn := turns.get((execution.space, queue))) is not None:
            if turn.is_for(execution, call):
                return None
            taken = taken or queue
    return taken


def _has_conflicted(entry: Entry | None) -> bool:
    attempts = None if entry is None else entry.attempts
    if attempts is None or attempts.state is not AttemptState.LOST or attempts.error is None:
        return False
    return attempts.error.message == CONFLICT.reason
