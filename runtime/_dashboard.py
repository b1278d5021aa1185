"""The dashboard, for a host to mount. Its code and its extra load only when it is asked for."""

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from perdure._base import checks as check
from perdure._client.client import Client
from perdure.storage.exports import public

if TYPE_CHECKING:
    from starlette.requests import Request


@public
def dashboard(
    system: Client, *, authorize: "Callable[[Request], object]"
) -> Callable[[Any, Any, Any], Awaitable[None]]:
    """An ASGI app that shows and steers `system`, under any mount prefix. It needs the extra `ui`.

    `authorize(request)`, plain or async, is asked before each request. `True` admits it, a
    Starlette `Response` is sent in its place, and anything else refuses it.
    """
    from perdure._ui.app import build

    return build(check.typed("system", system, Client), check.function("authorize", authorize))
