"""Formats a run as lines of text and as JSON data, for `ls`, `show` and `watch`."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from msgspec.structs import asdict

from perdure import ErrorInfo, RunStatus
from perdure._cli import why
from perdure._cli.output import (
    Row,
    Status,
    counted,
    escaped,
    note,
    now,
    shortened,
    span,
    table,
    when,
)
from perdure._client import display

if TYPE_CHECKING:
    from perdure import Client, Event, Failure, RunInfo, StepInfo, StoredValue

TRACEBACKS_SHOWN = 5
BRIEF_PREVIEW = 120
EVENT_HEADINGS = "TIME", "EVENT", "STEP", "DETAIL"


def summary_data(info: "RunInfo", explanation: str | None) -> dict[str, Any]:
    """The JSON of a run in `ls`, which has no steps."""
    fields = ["id", "workflow", "account", "status", "reason", "created_at", "closed_at"]
    fields += ["tags", "parent", "retry_of"]
    return {name: getattr(info, name) for name in fields} | {"why": explanation}


def run_status(status: RunStatus, explanation: str | None) -> Status:
    """It is not coloured as healthy if it lacks a host, or completed with failures."""
    lacks_host = status is RunStatus.RUNNING and (explanation or "").startswith(why.NO_HOST)
    is_marred = status is RunStatus.COMPLETED and (explanation or "").endswith(" failed")
    return Status(status, "waiting" if lacks_host or is_marred else None)


def status_report(run_id: str, status: RunStatus, reason: str | None) -> tuple[object, str]:
    """The JSON and the line that say where a run stands after a command."""
    blocked = f": {reason}" if status is RunStatus.BLOCKED else ""
    return {"id": run_id, "status": status}, f"{run_id} is {status}{blocked}"


def note_locked_accounts(client: "Client", account: str | None) -> None:
    """Say so if runs may be missing from a selection that names no `account`."""
    if account is None and (locked := client.gates.held()):
        hidden = counted(len(locked), "locked account")
        note(f"the runs of {hidden} are not listed; see `perdure gates ls`")


def value_data(value: "StoredValue | None") -> dict[str, Any] | None:
    """The JSON of a stored value: its `preview`, and its `data` if JSON can hold all of it."""
    if value is None:
        return None
    data = {"preview": value.preview()}
    with contextlib.suppress(ValueError):
        data["data"] = value.plain()
    return data


def event_data(event: "Event") -> dict[str, Any]:
    fields = ("number", "kind", "at", "step", "item", "details")
    return {name: getattr(event, name) for name in fields} | {"value": value_data(event.value)}


def run_data(info: "RunInfo", explanation: str | None) -> dict[str, Any]:
    return asdict(info) | {"why": explanation}


def heading_lines(info: "RunInfo", explanation: str | None, *more: Row) -> Iterator[str]:
    """The table at the top of `show` and `watch`. Empty rows are left out."""
    unread = (f"{count:,} under '{name}'" for name, count in info.unread.items())
    rows: list[Row] = [
        ("Run", info.id),
        ("Workflow", info.workflow),
        ("Account", info.account),
        ("Tags", "  ".join(f"{name}={value}" for name, value in info.tags.items())),
        ("Parent", info.parent),
        ("Retry of", info.retry_of),
        ("Status", run_status(info.status, explanation)),
        ("Why", explanation and shortened(explanation, 2000)),
        ("Unread", shortened(", ".join(unread), 2000)),
        ("Created", when(info.created_at)),
        ("Ended", when(info.ended_at)),
        *more,
    ]
    return table(row for row in rows if row[1])


def all_steps(info: "RunInfo") -> list["StepInfo"]:
    """The run's steps, and then its `undo` and `on_finish` steps."""
    return [*info.steps.values(), *info.cleanup.values()]


def step_lines(
    info: "RunInfo", steps: Iterable["StepInfo"], results: dict[str, "StoredValue"]
) -> Iterator[str]:
    """The table of steps, each with its result or else what it is doing."""

    def row(step: "StepInfo") -> Row:
        result, undoing = results.get(step.name), display.undoing_of(info, step.name)
        is_whole = result is not None and not display.failed_items(step)
        detail = result.preview(BRIEF_PREVIEW) if result and is_whole else why.of_step(step)
        detail = "; ".join(filter(None, [undoing, detail]))
        is_marred = step.status == "completed" and (undoing or display.failed_items(step))
        status = Status(display.status_of(step), "waiting" if is_marred else None)
        if step.started_at is None:
            return step.name, status, None, None, detail
        took = span(((step.ended_at or now()) - step.started_at).total_seconds())
        is_known = step.reason != display.INTERRUPTED  # nothing records when its host died
        return step.name, status, step.attempt, took if is_known else None, detail

    return table(map(row, steps), ("STEP", "STATUS", "ATTEMPT", "TIME", "DETAIL"))


def error_lines(info: "RunInfo", failures: list["Failure"]) -> Iterator[str]:
    """Tracebacks: of the final failures, and then of the steps that will be retried."""
    errors = [
        (f"{'undo:' if f.undo else ''}{_label(f.step, f.item)} failed:", f.error) for f in failures
    ]
    errors += [
        (f"{step.name} last raised:", step.error)
        for step in all_steps(info)
        if step.error is not None and step.ended_at is None
    ]
    for title, error in errors[:TRACEBACKS_SHOWN]:
        yield ""
        yield escaped(title)
        yield from ("  " + escaped(line) for line in (error.traceback or str(error)).splitlines())
    if len(errors) > TRACEBACKS_SHOWN:
        yield ""
        yield f"--json lists the other {len(errors) - TRACEBACKS_SHOWN:,} errors."


def history_lines(history: Iterable["Event"]) -> Iterator[str]:
    return table(map(_event_row, history), EVENT_HEADINGS)


def numbered_history_lines(history: Iterable["Event"]) -> Iterator[str]:
    rows = ((event.number, *_event_row(event)) for event in history)
    return table(rows, ("NUMBER", *EVENT_HEADINGS))


def _event_row(event: "Event") -> Row:
    details = [_detail(name, detail) for name, detail in event.details.items()]
    if event.value is not None:
        details.append(event.value.preview(BRIEF_PREVIEW))
    step = event.step and _label(event.step, event.item)
    return when(event.at), event.kind, step, "  ".join(details)


def _detail(name: str, detail: Any) -> str:
    return shortened(str(ErrorInfo(**detail)) if name == "error" else f"{name}={detail}")


def _label(step: str, item: int | None) -> str:
    return step if item is None else f"{step}[{item}]"
