"""Pydantic AI's waits for an external event, as waits for a run's input."""

from collections.abc import Awaitable, Callable
from datetime import timedelta
from typing import cast

from pydantic import JsonValue
from pydantic_ai.durable_exec import ExternalEventError, ExternalEventWaiter
from pydantic_core import to_jsonable_python

from perdure import WaitTimeout, activity, current
from perdure.pydantic_ai._activities import fitted


class InputWaiter(ExternalEventWaiter):
    """A resume token is the name of an input, so `run.send(token, answer)` ends its wait."""

    def __init__(self, agent: str) -> None:
        self._agent = agent

    async def wait(
        self, name: str, *, ask: Callable[[str], Awaitable[JsonValue]], timeout: timedelta | None
    ) -> JsonValue:
        @activity(name=fitted(f"{self._agent}__external_event.{name}"))
        async def hand_out_token() -> tuple[str, JsonValue]:
            token = current().idempotency_key
            return token, await ask(token)

        token, answer = await hand_out_token()
        if answer is not None:
            return answer
        try:
            sent = await current().aio.wait(token, timeout)
        except WaitTimeout:
            raise ExternalEventError(f"no answer came within {timeout}") from None
        return cast(JsonValue, to_jsonable_python(sent, by_alias=True))
