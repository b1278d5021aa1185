"""What a step's function is given."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property, partial
from typing import Any, Generic, ParamSpec, TypeVar, cast, overload

from perdure._base import checks as check
from perdure._base.checks import Duration
from perdure._base.errors import NoResult, StepMisuse
from perdure._base.generics import In
from perdure._base.ops import Op, awaitable, blocking, drive, drive_async
from perdure._base.values import encode
from perdure._define.graph import StepNames, StepRef
from perdure._define.workflow import Workflow
from perdure._step.effects import EffectsHandle
from perdure._step.journal import Journal, fingerprint
from perdure._step.kv import AsyncStepKv, StepKv
from perdure._step.session import Session
from perdure.actors.protocol import tasks
from perdure.storage.exports import public
from perdure.storage.schema.events import RunStatus
from perdure.storage.schema.values import ErrorInfo, Value

T = TypeVar("T")
D = TypeVar("D")
P = ParamSpec("P")

NO_DEFAULT: Any = object()


@public
@dataclass(frozen=True)
class Outcome:
    """How a run ended, as its clean-up steps see it."""

    status: RunStatus
    result: Any
    reason: str | None
    step: str | None
    error: ErrorInfo | None


class _StepCalls:
    def __init__(self, session: Session, names: StepNames) -> None:
        self._port = session
        self._task = session.task
        self._names = names

    @cached_property
    def _journal(self) -> Journal:
        return Journal(self._port)

    def _result(self, step: StepRef, default: Any = NO_DEFAULT) -> Op[Any]:
        try:
            name = self._names.of(step)
        except LookupError as error:
            raise StepMisuse(f"in workflow {self._task.workflow!r}, {error}") from None
        results = self._task.results
        value = results[name] if name in results else (yield tasks.ReadResult(name))
        if value is False:
            raise StepMisuse(
                f"no step {name!r} comes before {self._task.step!r}; add it to `after`"
            )
        if value is not None:
            return (yield from self._port.load(value))
        if default is NO_DEFAULT:
            raise NoResult(f"step {name!r} was skipped or did not complete; pass default=...")
        return default

    def _wait(self, name: str, timeout: Duration | None = None) -> Op[Any]:
        """The next input sent under `name`. Until there is one, the step holds no worker.

        When it comes, the step runs again from the top. After `timeout` this raises `WaitTimeout`.
        """
        return self._journal.wait(name, timeout)

    def _sleep(self, duration: Duration, *, name: str | None = None) -> Op[None]:
        """A durable pause that holds no worker. After it, the step runs again from the top.

        With a negative `duration`, the step goes straight on.
        """
        return self._journal.sleep(duration, name)

    def _once(self, name: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Op[Any]:
        """Call `fn` and commit its result. Later executions of this round get that result back."""
        return self._journal.once(name, partial(check.function("fn", fn), *args, **kwargs))


class AsyncContext(_StepCalls):
    """The calls of a `Context` that can block, as awaitables."""

    wait = awaitable(_StepCalls._wait)
    sleep = awaitable(_StepCalls._sleep)
    once = awaitable(_StepCalls._once)

    @property
    def kv(self) -> AsyncStepKv:
        return AsyncStepKv(self._port)

    @overload
    async def result(self, step: Callable[[Any], Awaitable[T]]) -> T: ...
    @overload
    async def result(self, step: Callable[[Any, Any], Awaitable[T]]) -> list[T]: ...
    @overload
    async def result(self, step: Callable[[Any], T]) -> T: ...
    @overload
    async def result(self, step: Callable[[Any, Any], T]) -> list[T]: ...
    @overload
    async def result(self, step: Callable[[Any], Awaitable[T]], default: D) -> T | D: ...
    @overload
    async def result(self, step: Callable[[Any], T], default: D) -> T | D: ...
    @overload
    async def result(self, step: str) -> Any: ...
    @overload
    async def result(self, step: StepRef, default: Any) -> Any: ...
    async def result(self, step: StepRef, default: Any = NO_DEFAULT) -> Any:
        """An earlier step's result. If it has none, `default`, or else `NoResult` is raised."""
        return await drive_async(self._result(step, default), self._port)

    @overload
    async def call(
        self, wf: Workflow[D, T], input: D | None = None, *, name: str | None = None
    ) -> T: ...
    @overload
    async def call(self, wf: str, input: Any = None, *, name: str | None = None) -> Any: ...
    async def call(
        self, wf: Workflow[Any, Any] | str, input: Any = None, *, name: str | None = None
    ) -> Any:
        """Start a child run and give its result. Meanwhile the step holds no worker."""
        return await drive_async(self._journal.call(wf, input, name), self._port)


