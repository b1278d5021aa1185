"""The pages of one run. They are built on a thread, since their cost grows with the run."""

import time
from collections import defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from perdure._client.client import Client
from perdure._client.records import Event
from perdure._client.run import Run
from perdure._ui.drawing import draw
from perdure._ui.folding import RANK, fold, tally
from perdure._ui.paging import Page, number_in
from perdure._ui.render import render
from perdure._ui.timeline import Axis, Track, Tracks, tracks_of
from perdure.actors.protocol.views import RunInfo, Stats, StepInfo

LARGE_RUN = 5_000  # beyond this size, its history is read only when it is asked for
LONGEST_VALUE = 100_000  # characters, on an event's own page
PREVIEW_SECONDS = 0.5  # for all the values on a page of history; the rest get a link


@dataclass(slots=True)
class Row:
    """A line of the timeline: a step, or one item of a map."""

    step: StepInfo
    item: int | None
    status: str
    track: Track


async def run(client: Client, request: Request) -> Response:
    """A run's page: its graph, and its timeline or its history."""
    handle = await client.aio.run(request.query_params.get("id", ""))
    return await run_in_threadpool(_run_page, request, handle, await client.aio.stats())


async def event(client: Client, request: Request) -> Response:
    """The page of one event in a run's history."""
    handle = await client.aio.run(request.query_params.get("id", ""))
    return await run_in_threadpool(_event_page, request, handle)


def _run_page(request: Request, handle: Run[Any], stats: Stats) -> Response:
    info = handle.info()
    is_brief = set(request.query_params) == {"id"} and _size(info) > LARGE_RUN
    # A run whose log cannot be read has no steps, and a reason that the page must still show.
    history = handle.history() if info.steps and not is_brief else []
    steps, tracks = info.steps | info.cleanup, tracks_of(history)
    name = request.query_params.get("step")
    if name is not None and name not in steps:
        raise HTTPException(404, "This run has no such step")
    step = None if name is None else steps[name]
    is_history = request.query_params.get("view") == "history"
    return render(
        request,
        "run.html",
        stats=stats,
        run=info,
        step=step,
        is_brief=is_brief,
        view="history" if is_history else None,
        counts=tally(each.status for each in info.steps.values()),
        graph=draw(fold(info.steps, name)) if info.steps else None,
        failed=[each for each in steps.values() if each.status == "failed"],
        waiting=[each for each in steps.values() if each.status in ("waiting", "retrying")],
        stuck_items=_stuck_items(tracks),
        queued_until=_queued_until(history),
        values=_values(history, name),
        **(
            _history(request, history, name)
            if is_history
            else _timeline(request, info, tracks, step)
        ),
    )


def _event_page(request: Request, handle: Run[Any]) -> Response:
    history, number = handle.history(), number_in(request, "n")
    if not 1 <= number <= len(history):
        raise HTTPException(404, "This run has no such event")
    found = history[number - 1]
    return render(
        request,
        "event.html",
        run=handle.info(steps=False),
        event=found,
        number=number,
        total=len(history),
        value=None if found.value is None else found.value.preview(LONGEST_VALUE),
    )


def _size(info: RunInfo) -> int:
    """The number of the run's steps, items and rounds, as an estimate of its history's length."""
    return sum(1 + step.round + sum((step.items or {}).values()) for step in info.steps.values())


def _timeline(
    request: Request, info: RunInfo, tracks: Tracks, step: StepInfo | None
) -> dict[str, Any]:
    """The template's variables for the timeline."""
    rows = _rows(info, tracks, step)
    only = request.query_params.get("status")
    page = Page([row for row in rows if only in (None, row.status)], number_in(request, "page"))
    return {
        "page": page,
        "only": only,
        "row_counts": tally(row.status for row in rows),
        "axis": Axis((row.track for row in page.rows), info.created_at, datetime.now(UTC)),
    }


def _rows(info: RunInfo, tracks: Tracks, step: StepInfo | None) -> list[Row]:
    """The timeline's rows: the selected map's items, the selected step, or else all steps."""
    if step is not None and step.items:
        items = [
            Row(step, item, track.status, track)
            for (name, item), track in tracks.items()
            if name == step.name and item is not None
        ]
        return sorted(items, key=lambda row: RANK[row.status])
    cleanup = [each for each in info.cleanup.values() if (each.name, None) in tracks]
    return [
        Row(each, None, each.status, tracks.get((each.name, None)) or Track())
        for each in ([*info.steps.values(), *cleanup] if step is None else [step])
    ]


def _history(request: Request, history: list[Event], step: str | None) -> dict[str, Any]:
    """The template's variables for one page of the history."""
    numbered = [(n, each) for n, each in enumerate(history, 1) if step in (None, each.step)]
    page = Page(numbered, number_in(request, "page"))
    deadline = time.monotonic() + PREVIEW_SECONDS
    previews = {
        number: each.value.preview(200)
        for number, each in page.rows
        if each.value is not None and time.monotonic() < deadline
    }
    return {"page": page, "previews": previews}


def _values(history: list[Event], step: str | None) -> dict[str, tuple[int, str]]:
    """The run's input and result, or one step's result, each with the number of its event."""
    titles = {"run_started": "Input", "run_decided": "Result", "step_completed": "Result"}
    return {
        titles[each.kind]: (number, each.value.preview())
        for number, each in enumerate(history, 1)
        if each.kind in titles and (each.step, each.item) == (step, None) and each.value is not None
    }


def _stuck_items(tracks: Tracks) -> list[tuple[tuple[str, str, str], list[Event]]]:
    """The last event of each stuck item, by map, status and cause, the most urgent first.

    The cause is an error's type or an input's name, and is empty for a timer or a child.
    """
    stuck: defaultdict[tuple[str, str, str], list[Event]] = defaultdict(list)
    for (step, item), track in tracks.items():
        if item is None or track.last is None:
            continue
        if track.status in ("failed", "retrying"):
            stuck[step, track.status, track.last.details["error"]["type"]].append(track.last)
        elif track.status == "waiting" and track.spans and track.spans[-1].end is None:
            stuck[step, track.status, track.last.details.get("name", "")].append(track.last)
    return sorted(stuck.items(), key=lambda group: (RANK[group[0][1]], -len(group[1])))


def _queued_until(history: list[Event]) -> datetime | None:
    until = history[0].details.get("until") if history else None
    return None if until is None else datetime.fromisoformat(until)
