"""The pages of one run."""

import contextlib
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import chain, islice, pairwise
from typing import Any

from msgspec.structs import replace
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from perdure._base.errors import EarlierRelease
from perdure._client import display
from perdure._client.display import status_of
from perdure._client.records import Event
from perdure._client.relatives import relatives_of
from perdure._client.run import Run
from perdure._ui.drawing import Drawing, draw
from perdure._ui.folding import fold, tally
from perdure._ui.paging import Page, number_in
from perdure._ui.render import render
from perdure._ui.rows import Row, Rows
from perdure._ui.run_copy import RunCopy
from perdure._ui.search import find_run
from perdure._ui.site import Site
from perdure._ui.timeline import Axis
from perdure.actors.protocol.views import EventView, RunInfo, Stats, StepInfo, moment
from perdure.storage.errors import CorruptStore

PATIENCE = 0.7  # seconds that one request spends on reading a log; the next goes on from there
LONGEST_VALUE = 100_000  # characters, on an event's own page
MOST_CALLS_DRAWN = 500


def run(site: Site, request: Request, stats: Stats) -> Response:
    """A run's page: its graph, and its timeline or its history."""
    deadline = time.monotonic() + PATIENCE
    handle = find_run(site.client, request.query_params.get("id", ""))
    context: dict[str, Any] = {"stats": stats, "relatives": relatives_of(site.client, handle)}
    with (copy := site.copy_of(handle)).lock:
        try:
            is_whole = copy.catch_up(deadline)
        except (EarlierRelease, CorruptStore) as error:
            info = handle.info(steps=isinstance(error, EarlierRelease))
            context["unreadable"] = str(error)
        else:
            info = copy.info() if is_whole else handle.info(steps=False)
            context["reading"] = None if is_whole else len(copy)
        info = display.as_shown(info, hosted=stats.hosted)
        has_log = "unreadable" not in context and context["reading"] is None
        context = _overview(request, info, copy if has_log else None) | context
        if has_log:
            rows = Rows(handle, copy, info, hosted=stats.hosted, deadline=deadline)
            context |= _details(request, info, copy, rows, context["step"])
        return render(request, "run.html", **context)


def event(site: Site, request: Request, stats: Stats) -> Response:
    """The page of one event in a run's history."""
    handle = find_run(site.client, request.query_params.get("id", ""))
    number, info = number_in(request, "n"), handle.info(steps=False)
    found: Event | EventView | None
    try:
        with (copy := site.copy_of(handle)).lock:
            if not copy.catch_up(time.monotonic() + PATIENCE):
                return render(request, "reading.html", stats=stats, run=info, reading=len(copy))
            total = len(copy)
            found = copy.event(number) if 1 <= number <= total else None
            value = handle._stored(found.value) if found else None
    except EarlierRelease:
        total = len(history := handle.history())
        found = history[number - 1] if 1 <= number <= total else None
        value = found.value if found else None
    if found is None:
        raise HTTPException(404, "This run has no such event")
    text = value.preview(LONGEST_VALUE) if value else None
    context = {"run": info, "event": found, "number": number, "total": total, "value": text}
    return render(request, "event.html", stats=stats, **context)


def _overview(request: Request, info: RunInfo, copy: RunCopy | None) -> dict[str, Any]:
    """The template's variables for all that can be shown without the log."""
    steps, name = info.steps | info.cleanup, request.query_params.get("step")
    if name is not None and steps and name not in steps:
        raise HTTPException(404, "This run has no such step")
    return {
        "run": info,
        "step": steps.get(name or ""),
        "view": "history" if request.query_params.get("view") == "history" else None,
        "counts": tally(map(status_of, info.steps.values())),
        "undone": _undone(info),
        "graph": _graph(info, copy, name),
        "failed": [each for each in steps.values() if each.status == "failed"],
        "waiting": [each for each in steps.values() if each.status in ("waiting", "retrying")],
        "interrupted": [each for each in steps.values() if each.reason == display.INTERRUPTED],
        "blemish": display.blemish(info),
        **dict.fromkeys(("reading", "unreadable", "queued_until", "page", "chosen", "item")),
        "is_blocked": info.status == "blocked",
        "is_cleaning_up": False,
        "is_all_done": False,
        "lacks_previews": False,
        "stuck_items": {},
        "values": {},
    }


def _undone(info: RunInfo) -> set[str]:
    """The steps and calls that completed, and whose work has since been undone."""
    return {
        name
        for name, step in info.steps.items()
        if step.status == "completed" and display.undoing_of(info, name) == "undone"
    }


