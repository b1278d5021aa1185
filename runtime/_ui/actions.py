"""The changes that the dashboard can make. Each is a JSON body, so nothing is ever unpickled."""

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
    async def apply(self, client: Client) -> Answer:
        raise NotImplementedError


class Pause(Action):
    run: str

    async def apply(self, client: Client) -> None:
        await (await client.aio.run(self.run)).aio.pause()


class Resume(Action):
    run: str

    async def apply(self, client: Client) -> None:
        await (await client.aio.run(self.run)).aio.resume()


class Cancel(Action):
    run: str
    reason: str = ""
    kill: bool = False

    async def apply(self, client: Client) -> Answer:
        run = await client.aio.run(self.run)
        return {"cancelled": await run.aio.cancel(self.reason, kill=self.kill)}


class Send(Action):
    run: str
    name: str
    value: Any = None
    id: str | None = None
    step: str | None = None

    async def apply(self, client: Client) -> None:
        run = await client.aio.run(self.run)
        await run.aio.send(self.name, self.value, id=self.id, step=self.step)


class Retry(Action):
    run: str
    from_step: str | None = None
    id: str | None = None

    async def apply(self, client: Client) -> Answer:
        run = await client.aio.run(self.run)
        return {"run": (await run.aio.retry(self.from_step, id=self.id)).id}


class Lock(Action):
    account: str
    note: str = ""
    holder: str = OPERATOR

    async def apply(self, client: Client) -> None:
        await client.aio.gates.take(self.account, self.holder, self.note)


class Release(Action):
    account: str
    holder: str = OPERATOR

    async def apply(self, client: Client) -> Answer:
        return {"released": await client.aio.gates.release(self.account, self.holder)}


class Purge(Action):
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
    schedule: str

    async def apply(self, client: Client) -> None:
        await client.aio.unschedule(self.schedule)


ACTIONS = {action.__name__.lower(): action for action in Action.__subclasses__()}


async def perform(client: Client, action: type[Action], request: Request) -> Response:
    body = await _read(request)
    try:
        asked = msgspec.convert(
            json.loads(body, parse_float=_finite, parse_constant=_finite), action
        )
    except (ValueError, msgspec.ValidationError, RecursionError) as error:
        raise ValueError(f"the body is not the JSON that this action takes: {error}") from None
    return JSONResponse(await asked.apply(client) or {})


async def _read(request: Request) -> bytearray:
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
