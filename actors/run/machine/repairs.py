"""A run's decisions about what a person does to mend it. As in `decide`, they are pure."""

from typing import NamedTuple

from msgspec.structs import replace

from perdure.actors.protocol.errors import BadArgument, RunConflict
from perdure.actors.protocol.journal_keys import calls_in
from perdure.actors.run.machine.decide import Events
from perdure.actors.run.machine.node import FIRST_SETTLED, UNDOING, Node, Phase, Role
from perdure.actors.run.machine.state import RunState
from perdure.storage.schema import events
from perdure.storage.schema.events import AttemptState, Entry
from perdure.storage.schema.values import ErrorInfo, storable

ADVICE = "resume the run to try again, or settle that with complete_step or `perdure complete`"


class Hold(NamedTuple):
    """Why a run needs a person."""

    node: int | None
    reason: str


def hold_of(state: RunState) -> Hold | None:
    """The first step or call that waits for a person. Those that no longer do are forgotten."""
    if (failed := state.lifecycle.failed_undo) is not None and state.lifecycle.verdict is None:
        reason = (
            f"{failed.step!r} of run {failed.id!r} failed, so nobody knows whether that work "
            "stands; undo it yourself, and settle that run's failed clean-up with complete_step"
        )
        return Hold(None, reason)
    while state.exhausted:
        index, key = first = next(iter(state.exhausted))
        if (error := _exhausted_by(state, index, key)) is not None:
            return Hold(
                index, storable(f"{_describe(state, index, key)} failed: {error}; {ADVICE}")
            )
        del state.exhausted[first]
    return None


def failed_undo(state: RunState) -> str | None:
    """The label of the first undo that has failed, and that nobody has settled."""
    if not state.lifecycle.cleaning_up:
        return None
    failed = (node for node in state.nodes if node.role in UNDOING and node.phase is Phase.FAILED)
    return next(map(state.graph.label, failed), None)


def on_resume(state: RunState, now: float) -> Events:
    """Give fresh attempts to every step and call that has spent its own."""
    for index, key in [each for each in state.exhausted if _exhausted_by(state, *each)]:
        entry = state.journals.entry(index, key or "")
        if key is None or entry is None or entry.attempts is None:
            yield events.StepWoke(now, index)
        else:
            attempts = replace(entry.attempts, state=AttemptState.DUE, attempt=1, losses=0)
            yield events.EntryChanged(now, index, key, Entry(open=True, attempts=attempts))


def on_retry_now(state: RunState, now: float) -> Events:
    """End the backoffs of steps and of their activities."""
    for index, node in enumerate(state.nodes):
        if node.phase is Phase.RETRYING and not node.is_exhausted:
            yield events.StepWoke(now, index)
        for key, entry in state.journals.awaited(index):
            if entry.attempts is not None and entry.until is not None:
                attempts = replace(entry.attempts, state=AttemptState.DUE)
                yield events.EntryChanged(now, index, key, Entry(open=True, attempts=attempts))


def find_unsettled(state: RunState, label: str, item: int | None) -> tuple[int, str | None]:
    """The node, and for an activity's call the key, that a person may complete. Else it raises."""
    what = f"step {label!r}" if item is None else f"item {item} of step {label!r}"
    index = next((i for i, node in enumerate(state.nodes) if _is_named(state, node, label)), None)
    if index is None:
        if item is not None:
            raise BadArgument(f"the run has no map {label!r}; only a map has items")
        return _find_call(state, label)
    node = state.nodes[index]
    is_map = node.role is not Role.CALL_UNDO and state.graph.spec(node).over is not None
    if item is not None and not is_map:
        raise BadArgument(f"step {label!r} is not a map; only a map has items")
    if item is not None and node.items is not None:
        found = (i for i in range(*node.items) if state.nodes[i].item == item)
        if (index := next(found, None)) is None:
            raise BadArgument(f"step {label!r} has no item {item}")
        node = state.nodes[index]
    elif item is not None and node.phase < FIRST_SETTLED:
        raise RunConflict(f"{what} has not been reached yet")
    elif is_map and node.items is not None and (node.phase < FIRST_SETTLED or node.role):
        raise BadArgument(f"step {label!r} is a map; say which of its items with `item`")
    if node.phase >= FIRST_SETTLED and (node.role is Role.STEP or node.phase is not Phase.FAILED):
        raise RunConflict(f"{what} has ended already, so it cannot be completed by hand")
    if node.role is Role.STEP and (node.phase is Phase.PENDING or state.lifecycle.began_at is None):
        raise RunConflict(f"{what} has not been reached yet")
    return index, None


def _is_named(state: RunState, node: Node, label: str) -> bool:
    is_shown = node.role is not Role.UNDO or state.graph.spec(node).undoable
    return node.map is None and is_shown and state.graph.label(node) == label


def _find_call(state: RunState, label: str) -> tuple[int, str]:
    for index in range(len(state.nodes)):
        for key, entry in state.journals.awaited(index):
            if entry.site is not None and entry.site.label == label:
                return index, key
    activity, calls = calls_in(label)
    if 0 < calls - (activity in state.plan.position) <= state.labels.get(activity, 0):
        raise RunConflict(
            f"activity {label!r} has ended already, so it cannot be completed by hand"
        )
    raise BadArgument(f"the run has no step {label!r}, and has called no activity under that label")


def _exhausted_by(state: RunState, index: int, key: str | None) -> ErrorInfo | None:
    node = state.nodes[index]
    if key is None:
        return node.error if node.is_exhausted and node.phase is Phase.RETRYING else None
    entry = state.journals.entry(index, key)
    if entry is None or entry.attempts is None or entry.cancelled or not entry.is_exhausted:
        return None
    return entry.attempts.error


def _describe(state: RunState, index: int, key: str | None) -> str:
    node, entry = state.nodes[index], state.journals.entry(index, key or "")
    if entry is not None and entry.site is not None:
        return f"activity {entry.site.label!r}"
    step = f"step {state.graph.label(node)!r}"
    return step if node.item is None else f"item {node.item} of {step}"
