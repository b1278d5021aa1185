"""Says what a run or a step is doing, or what it needs in order to go on."""

from datetime import datetime
from typing import TYPE_CHECKING, Any

from perdure import RunStatus
from perdure._cli.output import counted, now, shortened, when
from perdure._client import display, inspection

if TYPE_CHECKING:
    from perdure import Progress, Run, RunInfo, StepInfo

NO_HOST = "no host is running"
STEPS_NAMED = 3


def of_run(run: "Run[Any]", info: "RunInfo", *, hosted: bool) -> str | None:
    """One line that says why the run is in its status.

    `info` must have its steps, unless the run is closed. `hosted` is whether any process is running
    steps.
    """
    info = display.as_shown(info, hosted=hosted)
    if info.closed_at is not None:
        blemish = display.blemish(info)
        if not info.steps and info.status is RunStatus.COMPLETED:
            blemish = display.failures_in_words(inspection.record_of(run).failures)
        return "; ".join(filter(None, [info.reason, blemish])) or info.reason
    if info.status is RunStatus.BLOCKED:
        return info.reason if hosted else f"{info.reason}; {NO_HOST}"
    if info.status is RunStatus.QUEUED:
        return _of_queued(run)
    steps = [*info.steps.values(), *info.cleanup.values()]
    busy = [step for step in steps if _is_busy(step)]
    parts = [f"{step.name}: {_doing(step)}" for step in busy[:STEPS_NAMED]]
    if len(busy) > STEPS_NAMED:
        parts.append(f"{counted(len(busy) - STEPS_NAMED, 'more step')}")
    if info.status is RunStatus.PAUSED:
        return "; ".join(["until it is resumed", *parts])
    if info.ended_at is not None:
        parts = [*filter(None, [info.reason]), "not yet closed", *parts]
    if not hosted and (not busy or any(step.waiting_for is None for step in busy)):
        parts.insert(0, NO_HOST)
    elif info.status is RunStatus.RUNNING and all(step.status != "running" for step in busy):
        held_up = (f"{s.name}: {s.reason}" for s in steps if s.status == "pending" and s.reason)
        ready = next(held_up, "a step is ready, and waits for a worker or its queue")
        parts.insert(0, ready if hosted else NO_HOST)
    return "; ".join(parts)


def of_step(step: "StepInfo") -> str:
    """One line that says what a step of `display.as_shown` does or waits for, or why it failed."""
    error = shortened(str(step.error))
    if step.items and (step.status != "failed" or step.error is None):
        counts = ", ".join(f"{n:,} {status}" for status, n in display.items_of(step).items())
        return f"items {counts} ({step.reason})" if step.reason else f"items {counts}"
    match step.status:
        case "running":
            return _of_running(step)
        case "waiting" if step.waiting_for is not None:
            deadline = "" if step.wake_at is None else f" until {when(step.wake_at)}"
            return f"waits for input '{step.waiting_for}'{deadline}"
        case "waiting" if display.waits_for_activity(step):
            return step.reason or ""
        case "waiting" if display.needs_person(step):
            return f"waits for a person, after {error}"
        case "waiting" if step.child is not None:
            return f"waits for run '{step.child}'"
        case "waiting":
            return f"sleeps until {when(step.wake_at)}"
        case "retrying":
            return f"attempt {step.attempt} is due at {when(step.wake_at)}, after {error}"
        case "failed":
            return error
        case "pending" | "skipped":
            return step.reason or ""
    return ""


def _is_busy(step: "StepInfo") -> bool:
    is_halted = step.reason == display.INTERRUPTED or (step.status == "pending" and step.items)
    return bool(is_halted) or step.status in ("running", "waiting", "retrying")


def _doing(step: "StepInfo") -> str:
    is_executing = step.status == "running" and not step.items
    return f"running, {of_step(step)}" if is_executing else of_step(step)


def _of_running(step: "StepInfo") -> str:
    parts = []
    if step.progress is not None:
        parts.append(_of_progress(step.progress))
    parts.append(f"first started {when(step.started_at)}")
    if step.losses:
        parts.append(f"lost {counted(step.losses, 'time')} ({step.reason})")
    return ", ".join(parts)


def _of_progress(progress: "Progress") -> str:
    amounts = " of ".join(f"{n:,}" for n in (progress.done, progress.total) if n is not None)
    return " ".join(filter(None, [amounts, shortened(progress.note or "")]))


def _of_queued(run: "Run[Any]") -> str:
    until = datetime.fromisoformat(run.history()[0].details["until"])
    if until > now():
        return f"delayed until {when(until)}"
    return "behind an earlier run with the same serial key"
