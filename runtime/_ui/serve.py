"""The dashboard as a server of its own, behind a token."""

import hmac
import ipaddress
import secrets
import socket
from urllib.parse import urlencode

import uvicorn
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

from perdure._client.client import Client
from perdure._ui.app import build
from perdure._ui.render import own_address, problem

DEFAULT_PORT = 8420


def serve(
    client: Client, host: str = "127.0.0.1", port: int = DEFAULT_PORT, token: str | None = None
) -> None:
    """Print the URL, then serve until interrupted. Port 0 takes any free port."""
    token = secrets.token_urlsafe(24) if token is None else token
    if not (token and token.isascii() and token.isprintable() and token == token.strip()):
        raise ValueError("the token must be printable ASCII, not empty, with no space at its ends")
    if not 0 <= port <= 65535:
        raise ValueError(f"the port must be from 0 to 65535, not {port}")
    family, shown = (socket.AF_INET6, f"[{host}]") if ":" in host else (socket.AF_INET, host)
    with socket.create_server((host, port), family=family) as listener:
        # asyncio sets this only on sockets of its own; without it, each page comes 40 ms late.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        address, port = listener.getsockname()[:2]
        names = {"localhost", host.lower()} if ipaddress.ip_address(address).is_loopback else None
        app = build(client, TokenCheck(token, f"perdure-{port}", names))
        # With no access log, the token in the first URL is written nowhere.
        config = uvicorn.Config(
            app, log_config=None, access_log=False, ws="none", timeout_graceful_shutdown=2
        )
        print(f"Dashboard: http://{shown}:{port}/?{urlencode({'token': token})}", flush=True)
        uvicorn.Server(config).run([listener])


class TokenCheck:
    """The `authorize` of `perdure ui`: admits a bearer token, or the cookie that it sets.

    `names` are the host names that it answers to, or None for any.
    """

    def __init__(self, token: str, cookie: str, names: set[str] | None) -> None:
        self._token = token
        self._cookie = cookie
        self._session = hmac.new(token.encode(), cookie.encode(), "sha256").hexdigest()
        self._names = names

    def __call__(self, request: Request) -> Response | bool:
        # A proxy has a name of its own. It can send Via, which browsers let no page set.
        if "via" not in request.headers and not self._is_our_host(request.headers.get("host", "")):
            hint = "open the address that was printed, or have your proxy send a Via header"
            return problem(request, 421, "Unknown host", hint)
        offered = request.query_params.get("token", "").strip()
        if request.method == "GET" and _same(offered, self._token):
            return self._sign_in(request)
        scheme, _, bearer = request.headers.get("authorization", "").partition(" ")
        if scheme.lower() == "bearer" and _same(bearer, self._token):
            return True
        if _same(request.cookies.get(self._cookie, ""), self._session):
            return True
        title = "That token is not right" if offered or bearer else "A token is needed"
        hint = "it is in the address that “perdure ui” printed when it started"
        refusal = problem(request, 401, title, hint)
        refusal.headers["WWW-Authenticate"] = "Bearer"
        return refusal

    def _is_our_host(self, header: str) -> bool:
        """Whether `Host` is an IP address or an allowed name.

        This stops DNS rebinding, in which a site points its own name at the loopback address.
        """
        name = (header[1:].partition("]") if header[:1] == "[" else header.partition(":"))[0]
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return self._names is None or name.lower() in self._names
        return True

    def _sign_in(self, request: Request) -> Response:
        """Go on to the address that was asked for, less the token."""
        response = RedirectResponse(own_address(request), 303)
        response.set_cookie(self._cookie, self._session, httponly=True, samesite="lax")
        return response


def _same(offered: str, secret: str) -> bool:
    """Compare in constant time."""
    return hmac.compare_digest(offered.encode(), secret.encode())
