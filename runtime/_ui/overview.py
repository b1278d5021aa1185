"""The overview: for each workflow, its throughput, failures and backlog over time.

It is worked out from the runs in the store, so it outlasts a restart and needs no host.
"""

import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from perdure._base import checks as check
from perdure._client.client import Client
from perdure._ui.paging import Page, number_in
from perdure._ui.render import render
from perdure._ui.scan import Scan
from perdure._ui.site import Site
from perdure.actors.protocol import queries
from perdure.actors.protocol.views import Stats, moment

SPANS = {"15m": (15, 60), "1h": (60, 60), "24h": (1800, 48), "7d": (10800, 56)}  # seconds, count


@dataclass
class Series:
    """One workflow's runs, by interval."""

    intervals: int
    unfinished: int = 0  # at the end
    counts: dict[str | None, list[int]] = field(default_factory=dict)  # by outcome; None: started

    def of(self, outcome: str | None) -> list[int]:
        return self.counts.setdefault(outcome, [0] * self.intervals)

    @property
    def backlog(self) -> list[int]:
        """How many were unfinished at the end of each interval, reckoned back from now."""
        levels, level = [], self.unfinished
        for index in reversed(range(self.intervals)):
            levels.append(max(level, 0))
            for outcome, counts in list(self.counts.items()):  # a scan may be adding to it
                level += -counts[index] if outcome is None else counts[index]
        return levels[::-1]


@dataclass
class Traffic:
    since: datetime
    interval: timedelta
    workflows: defaultdict[str, Series]
    knows_backlog: bool = False


def overview(site: Site, request: Request, stats: Stats) -> Response:
    span = check.one_of("span", request.query_params.get("span") or "1h", list(SPANS))
    scan = site.scans.get(span, lambda: Scan(partial(_read, site.client, *SPANS[span])))
    traffic, is_counted, age = scan.read()
    return render(
        request,
        "overview.html",
        stats=stats,
        span=span,
        spans=SPANS,
        traffic=traffic,
        page=Page(sorted(dict(traffic.workflows).items()), number_in(request, "page")),
        is_counted=is_counted,
        count_age=int(age),
    )


def _read(client: Client, interval: int, intervals: int) -> Iterator[Traffic]:
    """The figures so far, after each query. The last interval is the one that has not ended."""
    until = time.time()
    since = (until // interval + 1 - intervals) * interval
    workflows = defaultdict[str, Series](lambda: Series(intervals))
    traffic = Traffic(moment(since), timedelta(seconds=interval), workflows)
    query = queries.ReadTraffic(since, until, interval, None)
    while True:
        page: queries.TrafficPage = client._port.perform(query)
        traffic.knows_backlog |= page.unfinished is not None
        for workflow, count in (page.unfinished or {}).items():
            if count:
                workflows[workflow].unfinished = count
        for workflow, index, outcome, count in page.rows:
            workflows[workflow].of(outcome)[index] += count
        yield traffic
        if page.before is None:
            return
        query.before = page.before
