"""What a run does when a person mends it, and how it waits for one."""

from functools import partial

from perdure.actors.protocol import commands
from perdure.actors.protocol.calls import RunRef
from perdure.actors.protocol.errors import RunConflict
from perdure.actors.run import windows
from perdure.actors.run.instance import RunInstance
from perdure.actors.run.machine import partial_work, repairs
from perdure.actors.run.machine.state import settlement_key
from perdure.actors.run.messages import Refresh
from perdure.storage.schema import events
from perdure.storage.schema.events import AttemptState

LOOK_AGAIN_AFTER = 0.1
FIRST_FORMAT_REFUSAL = (
    "the release that last ran this store could not read a step that was completed by hand; "
    "start a host of this release first"
)


def hold(run: RunInstance) -> None:
    """Keep the run blocked for as long as something in it needs a person."""
    lifecycle, needed = run.state.lifecycle, repairs.hold_of(run.state)
    was_held = lifecycle.blocked is not None and lifecycle.needs_person
    if was_held and (needed is None or needed.reason != lifecycle.blocked):
        run.emit(events.RunUnblocked(run.now))
    if needed is not None and lifecycle.blocked is None:
        run.block(needed.node, needed.reason, needs_person=True)
        run.needs_alert &= not was_held


def review_failed_undo(run: RunInstance, *, by_person: bool) -> None:
    """Let a retry go on if that clean-up has been settled; or, once it cannot be, if asked to."""
    if (failed := run.state.lifecycle.failed_undo) is not None:
        is_settled = run.services.retries.is_settled(failed)
        if is_settled or (is_settled is None and by_person):
            run.emit(events.RunUnblocked(run.now, settles_undo=True))


def inherit(run: RunInstance, index: int) -> bool:
    """Give a ready node what it had done in the run that is retried. False if it must wait."""
    node, now = run.state.nodes[index], run.now
    if (work := partial_work.to_inherit(run.state, node)) is None:
        return True
    children = (run.services.retries.latest(c.child) for c in work.earlier.values() if c.child)
    if any(child is not None and child.closed_at is None for child in children):
        # Only a closed run can be retried. Each look is an event, so they come ever more rarely.
        until = now + LOOK_AGAIN_AFTER + (now - run.record.created_at) / 4
        run.emit(events.StepWaiting(now, index, events.Wait("", None, until)))
        return False
    run.emit_all(partial_work.on_inherit(index, work, now))
    return True


def retry_now(run: RunInstance) -> None:
    state = run.state
    run.emit_all(repairs.on_retry_now(state, run.now))
    for child, call in state.children.items():  # an activity on an executor of its own is one
        entry, record = state.journals.entry(*call), run.peers.find(child)
        if entry is not None and entry.site is not None and entry.site.label and record:
            run.peers.tell(record.number, commands.RetryNow(RunRef(record.number, child)))


def complete_step(run: RunInstance, command: commands.CompleteStep) -> bytes | None:
    """If a person has settled it already, this gives the value that they gave."""
    state, tracker = run.state, run.services.tracker
    if (earlier := state.by_hand.get(settlement_key(command.step, command.item))) is not None:
        return run.fetch(earlier)
    if run.services.store.keeps_first_format:
        raise RunConflict(FIRST_FORMAT_REFUSAL)
    index, key = repairs.find_unsettled(state, command.step, command.item)
    entry = state.journals.entry(index, key or "")
    for child, call in list(state.children.items()):
        if call[0] == index and key in (None, call[1]):
            run.cancel_child(child, f"its call in run {run.record.id!r} was completed by hand")
    if key is None:
        windows.remove(run, index)
    run.emit(events.StepSettled(run.now, index, run.stow(command.value), key))
    if state.lifecycle.closed_at is not None:
        for retry in run.services.retries.descendants(run.record):
            if retry.closed_at is None:
                run.peers.tell(retry.number, Refresh())
    is_in_attempt = entry and entry.attempts and entry.attempts.state is AttemptState.RUNNING
    execution = tracker.owned_by(run.ref).get(index)
    if execution is not None and (key is None or is_in_attempt):
        if key is None:
            tracker.take_back(execution)
        run.services.work.after_prompt_commit(partial(tracker.fence_off, [execution], kill=True))
    return None
