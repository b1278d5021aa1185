"""The routes under `/api/`, which make changes. Bodies are JSON, so nothing is unpickled."""

import json
import math
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from perdure._client.client import Client

LARGEST_BODY = 2**20
OPERATOR = "dashboard"  # the holder of its gates, and the principal of its purges

Answer = dict[str, object] | None


class Action(msgspec.Struct, forbid_unknown_fields=True):
    """The body of one `POST /api/<name>`. A subclass's name, in lower case, is its route."""

    async def apply(self, client: Client) -> Answer:
        """Make the change, and give the JSON to answer with, if any."""
        raise NotImplementedError


class Pause(Action):
    """Pause a run."""

    run: str

    async def apply(self, client: Client) -> None:
        await (await client.aio.run(self.run)).aio.pause()


class Resume(Action):
    """Resume a paused or blocked run."""

    run: str

    async def apply(self, client: Client) -> None:
        await (await client.aio.run(self.run)).aio.resume()


class Cancel(Action):
    """Cancel a run."""

    run: str
    reason: str = ""
    kill: bool = False

    async def apply(self, client: Client) -> Answer:
        run = await client.aio.run(self.run)
        return {"cancelled": await run.aio.cancel(self.reason, kill=self.kill)}


class Send(Action):
    """Send input to a run."""

    run: str
    name: str
    value: Any = None
    id: str | None = None
    step: str | None = None

    async def apply(self, client: Client) -> None:
        run = await client.aio.run(self.run)
        await run.aio.send(self.name, self.value, id=self.id, step=self.step)


class Retry(Action):
    """Start a new run that redoes what a closed one did not complete."""

    run: str
    from_step: str | None = None
    id: str | None = None

    async def apply(self, client: Client) -> Answer:
        run = await client.aio.run(self.run)
        return {"run": (await run.aio.retry(self.from_step, id=self.id)).id}


class Lock(Action):
    """Take a hold on an account's gate."""

    account: str
    note: str = ""
    holder: str = OPERATOR

    async def apply(self, client: Client) -> None:
        await client.aio.gates.take(self.account, self.holder, self.note)


class Release(Action):
    """Release a hold on an account's gate."""

    account: str
    holder: str = OPERATOR

    async def apply(self, client: Client) -> Answer:
        return {"released": await client.aio.gates.release(self.account, self.holder)}


class Purge(Action):
    """Queue the purge of an account. `confirm` must repeat its name."""

    account: str
    confirm: str
    reason: str = ""
    compact: bool = False

    async def apply(self, client: Client) -> Answer:
        if self.confirm != self.account:
            raise ValueError("the two names differ; type the account's name again to confirm")
        job = await client.aio.purge(
            self.account, reason=self.reason, principal=OPERATOR, compact=self.compact
        )
        return {"job": job.id}


class Unschedule(Action):
    """Remove a schedule."""

    schedule: str

    async def apply(self, client: Client) -> None:
        await client.aio.unschedule(self.schedule)


ACTIONS = {action.__name__.lower(): action for action in Action.__subclasses__()}


async def perform(client: Client, action: type[Action], request: Request) -> Response:
    """Parse the request's body as `action`, and apply it."""
    body = await _read(request)
    try:
        asked = msgspec.convert(
            json.loads(body, parse_float=_finite, parse_constant=_finite), action
        )
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise ValueError(f"the body is not the JSON that this action takes: {error}") from None
    return JSONResponse(await asked.apply(client) or {})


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
