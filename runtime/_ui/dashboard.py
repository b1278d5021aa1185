"""The dashboard, for a host to mount. Its code and its extra load only when it is asked for."""

from collections.abc import Awaitable, Callable
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from perdure._base import checks as check
from perdure._client.client import Client
from perdure.storage.exports import public

if TYPE_CHECKING:
    from starlette.requests import Request

UI_PACKAGES = ("jinja2", "starlette", "uvicorn")


@public
def dashboard(
    system: Client,
    *,
    authorize: "Callable[[Request], object]",
    principal: "Callable[[Request], str | Awaitable[str]] | None" = None,
) -> Callable[[Any, Any, Any], Awaitable[None]]:
    """An ASGI app that shows and controls `system`, under any prefix. It needs the extra `ui`.

    `authorize(request)`, plain or async, is asked before each request. `True` admits it, a
    Starlette `Response` is sent in its place, and anything else refuses it.
    `principal(request)`, plain or async, gives the name that a purge's audit record keeps.
    """
    if missing := [name for name in UI_PACKAGES if find_spec(name) is None]:
        raise ModuleNotFoundError(
            f"the dashboard needs {', '.join(missing)}; install Perdure with its extra 'ui'",
            name=missing[0],
        )
    from perdure._ui.app import build

    return build(
        check.typed("system", system, Client),
        check.function("authorize", authorize),
        None if principal is None else check.function("principal", principal),
    )
