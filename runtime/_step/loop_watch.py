"""Tells each step of the callbacks, timers and threads that its own code starts on a shared loop.

The loop's scheduling methods are wrapped. Each piece of work belongs to the step whose context
variables it has.
"""

import asyncio
import contextvars
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, cast

from perdure._step.current import branch_scope


class Watcher(Protocol):
    """What a step's session holds, as `branches`, once it wants to be told."""

    loop: asyncio.AbstractEventLoop

    def count_callback(self) -> None: ...

    def count_timer(self, schedule: Callable[..., Any], callback: Callable[..., Any]) -> Any:
        """It must call `schedule` with `callback`, or with a wrapper of that."""

    def count_thread(self, job: "asyncio.Future[Any]") -> None: ...


def _owner(context: contextvars.Context | None) -> Watcher | None:
    session = branch_scope.get() if context is None else context.get(branch_scope)
    return None if session is None else cast(Watcher | None, session.branches)


def watch(loop: asyncio.AbstractEventLoop) -> None:
    """Wrap the loop's methods, once. It is a loop that Perdure or the step itself has made."""
    if "call_soon" in vars(loop):
        return
    call_soon, run_in_executor = loop.call_soon, loop.run_in_executor

    def counted_call_soon(*arguments: Any, context: contextvars.Context | None = None) -> Any:
        handle = call_soon(*arguments, context=context)
        if (owner := _owner(context)) is not None and owner.loop is loop:
            owner.count_callback()
        return handle

    def counted_timer(
        sound: Callable[..., Any],
        when: float,
        callback: Callable[..., Any],
        *arguments: Any,
        context: contextvars.Context | None = None,
    ) -> Any:
        def schedule(action: Callable[..., Any]) -> Any:
            return sound(when, action, *arguments, context=context)

        owner = _owner(context)
        is_ours = owner is not None and owner.loop is loop
        return owner.count_timer(schedule, callback) if owner and is_ours else schedule(callback)

    def counted_run_in_executor(*arguments: Any) -> Any:
        job = run_in_executor(*arguments)
        if (owner := _owner(None)) is not None and owner.loop is loop:
            owner.count_thread(job)
        return job

    vars(loop).update(
        call_soon=counted_call_soon,
        call_at=partial(counted_timer, loop.call_at),
        call_later=partial(counted_timer, loop.call_later),
        run_in_executor=counted_run_in_executor,
    )
