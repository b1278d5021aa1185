"""The pages of accounts, schedules and the system."""

from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from perdure._client import inspection
from perdure._ui.paging import Page, number_in
from perdure._ui.render import render
from perdure._ui.site import Site
from perdure.actors.protocol.views import Stats, moment
from perdure.actors.purge.job import HOLDER_PREFIX


def accounts(site: Site, request: Request, stats: Stats) -> Response:
    """The gates that are held, and the purge jobs."""
    client = site.client
    held = client.gates.held()
    holds = [(account, *hold) for account, holders in held.items() for hold in holders.items()]
    jobs = Page(list(client.purges.jobs()), number_in(request, "page"))
    purges = [job.info() for job in jobs.rows]
    unfinished = (purge.job_id for purge in purges if purge.ended_at is None)
    return render(
        request,
        "accounts.html",
        stats=stats,
        holds=Page(holds, number_in(request, "gates")),
        jobs=jobs,
        purge_holder=HOLDER_PREFIX,
        purges=purges,
        obstacles={job: inspection.purge_obstacle(client, job) for job in unfinished},
        asks_for_name=site.principal is None,
    )


def account(site: Site, request: Request, stats: Stats) -> Response:
    """What one account holds. The dialogs that lock and purge show it before they act."""
    name = request.query_params.get("name", "")
    held = inspection.holdings(site.client, name)
    job = site.client.purges.status(name)
    return render(
        request,
        "account.html",
        stats=stats,
        name=name,
        holdings=held and inspection.in_words(held),
        is_empty=held is not None and inspection.is_empty(held),
        purge=job and job.info(),
        holders=site.client.gates.holders(name),
        asks_for_name=site.principal is None,
    )


def schedules(site: Site, request: Request, stats: Stats) -> Response:
    locked = {each.id: each for each in inspection.locked_schedules(site.client) or ()}
    every = locked | {each.id: each for each in site.client.schedules()}
    page = Page([every[name] for name in sorted(every)], number_in(request, "page"))
    return render(request, "schedules.html", schedules=page, locked=locked, stats=stats)


def system(site: Site, request: Request, stats: Stats) -> Response:
    """The counters, the replicas and the workers."""
    replicas = [(each, moment(each.joined_at)) for each in inspection.replicas(site.client)]
    steps = inspection.step_counts(stats)
    return render(request, "system.html", stats=stats, steps=steps, replicas=replicas)


def metrics(site: Site, request: Request, stats: Stats) -> Response:
    return PlainTextResponse(stats.prometheus(), media_type="text/plain; version=0.0.4")
