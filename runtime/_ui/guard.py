"""Access control: refuses cross-site writes, calls `authorize`, and adds security headers."""

import inspect
from collections.abc import Callable
from typing import TypeAlias

from starlette.concurrency import run_in_threadpool
from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from perdure._ui.origins import is_cross_site
from perdure._ui.render import problem

Authorize: TypeAlias = Callable[[Request], object]

CROSS_SITE = "another site cannot make changes here; a proxy must pass on the name in Host"

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
}


class Guard:
    """ASGI middleware that checks every request but those for the route `public`.

    It wraps the app from outside, so that `authorize` sees the request as the host left it.
    """

    def __init__(self, app: ASGIApp, authorize: Authorize, *, public: BaseRoute) -> None:
        self._app = app
        self._authorize = authorize
        self._public = public

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        is_public = self._public.matches(scope)[0] is Match.FULL
        # What a purge has erased must not live on in a browser's cache.
        headers = HEADERS | {"Cache-Control": "no-cache" if is_public else "no-store"}

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(headers)
            await send(message)

        refusal = None if is_public else await self._refusal(Request(scope))
        await (refusal or self._app)(scope, receive, send_with_headers)

    async def _refusal(self, request: Request) -> Response | None:
        """The response that refuses the request, or None if it is allowed."""
        if request.method not in ("GET", "HEAD") and is_cross_site(request.headers):
            return problem(request, 403, "Refused", CROSS_SITE)
        answer = await run_in_threadpool(self._authorize, request)  # a plain check may block
        if inspect.isawaitable(answer):
            answer = await answer
        if isinstance(answer, Response):
            return answer
        if answer is True:
            return None
        return problem(request, 403, "Not allowed", "sign in as someone who may use the dashboard")
