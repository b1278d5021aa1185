"""The routes, and what each error becomes.

Ids and names travel in the query or the body, never in the path, where a slash or ".." would not
survive browsers and proxies. All pages sit at one depth, so relative links suit any mount prefix.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from starlette.applications import Starlette
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response
from starlette.routing import Mount, Route
from starlette.staticfiles import StaticFiles

from perdure._client.client import Client
from perdure._ui import overview, pages, run_page, runs_page
from perdure._ui.action import perform
from perdure._ui.actions import ACTIONS
from perdure._ui.guard import Authorize, Guard
from perdure._ui.render import compile_templates, problem
from perdure._ui.site import Principal, Site
from perdure.actors.protocol.errors import AccountLocked, ActorCrashed, RunNotFound, SystemClosed
from perdure.actors.protocol.views import Stats
from perdure.storage.errors import CorruptStore, PerdureError, StorageError

Page = Callable[[Site, Request, Stats], Response]

PAGES: dict[str, Page] = {
    "/": runs_page.runs,
    "/run": run_page.run,
    "/event": run_page.event,
    "/overview": overview.overview,
    "/accounts": pages.accounts,
    "/account": pages.account,
    "/schedules": pages.schedules,
    "/system": pages.system,
    "/metrics": pages.metrics,
}

# An error goes by the nearest of its classes.
PROBLEMS: dict[type[Exception], tuple[int, str]] = {
    RunNotFound: (404, "No such run"),
    AccountLocked: (423, "This account is locked"),
    SystemClosed: (503, "The system is closed"),
    ActorCrashed: (503, "An actor crashed"),
    CorruptStore: (503, "The store is damaged"),
    StorageError: (503, "The store is not available"),
    ValueError: (400, "That request cannot work"),
}


def build(client: Client, authorize: Authorize, principal: Principal | None = None) -> Guard:
    """The whole ASGI app: pages, actions and static files, behind a `Guard`."""
    compile_templates()
    static = Mount("/static", StaticFiles(directory=Path(__file__).parent / "static"))
    site = Site(client, principal)
    routes = [
        *(Route(path, partial(_show, site, page)) for path, page in PAGES.items()),
        *(
            Route(f"/api/{name}", partial(perform, site, action), methods=["POST"])
            for name, action in ACTIONS.items()
        ),
    ]
    handlers = dict.fromkeys((HTTPException, PerdureError, ValueError), _explain)
    slashed = [
        Route(f"{route.path}/", _drop_slash, methods=list(route.methods or ()))
        for route in routes
        if route.path != "/"
    ]
    app = Starlette(routes=[static, *routes, *slashed], exception_handlers=handlers)
    app.router.redirect_slashes = False  # it builds an address from Host, which a proxy may change
    return Guard(app, authorize, public=static)


async def _show(site: Site, page: Page, request: Request) -> Response:
    """Build a page on a thread, once the store has answered, so that an outage holds no thread."""
    stats = await site.client.aio.stats()
    if page is pages.accounts and not stats.hosted:
        site.purge_watch.begin()
    try:
        return await run_in_threadpool(page, site, request, stats)
    finally:
        site.expire()


async def _drop_slash(request: Request) -> Response:
    """Redirect `/run/` to `/run`, by a relative address."""
    name, query = request.scope["path"].split("/")[-2], request.scope["query_string"]
    return RedirectResponse(f"../{name}?{query.decode('latin-1')}".removesuffix("?"))


async def _explain(request: Request, error: Exception) -> Response:
    """Turn an error into a response with the status that `PROBLEMS` gives it, or else 409."""
    if isinstance(error, HTTPException):
        response = problem(request, error.status_code, error.detail)
        response.headers.update(error.headers or {})
        return response
    known = (PROBLEMS[kind] for kind in type(error).__mro__ if kind in PROBLEMS)
    status, title = next(known, (409, "That cannot be done now"))
    return problem(request, status, title, str(error))
