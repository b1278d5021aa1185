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
    parts = [
        f"{count:,} item{'' if count == 1 else 's'} of {step.name} failed"
        for step in info.steps.values()
        if step.status is StepStatus.COMPLETED and (count := failed_items(step))
    ]
    parts += [f"{s.name} failed" for s in info.cleanup.values() if s.status is StepStatus.FAILED]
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
    items = dict(step.items)
    if not (running := items.pop(StepStatus.RUNNING, 0)):
        return replace(step, status=StepStatus.PENDING)
    items[StepStatus.PENDING] = items.get(StepStatus.PENDING, 0) + running
    return replace(step, status=StepStatus.PENDING, reason=INTERRUPTED, items=items)


def _has_wait(step: StepInfo) -> bool:
    return bool(step.waiting_for or step.child or step.wake_at)
