"""The list of runs."""

import contextlib
import time
from collections import Counter
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from perdure._base.errors import EarlierRelease
from perdure._client import display
from perdure._client.client import Client
from perdure._ui.paging import PAGE_SIZE
from perdure._ui.render import link, render
from perdure._ui.run_page import explained
from perdure._ui.scan import Scan
from perdure._ui.search import count_by_status, filters_in, listing_for
from perdure._ui.site import Site
from perdure.actors.protocol import queries
from perdure.actors.protocol.errors import AccountLocked, RunNotFound
from perdure.actors.protocol.views import RunInfo, Stats
from perdure.actors.run.views import bare_info
from perdure.storage.schema.records import RunRecord

# As an operator scans them: what moves, what is stuck, what has ended.
STATUSES = ("running", "waiting", "queued", "paused", "blocked", "failed", "cancelled", "completed")
SEARCH_PATIENCE = 0.6  # seconds, for finding a page of runs
PATIENCE = 0.25  # for saying why each is as it is
FEWEST_PAGES = 4  # that are searched, however long they take


def runs(site: Site, request: Request, stats: Stats) -> Response:
    client, filters = site.client, filters_in(request.query_params)
    listing = listing_for(filters)
    if cursor := request.query_params.get("before"):
        with contextlib.suppress(RunNotFound, AccountLocked):
            listing.before = client.run(cursor)._ref.number
    elif (below := request.query_params.get("below", "")).isdecimal():
        listing.before = min(int(below), 2**63)
    is_newest = listing.before is None
    found, searched_to = _search(client, listing)
    older = None
    if len(found) > PAGE_SIZE:
        older = link("", before=found[PAGE_SIZE - 1].id, **filters)
    elif searched_to is not None:
        older = link("", below=searched_to, **filters)
    shown, deadline = found[:PAGE_SIZE], time.monotonic() + PATIENCE
    unclosed_first = sorted(shown, key=lambda record: record.closed_at is not None)
    lines = {record.number: _line(site, record, stats, deadline) for record in unclosed_first}
    return render(
        request,
        "runs.html",
        runs=[info for record in shown if (info := lines[record.number]) is not None],
        failures={record.id: record.failures for record in shown},
        stats=stats,
        filters=filters,
        locked=0 if filters["account"] else len(client.gates.held()),
        is_newest=is_newest,
        lost_place=bool(cursor) and is_newest,
        older=older,
        is_cut_short=older is not None and len(found) <= PAGE_SIZE,
        **_counts(site, filters, stats),
    )


def _search(client: Client, listing: queries.ListRuns) -> tuple[list[RunRecord], int | None]:
    """A page of runs and more, and where the search can go on if it has not reached the end."""
    found, pages, deadline = list[RunRecord](), 0, time.monotonic() + SEARCH_PATIENCE
    while True:
        page: queries.RunPage = client._port.perform(listing)
        found += page.records
        listing.before, pages = page.before, pages + 1
        is_late = pages >= FEWEST_PAGES and time.monotonic() > deadline
        if page.before is None or len(found) > PAGE_SIZE or is_late:
            return found, page.before


def _line(site: Site, record: RunRecord, stats: Stats, deadline: float) -> RunInfo | None:
    """None if the run was deleted or locked since it was listed."""
    try:
        info = explained(site, site.client._handle(record), bare_info(record), deadline)
    except (RunNotFound, AccountLocked):
        return None
    return display.as_shown(info, hosted=stats.hosted)


def _counts(site: Site, filters: dict[str, Any], stats: Stats) -> dict[str, Any]:
    """The template's variables for the counts. `counts` is None if they cannot be had."""
    others = filters | {"status": None}
    scan = site.scans.get(
        link("", **others), lambda: Scan(partial(count_by_status, site.client, others))
    )
    try:
        counts, is_counted, age = scan.read()
    except EarlierRelease:
        if any(others.values()):
            return {"counts": None, "is_counted": True, "count_age": 0}
        counts, is_counted, age = Counter(stats.runs), True, 0.0
    by_status = {status: counts[status] for status in STATUSES}
    return {"counts": by_status, "is_counted": is_counted, "count_age": int(age)}
