"""Runs each of an agent's operations, such as a model request or a tool call, as an activity."""

import contextvars
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from functools import partial
from hashlib import blake2b
from typing import Any, Literal, TypeAlias

from pydantic_ai import RunContext, ToolsetTool, UserError
from pydantic_ai.durable_exec import (
    NON_RETRYABLE_ERRORS,
    DurableOperationId,
    JournalCallableOperationBackend,
    RoleBasedOperationConfig,
    record_durable_unit,
)

from perdure import Retry, activity, current
from perdure.pydantic_ai._callbacks import outlasting_its_threads

Options: TypeAlias = Mapping[str, Any]

METADATA_KEY = "perdure"
# An `executor` or an `undo` would need the arguments stored, and those hold the live agent.
OPTIONS = "retry", "timeout", "lease", "queue"
LONGEST_NAME = 128  # bytes
LIVE_EVENTS = "pydantic_ai.unit_bodies_run_here"


def checked(what: str, options: object) -> Options:
    """Raise now for options that `@activity` would refuse in the middle of a run."""
    if not isinstance(options, Mapping):
        raise TypeError(f"{what} must be a dict of options, not {type(options).__name__}")
    if unknown := [name for name in options if name not in OPTIONS]:
        raise ValueError(f"{what} takes {', '.join(OPTIONS)}, but not {unknown[0]!r}")
    activity(**options)(checked)
    return dict(options)


def fitted(name: str) -> str:
    """The name, or if that is too long for an activity, its beginning and a digest."""
    if len(encoded := name.encode()) <= LONGEST_NAME:
        return name
    ending = f"~{blake2b(encoded, digest_size=8).hexdigest()}"
    return encoded[: LONGEST_NAME - len(ending)].decode(errors="ignore") + ending


class Activities(JournalCallableOperationBackend[Options]):
    """Pydantic AI names each operation and encodes its result. This records it."""

    def __init__(
        self, agent: str, default_model_id: str | None, model: Options, tool: Options
    ) -> None:
        config = RoleBasedOperationConfig[Options](
            model=model, event={}, capability={}, tool=tool, resolve_tool=partial(_of_tool, tool)
        )
        super().__init__(agent_name=agent, default_model_id=default_model_id, config=config)

    def execution_attempt(self) -> int:
        return current().attempt

    async def execute(
        self,
        *,
        operation_id: DurableOperationId,
        name: str,
        body: Callable[[], Awaitable[object]],
        cache_key: tuple[object, ...],
        config: Options,
    ) -> object:
        executed = False

        async def operation(*place: object) -> object:
            nonlocal executed
            executed = True
            async with outlasting_its_threads():
                return await _with_events_held_back(body)

        retry = config.get("retry", Retry())
        retry = replace(retry, give_up_on=(*retry.give_up_on, *NON_RETRYABLE_ERRORS))
        options: dict[str, Any] = {**config, "name": fitted(name), "retry": retry}
        try:
            return await activity(**options)(operation)(*_place(cache_key))
        finally:
            record_durable_unit(executed=executed)


def _place(inputs: tuple[object, ...]) -> tuple[object, ...]:
    """Tells a call from those beside it, as its arguments. It is stored, so it must never change.

    The messages would not do, since each replay stamps them with a new time.
    """
    for run in inputs:
        if isinstance(run, RunContext):
            prompt = run.prompt if isinstance(run.prompt, str) else None
            return prompt, run.run_step, run.tool_call_id
    return ()


async def _with_events_held_back(body: Callable[[], Awaitable[object]]) -> object:
    """Have what `body` gives to `ctx.emit` reach the agent with its result, as on a replay.

    Were it to come sooner, a listener's calls would be recorded before the result that a replay
    needs in order to make them. Pydantic AI has only this variable for that, and keeps it private.
    """
    for variable in contextvars.copy_context():
        if variable.name == LIVE_EVENTS:
            token = variable.set(None)
            try:
                return await body()
            finally:
                variable.reset(token)
    return await body()


def _of_tool(
    defaults: Options, operation_id: DurableOperationId, tool: object, name: str
) -> Options | Literal[False]:
    metadata = tool.tool_def.metadata if isinstance(tool, ToolsetTool) else None
    if (own := (metadata or {}).get(METADATA_KEY)) is None:
        return defaults
    if own is False:
        return False
    try:
        return {**defaults, **checked(f"the {METADATA_KEY!r} metadata of tool {name!r}", own)}
    except (TypeError, ValueError) as error:
        raise UserError(str(error)) from error