@public
class Context(_StepCalls, Generic[In]):
    """A step's window on its run. It is good only until the step returns."""

    wait = blocking(_StepCalls._wait)
    sleep = blocking(_StepCalls._sleep)

    @cached_property
    def input(self) -> In:
        return cast(In, self._load(self._task.input))

    @cached_property
    def state(self) -> Any:
        """What the last round gave to `Continue`; at first, None."""
        return self._load(self._task.state)

    @cached_property
    def outcome(self) -> Outcome | None:
        """How the run ended. Only `undo` and `on_finish` have one."""
        if (ended := self._task.outcome) is None:
            return None
        return Outcome(
            ended.status, self._load(ended.result), ended.reason, ended.step, ended.error
        )

    @property
    def run_id(self) -> str:
        return self._task.run_id

    @property
    def step(self) -> str:
        return self._task.step

    @property
    def account(self) -> str | None:
        return self._task.account

    @property
    def attempt(self) -> int:
        """Counts from 1."""
        return self._task.attempt

    @property
    def round(self) -> int:
        """Counts from 0."""
        return self._task.round

    @property
    def scheduled_at(self) -> datetime | None:
        at = self._task.scheduled_at
        return None if at is None else datetime.fromtimestamp(at, UTC)

    @property
    def idempotency_key(self) -> str:
        """The same over retries and restarts; differs by run, step, item, round and undo."""
        return fingerprint(self._task)

    @property
    def cancelled(self) -> bool:
        """Whether this execution's outcome will be dropped, so that it may as well stop."""
        return self._port.cancelled

    @property
    def effects(self) -> EffectsHandle:
        return EffectsHandle(self._port.open_ledger())

    @property
    def kv(self) -> StepKv:
        return StepKv(self._port)

    @cached_property
    def aio(self) -> AsyncContext:
        twin = AsyncContext(self._port, self._names)
        twin._journal = self._journal
        return twin

    @overload
    def result(self, step: Callable[[Any], Awaitable[T]]) -> T: ...
    @overload
    def result(self, step: Callable[[Any, Any], Awaitable[T]]) -> list[T]: ...
    @overload
    def result(self, step: Callable[[Any], T]) -> T: ...
    @overload
    def result(self, step: Callable[[Any, Any], T]) -> list[T]: ...
    @overload
    def result(self, step: Callable[[Any], Awaitable[T]], default: D) -> T | D: ...
    @overload
    def result(self, step: Callable[[Any], T], default: D) -> T | D: ...
    @overload
    def result(self, step: str) -> Any: ...
    @overload
    def result(self, step: StepRef, default: Any) -> Any: ...
    def result(self, step: StepRef, default: Any = NO_DEFAULT) -> Any:
        """An earlier step's result. If it has none, `default`, or else `NoResult` is raised."""
        return drive(self._result(step, default), self._port)

    def once(self, name: str, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `fn` and commit its result. Later executions of this round get that result back."""
        return cast(T, drive(self._once(name, fn, *args, **kwargs), self._port))

    @overload
    def call(self, wf: Workflow[D, T], input: D | None = None, *, name: str | None = None) -> T: ...
    @overload
    def call(self, wf: str, input: Any = None, *, name: str | None = None) -> Any: ...
    def call(
        self, wf: Workflow[Any, Any] | str, input: Any = None, *, name: str | None = None
    ) -> Any:
        """Start a child run and give its result. Meanwhile the step holds no worker."""
        return drive(self._journal.call(wf, input, name), self._port)

    def spawn(self, wf: Workflow[T, Any] | str, input: T | None = None) -> str:
        """Start a run in the same commit as this step's outcome, and give its id."""
        return self._journal.spawn(wf, input)

    def progress(
        self, done: float | None = None, total: float | None = None, note: str | None = None
    ) -> None:
        """Show how far the step is, and renew its lease."""
        note = None if note is None else check.text("note", note)
        done, total = _amount("done", done), _amount("total", total)
        self._port.send(tasks.Progressed(self._task.token, done, total, note))

    def emit(self, value: Any) -> None:
        """Add `value` to the run's live output. A step that runs again emits again."""
        self._port.send(tasks.Emitted(self._task.token, encode("the emitted value", value)))

    def _load(self, value: Value | None) -> Any:
        return None if value is None else drive(self._port.load(value), self._port)


def _amount(what: str, value: float | None) -> int | float | None:
    if isinstance(value, int):
        return check.integer(what, value, 0)
    return None if value is None else check.number(what, value)
