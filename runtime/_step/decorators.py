"""`@workflow`, `@activity` and `current()`."""

import functools
import threading
from collections.abc import Callable, Coroutine, Iterable
from typing import Any, Concatenate, ParamSpec, Protocol, Self, TypedDict, TypeVar, Unpack, overload

from perdure._base.checks import Duration
from perdure._base.errors import StepMisuse
from perdure._base.ops import Op, Port, drive, drive_async
from perdure._define.functions import (
    ActivityDefinition,
    Call,
    Definition,
    WorkflowDefinition,
    target_of,
)
from perdure._define.policies import Queue, Retry
from perdure._step.activities import Args, Kwargs, call_activity
from perdure._step.activity_context import detached
from perdure._step.calls import ChildOptions
from perdure._step.context import Context
from perdure._step.current import Process, current_context
from perdure.storage.exports import public

P = ParamSpec("P")
R = TypeVar("R")
S = TypeVar("S")
Q = ParamSpec("Q")
R_co = TypeVar("R_co", covariant=True)
Out_co = TypeVar("Out_co", covariant=True)

ONE_ATTEMPT, DEFAULT_RETRY = Retry(attempts=1), Retry()


class Decorated(Protocol[P, R_co, Out_co]):
    """A decorated function, to a type checker. A call gives an `R_co`, and a run an `Out_co`."""

    __name__: str

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R_co: ...

    def bind(self, *args: P.args, **kwargs: P.kwargs) -> Call[Out_co]: ...

    @overload
    def __get__(self, instance: None, owner: type, /) -> Self: ...
    @overload
    def __get__(
        self: "Decorated[Concatenate[S, Q], R, Any]", instance: S, owner: type, /
    ) -> Callable[Q, R]: ...


class Decorator(Protocol):
    """What `@workflow(...)` and `@activity(...)` give."""

    @overload
    def __call__(
        self, fn: Callable[P, Coroutine[Any, Any, R]], /
    ) -> Decorated[P, Coroutine[Any, Any, R], R]: ...
    @overload
    def __call__(self, fn: Callable[P, R], /) -> Decorated[P, R, R]: ...


class WorkflowOptions(TypedDict, total=False):
    """The options of `@workflow`, for type checkers."""

    name: str | None
    aliases: Iterable[str]
    retry: Retry
    timeout: Duration | None
    executor: str
    on_finish: Callable[[Any], Any] | None


class ActivityOptions(TypedDict, total=False):
    """The options of `@activity`, for type checkers."""

    name: str | None
    aliases: Iterable[str]
    retry: Retry
    timeout: Duration | None
    lease: Duration | None
    queue: Queue | None
    executor: str | None
    undo: Callable[..., Any] | None


@overload
def workflow(
    fn: Callable[P, Coroutine[Any, Any, R]], /, **options: Unpack[WorkflowOptions]
) -> Decorated[P, Coroutine[Any, Any, R], R]: ...
@overload
def workflow(fn: Callable[P, R], /, **options: Unpack[WorkflowOptions]) -> Decorated[P, R, R]: ...
@overload
def workflow(**options: Unpack[WorkflowOptions]) -> Decorator: ...
@public
def workflow(
    fn: Any = None,
    /,
    *,
    name: str | None = None,
    aliases: Iterable[str] = (),
    retry: Retry = ONE_ATTEMPT,
    timeout: Duration | None = None,
    executor: str = "processes",
    on_finish: Callable[[Any], Any] | None = None,
) -> Any:
    """Make a function a workflow. It decides, and leaves I/O, time and randomness to activities.

    It is replayed from its journal after a crash or a wait. Start it with
    `system.start(fn.bind(...))`; called from a run, it is a child run. The decorator works bare or
    called, on a plain or async function, but not on a generator.

    Args:
        name: What stored runs know it by. By default it is the function's `__qualname__`.
        aliases: Its earlier names, which stored runs may still use.
        retry: What happens when the function itself raises.
        timeout: A deadline for the whole run, as a `Workflow` has.
        executor: The name of the executor that it runs on, with its activities.
        on_finish: Is called with a `Context` when the run has ended, however it ended.
    """

    def decorate(fn: Callable[..., Any]) -> Any:
        definition = WorkflowDefinition(
            fn,
            name=name,
            aliases=aliases,
            retry=retry,
            timeout=timeout,
            executor=executor,
            on_finish=on_finish,
        )
        return _wrap(definition, _call_workflow)

    return decorate if fn is None else decorate(fn)


