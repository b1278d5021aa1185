"""The transport of a handle that knows only its run's id, as one from `start(within=...)` does."""

from typing import Any

from msgspec.structs import replace

from perdure._client.transport import Transport
from perdure._client.within import Inbox, Insert
from perdure.actors.protocol.calls import BY_ID, Call, Reply, RunRef
from perdure.actors.protocol.queries import FindRun
from perdure.storage.schema.records import RunRecord


class ById(Transport):
    """Looks the run up before each call about it."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def submit(self, call: Call[Any], reply: Reply) -> None:
        self._transport.submit(call, reply)

    def close(self, timeout: float) -> None:
        self._transport.close(timeout)

    def inbox(self) -> Inbox:
        return self._transport.inbox()

    def perform(self, call: Call[Any] | Insert, /) -> Any:
        if (find := _lookup_for(call)) is not None:
            call = _with_number(call, self._transport.perform(find))
        return self._transport.perform(call)

    async def perform_async(self, call: Call[Any] | Insert, /) -> Any:
        if (find := _lookup_for(call)) is not None:
            call = _with_number(call, await self._transport.perform_async(find))
        return await self._transport.perform_async(call)


def _lookup_for(call: object) -> FindRun | None:
    run = getattr(call, "run", None)
    if isinstance(run, RunRef) and run.number == BY_ID:
        return FindRun(run.id, None, True)
    return None


def _with_number(call: Any, record: RunRecord) -> Any:
    return replace(call, run=RunRef(record.number, record.id))
