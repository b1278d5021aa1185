"""What the routes under `/api/` have in common. Bodies are JSON, so nothing is unpickled."""

import json
import math
from typing import NamedTuple

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from perdure._ui.site import Site

LARGEST_BODY = 2**20


class Outcome(NamedTuple):
    """What an action did, in words and as the route's answer."""

    message: str
    answer: dict[str, object] | None = None
    is_repeat: bool = False  # an earlier request had done it, so this one did nothing


class Action(msgspec.Struct, forbid_unknown_fields=True):
    """The body of one `POST /api/<name>`. A subclass's name, in snake case, is its route."""

    async def apply(self, site: Site, request: Request) -> Outcome:
        raise NotImplementedError


async def perform(site: Site, action: type[Action], request: Request) -> Response:
    """Parse the request's body as `action`, and apply it."""
    body = await _read(request)
    if "check" in request.query_params:  # `authorize` has let it through, which is all it asks
        return JSONResponse({})
    try:
        asked = msgspec.convert(
            json.loads(body, parse_float=_finite, parse_constant=_finite), action
        )
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise ValueError(f"the body is not the JSON that this action takes: {error}") from None
    message, answer, is_repeat = await asked.apply(site, request)
    explanation = {"message": message, "repeat": is_repeat}
    return JSONResponse((answer or {}) | (explanation if "explain" in request.query_params else {}))


async def _read(request: Request) -> bytearray:
    """The request's body, which must be JSON and no larger than `LARGEST_BODY`."""
    # No form can send this type, which is a second guard against cross-site writes.
    kind = request.headers.get("content-type", "").partition(";")[0]
    if kind.strip().lower() != "application/json":
        raise HTTPException(415, "send JSON, with the Content-Type application/json")
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > LARGEST_BODY:
            raise HTTPException(413, f"the body is over the limit of {LARGEST_BODY} bytes")
    return body


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return number
