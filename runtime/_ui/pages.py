"""The pages that cover the whole store."""

import asyncio
from typing import Any

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from perdure._client.client import Client
from perdure._client.run import Run
from perdure._ui.paging import PAGE_SIZE, Page, number_in, take
from perdure._ui.render import render
from perdure.actors.protocol.errors import AccountLocked, RunNotFound
from perdure.actors.protocol.views import RunInfo
from perdure.actors.purge.job import HOLDER_PREFIX
from perdure.storage.schema.events import RunStatus

# As an operator scans them: what moves, what is stuck, what has ended.
STATUSES = ("running", "waiting", "queued", "paused", "blocked", "failed", "cancelled", "completed")
FILTERS = ("status", "workflow", "account")


async def runs(client: Client, request: Request) -> Response:
    """The list of runs, filtered by the query."""
    filters: dict[str, Any] = {name: request.query_params.get(name) or None for name in FILTERS}
    cursor = request.query_params.get("before")
    before = await _find(client, cursor) if cursor else None
    found = await take(client.aio.runs(**filters, before=before), PAGE_SIZE + 1)
    infos = await asyncio.gather(*map(_summary, found[:PAGE_SIZE]))
    stats = await client.aio.stats()
    return render(
        request,
        "runs.html",
        runs=[info for info in infos if info is not None],
        stats=stats,
        counts={status: stats.runs[RunStatus(status)] for status in STATUSES},
        filters=filters,
        is_newest=before is None,
        lost_place=bool(cursor) and before is None,
        older=found[PAGE_SIZE - 1].id if len(found) > PAGE_SIZE else None,
    )


async def accounts(client: Client, request: Request) -> Response:
    """The gates that are held, and the purge jobs."""
    held = await client.aio.gates.held()
    holds = [(account, *hold) for account, holders in held.items() for hold in holders.items()]
    jobs = Page([job async for job in client.aio.purges.jobs()], number_in(request, "page"))
    return render(
        request,
        "accounts.html",
        stats=await client.aio.stats(),
        holds=Page(holds, number_in(request, "gates")),
        jobs=jobs,
        purge_holder=HOLDER_PREFIX,
        purges=await asyncio.gather(*(job.aio.info() for job in jobs.rows)),
    )


async def schedules(client: Client, request: Request) -> Response:
    page = Page(await client.aio.schedules(), number_in(request, "page"))
    return render(request, "schedules.html", schedules=page, stats=await client.aio.stats())


async def system(client: Client, request: Request) -> Response:
    """The workers and the counters."""
    return render(request, "system.html", stats=await client.aio.stats())


async def metrics(client: Client, request: Request) -> Response:
    text = (await client.aio.stats()).prometheus()
    return PlainTextResponse(text, media_type="text/plain; version=0.0.4")


async def _find(client: Client, run_id: str) -> Run[Any] | None:
    try:
        return await client.aio.run(run_id)
    except (RunNotFound, AccountLocked):
        return None


async def _summary(run: Run[Any]) -> RunInfo | None:
    """A run's line in the list, or None if it was deleted or locked since it was listed."""
    try:
        info = await run.aio.info(steps=False)
        return await run.aio.info() if info.status == "waiting" else info  # to say what for
    except (RunNotFound, AccountLocked):
        return None