def _is_all_done(info: RunInfo, copy: RunCopy) -> bool:
    """Whether a retry would keep every result. It redoes a step that ended the run early."""
    if info.status != "completed" or copy.state.lifecycle.ended_early_by is not None:
        return False
    steps = (info.steps[name] for name in copy.state.plan.position)
    return not any(step.status == "failed" or display.failed_items(step) for step in steps)


def _graph(info: RunInfo, copy: RunCopy | None, selected: str | None) -> Drawing | None:
    """A workflow function's calls are drawn in their order, if they are not too many."""
    steps = dict(info.steps)
    if copy is not None and len(steps) > len(copy.state.plan.steps) + MOST_CALLS_DRAWN:
        steps = dict(islice(steps.items(), len(copy.state.plan.steps)))
    elif copy is not None and copy.state.plan.is_function:
        for before, name in pairwise(info.steps):
            steps[name] = replace(steps[name], after=(before,))
    return draw(fold(steps, selected)) if steps else None


def _details(
    request: Request, info: RunInfo, copy: RunCopy, rows: Rows, step: StepInfo | None
) -> dict[str, Any]:
    """The template's variables that come from the log."""
    lifecycle, item, chosen = copy.state.lifecycle, None, None
    if step is not None and "item" in request.query_params:
        if (item := rows.find_item(step.name, number_in(request, "item"))) is None:
            raise HTTPException(404, "This step has no such item")
        chosen = rows.of_item(item, 2000)
    elif step is not None:
        chosen = rows.of_step(step, 2000)
    values = rows.values() if chosen is None else {"Input": chosen.input, "Result": chosen.result}
    if request.query_params.get("view") == "history":
        subject = item if item is not None or step is None else rows.subject_of(step.name)
        numbers = range(1, len(copy) + 1) if subject is None else copy.history_of(subject)
        table = _history(request, copy, rows, numbers)
    else:
        table = _timeline(request, info, rows, chosen)
    return table | {
        "chosen": chosen,
        "item": chosen and chosen.item,
        "is_blocked": lifecycle.blocked is not None,
        "is_cleaning_up": lifecycle.cleaning_up,
        "is_all_done": _is_all_done(info, copy),
        "stuck_items": rows.stuck_items(),
        "queued_until": moment(lifecycle.start.queued_until),
        "values": {title: value for title, value in values.items() if value is not None},
        "lacks_previews": rows.lacks_previews,
    }


def _timeline(request: Request, info: RunInfo, rows: Rows, chosen: Row | None) -> dict[str, Any]:
    """Its rows are the selected map's items, the selected step or item, or else all steps."""
    only, number = request.query_params.get("status"), number_in(request, "page")
    page: Page[Any]
    if chosen is not None and chosen.step.items:
        items = rows.items(chosen.step.name)
        counts = {status: len(nodes) for status, nodes in items.items()}
        page = Page([*chain(*(n for status, n in items.items() if only in (None, status)))], number)
        shown = [rows.of_item(index) for index in page.rows]
    elif chosen is not None:
        counts, page, shown = {}, Page([chosen], 1), [chosen]
    else:
        begun = (s for s in info.cleanup.values() if s.status not in ("pending", "skipped"))
        steps = [*info.steps.values(), *begun]
        counts = tally(map(status_of, steps))
        page = Page([step for step in steps if only in (None, status_of(step))], number)
        shown = [rows.of_step(step) for step in page.rows]
    axis = Axis((row.track for row in shown), info.created_at, datetime.now(UTC))
    return {"page": page, "rows": shown, "only": only, "row_counts": counts, "axis": axis}


def _history(request: Request, copy: RunCopy, rows: Rows, numbers: Sequence[int]) -> dict[str, Any]:
    page = Page(numbers, number_in(request, "page"))
    events = [(number, copy.event(number), rows.preview_of_event(number)) for number in page.rows]
    return {"page": page, "events": events}


def explained(site: Site, handle: Run[Any], info: RunInfo, deadline: float) -> RunInfo:
    """The run with its steps if they can be had at once, and otherwise as it is."""
    copy = site.copy_of(handle, keep=False)
    if time.monotonic() < deadline and copy.lock.acquire(blocking=False):
        try:
            with contextlib.suppress(CorruptStore):
                return copy.info() if copy.catch_up_if_near() else info
        except EarlierRelease:
            return handle.info() if info.status == "waiting" else info
        finally:
            copy.lock.release()
    return info