@overload
def activity(
    fn: Callable[P, Coroutine[Any, Any, R]], /, **options: Unpack[ActivityOptions]
) -> Decorated[P, Coroutine[Any, Any, R], R]: ...
@overload
def activity(fn: Callable[P, R], /, **options: Unpack[ActivityOptions]) -> Decorated[P, R, R]: ...
@overload
def activity(**options: Unpack[ActivityOptions]) -> Decorator: ...
@public
def activity(
    fn: Any = None,
    /,
    *,
    name: str | None = None,
    aliases: Iterable[str] = (),
    retry: Retry = DEFAULT_RETRY,
    timeout: Duration | None = None,
    lease: Duration | None = None,
    queue: Queue | None = None,
    executor: str | None = None,
    undo: Callable[..., Any] | None = None,
) -> Any:
    """Make a function an activity. Called from a run, it is never repeated once it has returned.

    Each call has its own attempts and idempotency key. Started by itself it is a background job,
    and outside any run it is a plain call. The decorator works bare or called, on a plain or async
    function, but not on a generator.

    Args:
        name: What journals know it by. By default it is the function's `__qualname__`.
        aliases: Its earlier names, which stored runs may still use.
        retry: How often it is tried, and how long the waits between are.
        timeout: The longest that one attempt may take.
        lease: The longest time between its calls of `progress`, after which it counts as lost.
        queue: Limits its calls over all runs.
        executor: Has it run there, as a child run, and not in its caller's worker.
        undo: Is called as `undo(result, *args, **kwargs)` if the run fails or is cancelled.
            `result` is None if none was recorded.
    """

    def decorate(fn: Callable[..., Any]) -> Any:
        definition = ActivityDefinition(
            fn,
            name=name,
            aliases=aliases,
            retry=retry,
            timeout=timeout,
            lease=lease,
            queue=queue,
            executor=executor,
            undo=undo,
        )
        return _wrap(definition, _call_activity)

    return decorate if fn is None else decorate(fn)


@public
def current() -> Context[Any]:
    """The context of the running workflow function, step or activity.

    Outside any run it is a detached one, with a fresh `idempotency_key`.
    """
    return _caller() or detached()


def _caller() -> Context[Any] | None:
    context: Context[Any] | None = current_context.get()
    if (
        context is None
        and Process.is_worker
        and threading.current_thread() is not threading.main_thread()
    ):
        raise StepMisuse(
            "this thread does not know which run it works for, so its calls would go unrecorded; "
            "start it with contextvars.copy_context().run, or use asyncio.to_thread"
        )
    return context


def _call_activity(definition: Any, args: Args, kwargs: Kwargs) -> tuple[Op[Any], Port]:
    caller = current()
    return call_activity(caller, definition, args, kwargs), caller._port


def _call_workflow(definition: Any, args: Args, kwargs: Kwargs) -> tuple[Op[Any], Port]:
    if (caller := _caller()) is None:
        raise StepMisuse(
            f"{definition.name} is a workflow, so it cannot be called outside a run; "
            f"use system.start({definition.qualname}.bind(...)).result()"
        )
    target = target_of(definition.bind(*args, **kwargs), None)
    return caller._calls.call(target, None, ChildOptions()), caller._port


def _wrap(
    definition: Definition, begin: Callable[[Any, Args, Kwargs], tuple[Op[Any], Port]]
) -> Any:
    """A real function, so that it binds as a method, pickles and is inspected as one."""

    def call(*args: Any, **kwargs: Any) -> Any:
        return drive(*begin(definition, args, kwargs))

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await drive_async(*begin(definition, args, kwargs))

    wrapper = functools.update_wrapper(call_async if definition.is_async else call, definition.fn)
    vars(wrapper).update(_definition=definition, bind=definition.bind)
    return wrapper
