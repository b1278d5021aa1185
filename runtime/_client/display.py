"""A run's steps as a person should see them, for the command line and the dashboard.

`info()` gives what the log records. That is not always what is so: a step that began under a host
that has died is not running, and the loss that ended a step is recorded as its error.
"""

from collections.abc import Mapping
from datetime import datetime

from msgspec.structs import replace

from perdure.actors.protocol.views import RunInfo, StepInfo, StepStatus

INTERRUPTED = "its host stopped while it ran; the unfinished work starts over once a host is up"
WAITS_FOR_ACTIVITY = "waits for its activity"


def as_shown(info: RunInfo, *, hosted: bool) -> RunInfo:
    """`hosted` is whether any process is running steps."""
    held_back = {
        step.wake_at: step.name
        for step in reversed([*info.steps.values(), *info.cleanup.values()])
        if step.status is StepStatus.RETRYING or needs_person(step)
    }
    steps = {name: _as_shown(step, held_back, hosted) for name, step in info.steps.items()}
    cleanup = {name: _as_shown(step, held_back, hosted) for name, step in info.cleanup.items()}
    for name, step in cleanup.items():
        # The undo of a map ends when its items have, however they went.
        if step.status is StepStatus.COMPLETED and failed_items(step):
            cleanup[name] = replace(step, status=StepStatus.FAILED)
    return replace(info, steps=steps, cleanup=cleanup)


def status_of(step: StepInfo) -> str:
    """The status that a person is told of a step of `as_shown`."""
    return "interrupted" if step.reason == INTERRUPTED else step.status


def items_of(step: StepInfo) -> dict[str, int]:
    """The same for its items, as counts."""
    is_interrupted = step.reason == INTERRUPTED
    return {
        "interrupted" if is_interrupted and status == StepStatus.RUNNING else status: count
        for status, count in (step.items or {}).items()
    }


def undoing(undo: StepInfo | None) -> str | None:
    """What the `undo` of a step or an item, as shown, has made of its work. None if nothing."""
    if undo is None or undo.status in (StepStatus.SKIPPED, StepStatus.CANCELLED):
        return None
    if undo.status is StepStatus.COMPLETED:
        return "undone"
    if undo.status is StepStatus.FAILED:
        return "partly undone" if StepStatus.COMPLETED in (undo.items or ()) else "undo failed"
    return "undoing" if undo.started_at or undo.items else None


def undoing_of(info: RunInfo, name: str) -> str | None:
    return undoing(info.cleanup.get(f"undo:{name}"))


def failed_items(step: StepInfo) -> int:
    return step.items.get(StepStatus.FAILED, 0) if step.items else 0


def needs_person(step: StepInfo) -> bool:
    """Whether it has spent its attempts, and its run is blocked for that."""
    return step.status is StepStatus.WAITING and step.error is not None and not _has_wait(step)


def waits_for_activity(step: StepInfo) -> bool:
    """For a step of `as_shown`. Its `reason` then says for which."""
    return step.status is StepStatus.WAITING and (step.reason or "").startswith(WAITS_FOR_ACTIVITY)


def blemish(info: RunInfo) -> str | None:
    """For a run of `as_shown`, the failures that its status and its reason do not tell of."""
    completed = (step for step in info.steps.values() if step.status is StepStatus.COMPLETED)
    failures = {step.name: count for step in completed if (count := failed_items(step))}
    cleanup = (step for step in info.cleanup.values() if step.status is StepStatus.FAILED)
    return failures_in_words(failures | {step.name: 0 for step in cleanup})


def failures_in_words(failures: Mapping[str, int] | None) -> str | None:
    """The same from `RunRecord.failures`, which needs no replay."""
    parts = [
        f"{count:,} item{'' if count == 1 else 's'} of {name} failed" if count else f"{name} failed"
        for name, count in (failures or {}).items()
    ]
    return "; ".join(parts[:3]) or None


def _as_shown(step: StepInfo, held_back: Mapping[datetime | None, str], hosted: bool) -> StepInfo:
    if step.status is StepStatus.COMPLETED:
        return step
    if step.status is StepStatus.RUNNING and not hosted:
        return _interrupted(step)
    has_ended = step.status is StepStatus.FAILED or needs_person(step)
    if has_ended and step.error is not None and step.error.type == "StepLost" and not step.items:
        return replace(step, losses=step.losses + 1)
    if step.status is StepStatus.WAITING and not (step.waiting_for or step.child or has_ended):
        if (activity := held_back.get(step.wake_at)) is not None:
            return replace(step, reason=f"{WAITS_FOR_ACTIVITY} {activity}")
        if step.wake_at is None:
            return replace(step, reason=WAITS_FOR_ACTIVITY)
    return step


def _interrupted(step: StepInfo) -> StepInfo:
    if step.items is None:
        return replace(step, status=StepStatus.PENDING, reason=INTERRUPTED, worker=None)
    reason = INTERRUPTED if StepStatus.RUNNING in step.items else step.reason
    return replace(step, status=StepStatus.PENDING, reason=reason)


def _has_wait(step: StepInfo) -> bool:
    return bool(step.waiting_for or step.child or step.wake_at)
