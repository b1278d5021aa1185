"""The capability that makes an agent durable."""

from collections.abc import AsyncIterable, Mapping
from dataclasses import dataclass
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

from pydantic_ai import Agent, AgentRunResult, AgentStreamEvent, RunContext
from pydantic_ai.agent import EventStreamHandler
from pydantic_ai.capabilities import WrapRunHandler
from pydantic_ai.durable_exec import (
    BaseDurabilityCapability,
    DurabilityEngineSpec,
    conversation_id_from_run_id,
    replay_scope,
)
from pydantic_ai.models import Model
from pydantic_ai.tools import AgentDepsT

from perdure import Context, current
from perdure.pydantic_ai._activities import METADATA_KEY, Activities, checked
from perdure.pydantic_ai._callbacks import CallbackExecutor
from perdure.pydantic_ai._inputs import InputWaiter

# Numbers the agent runs of each execution of a workflow function.
_runs: "WeakKeyDictionary[Context[Any], count[int]]" = WeakKeyDictionary()


@dataclass(init=False, kw_only=True)
class PerdureDurability(BaseDurabilityCapability[AgentDepsT]):
    """A capability that makes each of an agent's model requests and tool calls an activity.

    It acts in a workflow function or a graph's step. Anywhere else the agent runs as it would
    without it. A tool with `metadata={"perdure": False}` runs as workflow code, so it may wait for
    input or call children.

    Args:
        models: Further models that a run may choose, by id.
        event_stream_handler: Is given the agent's events, inside activities.
        name: Begins the names of the activities. By default it is the agent's.
        emit_events: Adds the agent's events to `run.stream()`. The model must be able to stream.
        model_options: The `retry`, `timeout`, `lease` and `queue` of each model request.
        tool_options: The same for each tool call. A tool's `metadata={"perdure": {...}}` wins.
    """

    engine_spec = DurabilityEngineSpec(
        engine_name="Perdure",
        durable_unit_noun="activity",
        durable_unit_plural="activities",
        durable_container_noun="workflow",
        toolset_lifecycles={
            "function": "enter-always",
            "mcp": "enter-in-durable-unit",  # so that a replay connects to nothing
            "dynamic": "enter-never",
        },
        unsupported_runtime_toolset_kinds=frozenset({"function", "mcp", "dynamic"}),
        tool_config_key=METADATA_KEY,
    )
    # Otherwise the tools that a capability adds by wrapping the toolset would go unrecorded.
    _records_wrapper_toolset_leaves = True

    def __init__(
        self,
        *,
        models: Mapping[str, Model] | None = None,
        event_stream_handler: EventStreamHandler[AgentDepsT] | None = None,
        name: str | None = None,
        emit_events: bool = False,
        model_options: Mapping[str, Any] | None = None,
        tool_options: Mapping[str, Any] | None = None,
    ) -> None:
        handler = _emitting(event_stream_handler) if emit_events else event_stream_handler
        super().__init__(models=models, event_stream_handler=handler, name=name)
        self._model_options = checked("model_options", model_options or {})
        self._tool_options = checked("tool_options", tool_options or {})

    @property
    def in_durable_context(self) -> bool:
        return current().can_suspend

    def get_durable_operation_backend(self) -> Activities:
        return Activities(self.name, self.default_model_id, self._model_options, self._tool_options)

    def external_event_waiter(self) -> InputWaiter:
        return InputWaiter(self.name)

    async def durable_sleep(self, seconds: float) -> None:
        await current().aio.sleep(seconds)

    def get_default_run_id(self) -> str | None:
        if not (context := current()).can_suspend:
            return None
        return f"{context.idempotency_key}-{next(_runs.setdefault(context, count(1)))}"

    def get_default_conversation_id(self, run_id: str) -> str | None:
        return conversation_id_from_run_id(run_id) if self.in_durable_context else None

    async def wrap_run(
        self, ctx: RunContext[AgentDepsT], *, handler: WrapRunHandler
    ) -> AgentRunResult[Any]:
        if not self.in_durable_context:
            return await super().wrap_run(ctx, handler=handler)
        with replay_scope(), Agent.using_thread_executor(CallbackExecutor()):
            return await super().wrap_run(ctx, handler=handler)

    async def _patched(self, patch_id: str) -> bool:
        """Pydantic AI asks this where a release of its own has changed the calls of a run."""
        return current().patched(f"pydantic_ai:{patch_id}")


def _emitting(handler: EventStreamHandler[Any] | None) -> EventStreamHandler[Any]:
    """A handler that emits each event, and passes it on to `handler`."""

    async def emitted(events: AsyncIterable[AgentStreamEvent]) -> AsyncIterable[AgentStreamEvent]:
        async for event in events:
            current().emit(event)
            yield event

    async def handle(ctx: RunContext[Any], events: AsyncIterable[AgentStreamEvent]) -> None:
        stream = emitted(events)
        if handler is not None:
            await handler(ctx, stream)
        async for _ in stream:  # those that it has not read
            pass

    return handle
