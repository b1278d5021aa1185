"""What a step's function is given."""

from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property, partial
from typing import Any, Generic, ParamSpec, TypedDict, TypeVar, Unpack, cast, overload

from perdure._base import checks as check
from perdure._base.caching import unlocked_cached_property
from perdure._base.checks import Duration
from perdure._base.errors import NoResult, StepMisuse
from perdure._base.generics import In
from perdure._base.ops import Op, awaitable, blocking, drive, drive_async
from perdure._base.values import encode
from perdure._define.functions import Call, TakesInput, TakesNothing, Target, target_of
from perdure._define.graph import StepNames, StepRef
from perdure._define.workflow import Workflow
from perdure._step.calls import ChildOptions, DurableCalls
from perdure._step.current import inside_once
from perdure._step.effects import EffectsHandle, Ledger
from perdure._step.journal import Journal
from perdure._step.kv import AsyncStepKv, StepKv
from perdure._step.program import Program
from perdure._step.replica import fingerprint
from perdure._step.session import Session
from perdure.actors.protocol import tasks
from perdure.actors.protocol.errors import TooManyTags
from perdure.storage.exports import public
from perdure.storage.schema.events import RunStatus
from perdure.storage.schema.values import ErrorInfo, Value

T = TypeVar("T")
D = TypeVar("D")
P = ParamSpec("P")

NO_DEFAULT: Any = object()


class CallOptions(TypedDict, total=False):
    """The options of `ctx.call`, for type checkers."""

    name: str | None
    priority: int | None
    serial_key: str | None
    tags: Mapping[str, str] | None


class SpawnOptions(TypedDict, total=False):
    """The options of `ctx.spawn`, for type checkers."""

    id: str | None
    priority: int | None
    serial_key: str | None
    delay: Duration | None
    tags: Mapping[str, str] | None


@public
@dataclass(frozen=True)
class Outcome:
    """How a run ended, as its clean-up steps see it.

    Attributes:
        step: The step that failed it, if one did.
        error: The error that failed it, if one did.
    """

    status: RunStatus
    result: Any
    reason: str | None
    step: str | None
    error: ErrorInfo | None


class _StepCalls:
    """The calls that a `Context` and its `aio` share."""

    def __init__(self, session: Session, names: StepNames) -> None:
        self._first_session = session
        self._task = session.task
        self._names = names

    @cached_property
    def _port(self) -> Journal:
        return Journal(self._first_session)

    @cached_property
    def _calls(self) -> DurableCalls:
        return DurableCalls(self._port)

    @property
    def _is_replayed(self) -> bool:
        """Whether this is a workflow function's own context, and not a step's or an activity's."""
        return self._port.replayed

    def _ledger(self, what: str) -> Ledger:
        if self._port.replayed:
            raise StepMisuse(
                f"a workflow function is replayed, so it cannot use {what}; do that in an activity"
            )
        return self._port.session.open_ledger()

    def _name_of(self, step: StepRef) -> str:
        try:
            return self._names.of(step)
        except LookupError as error:
            raise StepMisuse(f"in workflow {self._task.workflow!r}, {error}") from None

    def _result(self, step: StepRef, default: Any = NO_DEFAULT) -> Op[Any]:
        name, results = self._name_of(step), self._task.results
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
        """The next input sent under `name`. Until there is one, the code is suspended.

        Input that is sent early is kept, in order. Each input goes to one wait, which sees the same
        value, or the same timeout, on every re-run. After `timeout` this raises `WaitTimeout`; one
        of 0 or less polls.
        """
        return self._calls.wait(name, timeout)

    def _wait_any(
        self, names: Iterable[str], timeout: Duration | None = None
    ) -> Op[tuple[str, Any]]:
        """The name and the value of the earliest input under any of `names`. It takes only that."""
        return self._calls.wait_any(names, timeout)

    def _now(self) -> Op[datetime]:
        """The time, in UTC. It is recorded, so it is the same on every replay."""
        return self._calls.now()

    def _patched(self, name: str) -> Op[bool]:
        """True, unless the run had already passed this point under code that lacked this call."""
        return self._calls.patched(name)

    def _tag(self, /, **tags: str) -> Op[None]:
        """Give the run these tags, or new values for them.

        A workflow function does so at the call. A step or an activity does so with its outcome.
        """
        if (checked := check.tags(tags)) is None:
            return
        if self._is_replayed:
            yield from self._calls.tag(checked)
            return
        ledger = self._ledger("tag")
        ledger.check_open("ctx.tag")
        present = (yield tasks.ReadTags()) or {}
        TooManyTags.check(present | ledger.tags | checked)
        ledger.tags |= checked

    def _sleep(self, duration: Duration | datetime, *, name: str | None = None) -> Op[None]:
        """A durable pause, for which the code is suspended. A restart does not change its end.

        `duration` may be an aware time to sleep until. If that has passed, or the duration is
        negative, the code goes straight on. The pause does not count against a step's `timeout`.
        """
        return self._calls.sleep(duration, name)

    def _once(self, name: str, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Op[Any]:
        """Call `fn` and commit its result. Later executions of this round get that result back."""
        return self._calls.once(name, partial(check.function("fn", fn), *args, **kwargs))


class AsyncContext(_StepCalls):
    """The calls of a `Context` that can block, as awaitables."""

    def __init__(self, context: _StepCalls) -> None:
        super().__init__(context._first_session, context._names)
        self._context = context
        self._port = context._port

    @cached_property
    def _calls(self) -> DurableCalls:
        return self._context._calls

    def _now(self) -> Op[datetime]:
        """The time, in UTC. It is recorded, so it is the same on every replay."""
        return self._context._now()

    def _tag(self, /, **tags: str) -> Op[None]:
        """Give the run these tags, or new values for them."""
        return self._context._tag(**tags)

    wait = awaitable(_StepCalls._wait)
    wait_any = awaitable(_StepCalls._wait_any)
    now = awaitable(_now)
    tag = awaitable(_tag)
    sleep = awaitable(_StepCalls._sleep)
    once = awaitable(_StepCalls._once)

    @property
    def kv(self) -> AsyncStepKv:
        return AsyncStepKv(self._port, self._context._ledger("kv"))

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
        self, wf: Call[T] | TakesNothing[T], input: None = None, **options: Unpack[CallOptions]
    ) -> T: ...
    @overload
    async def call(self, wf: TakesInput[D, T], input: D, **options: Unpack[CallOptions]) -> T: ...
    @overload
    async def call(
        self, wf: Workflow[D, T], input: D | None = None, **options: Unpack[CallOptions]
    ) -> T: ...
    @overload
    async def call(self, wf: str, input: Any = None, **options: Unpack[CallOptions]) -> Any: ...
    async def call(
        self,
        wf: Any,
        input: Any = None,
        *,
        name: str | None = None,
        priority: int | None = None,
        serial_key: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> Any:
        """Start a child run and give its result. Meanwhile the step holds no worker."""
        options = ChildOptions(priority, serial_key, tags=tags)
        op = self._calls.call(target_of(wf, input), name, options)
        return await drive_async(op, self._port)


@public
class Context(_StepCalls, Generic[In]):
    """What running code knows of its run, and its durable calls. `Context[In]` types its input.

    A step gets it as `ctx`, and any code from `current()`. It is good only until that code returns.

    `wait`, `sleep` and `call` suspend the code, which then holds no worker and later runs again
    from the top. They do so with a `BaseException`. The code stays suspended even if it catches
    that, or a task group wraps it with other errors.
    """

    _call_key: str | None = None  # in its caller's journal, for an activity's context
    _program: Program | None = None

    wait = blocking(_StepCalls._wait)
    wait_any = blocking(_StepCalls._wait_any)
    patched = blocking(_StepCalls._patched)
    sleep = blocking(_StepCalls._sleep)
    tag = blocking(_StepCalls._tag)

    @unlocked_cached_property
    def input(self) -> In:
        """The run's input."""
        return cast(In, self._load(self._task.input))

    @unlocked_cached_property
    def state(self) -> Any:
        """What the last round gave to `Continue`; at first, None."""
        return self._load(self._task.state)

    @unlocked_cached_property
    def outcome(self) -> Outcome | None:
        """How the run ended. Only `undo` and `on_finish` have one."""
        if (ended := self._task.outcome) is None:
            return None
        return Outcome(
            ended.status, self._load(ended.result), ended.reason, ended.step, ended.error
        )

    @property
    def run_id(self) -> str:
        """The run's id. Outside any run it is empty."""
        return self._task.run_id

    @property
    def step(self) -> str:
        """The step's name or, in an activity, the call's label."""
        return self._task.step

    @property
    def account(self) -> str | None:
        """The run's account, or None."""
        return self._task.account

    @property
    def attempt(self) -> int:
        """Which attempt this is, from 1."""
        return self._task.attempt

    @property
    def round(self) -> int:
        """Which round of a loop this is, from 0."""
        return self._task.round

    @property
    def scheduled_at(self) -> datetime | None:
        """The time of the tick that started the run, in UTC, or None if no schedule did."""
        at = self._task.scheduled_at
        return None if at is None else datetime.fromtimestamp(at, UTC)

    @property
    def idempotency_key(self) -> str:
        """A key for services that must not act twice. It is the same over retries and restarts.

        It differs by run, step, item, round, call of an activity, and undo.
        """
        return fingerprint(self._task)

    @property
    def cancelled(self) -> bool:
        """Whether this execution's outcome will be dropped, so that it may as well stop."""
        return self._port.session.cancelled

    @property
    def can_suspend(self) -> bool:
        """Whether the code that asks may wait, and has its activities recorded.

        That is so in a workflow function or a step, but not in an activity, in `once` or outside
        any run. It is for a library that is called from all of these.
        """
        return inside_once.get() is None

    @property
    def effects(self) -> EffectsHandle:
        """The `EffectsHandle` that writes the account's keys. A workflow function has none."""
        return EffectsHandle(self._ledger("effects"))

    @property
    def kv(self) -> StepKv:
        """The account's committed keys, as bytes: `kv.get(key)` and `kv.scan(prefix="")`.

        The step's own effects do not show yet. A workflow function cannot read them.
        """
        return StepKv(self._port, self._ledger("kv"))

    @cached_property
    def aio(self) -> AsyncContext:
        """The calls that can block, as awaitables, for async code.

        They are `wait`, `wait_any`, `sleep`, `now`, `once`, `call`, `tag`, `result` and `kv`.
        """
        return AsyncContext(self)

    def now(self) -> datetime:
        """The time, in UTC. It is the same on every replay; in an activity it is the present."""
        return drive(self._now(), self._port)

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
        """The result of a step that this one comes after, directly or not.

        If that has none, this gives `default`, or else raises `NoResult`.
        """
        if type(value := self._task.results.get(self._name_of(step))) is bytes:
            return self._load(value)  # as most are, it came with the task
        return drive(self._result(step, default), self._port)

    def once(self, name: str, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> T:
        """Call `fn` and commit its result. Later executions of this round get a copy back.

        If a process dies before that commit, `fn` is called again. In a step, an error that is
        caught is raised again on each re-run within that attempt; the next attempt, or a further
        `once` under that name, calls `fn` again.
        """
        return cast(T, drive(self._once(name, fn, *args, **kwargs), self._port))

    @overload
    def call(
        self, wf: Call[T] | TakesNothing[T], input: None = None, **options: Unpack[CallOptions]
    ) -> T: ...
    @overload
    def call(self, wf: TakesInput[D, T], input: D, **options: Unpack[CallOptions]) -> T: ...
    @overload
    def call(
        self, wf: Workflow[D, T], input: D | None = None, **options: Unpack[CallOptions]
    ) -> T: ...
    @overload
    def call(self, wf: str, input: Any = None, **options: Unpack[CallOptions]) -> Any: ...
    def call(
        self,
        wf: Any,
        input: Any = None,
        *,
        name: str | None = None,
        priority: int | None = None,
        serial_key: str | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> Any:
        """Start a child run and give its result, or raise its `RunFailed` or `RunCancelled`.

        Meanwhile the code is suspended. The child has its parent's account, and is cancelled with
        it. In a step, `name` finds the answer on a re-run. The rest is as in `Client.start`.
        """
        options = ChildOptions(priority, serial_key, tags=tags)
        op = self._calls.call(target_of(wf, input), name, options)
        return drive(op, self._port)

    @overload
    def spawn(
        self, wf: Call[Any] | TakesNothing[Any], input: None = None, **options: Unpack[SpawnOptions]
    ) -> str: ...
    @overload
    def spawn(self, wf: TakesInput[D, Any], input: D, **options: Unpack[SpawnOptions]) -> str: ...
    @overload
    def spawn(
        self, wf: Workflow[D, Any] | str, input: D | None = None, **options: Unpack[SpawnOptions]
    ) -> str: ...
    def spawn(
        self,
        wf: Any,
        input: Any = None,
        *,
        id: str | None = None,
        priority: int | None = None,
        serial_key: str | None = None,
        delay: Duration | None = None,
        tags: Mapping[str, str] | None = None,
    ) -> str:
        """Start a run that goes on by itself, and give its id. Its options are `Client.start`'s.

        A workflow function starts it at the call. A step or an activity does so in the commit of
        its outcome, or not at all.
        """
        options = ChildOptions(priority, serial_key, id, delay, tags)
        return drive(self._spawn(target_of(wf, input), options), self._port)

    def progress(
        self, done: float | None = None, total: float | None = None, note: str | None = None
    ) -> None:
        """Show in `run.info()` how far the step or activity is, and renew its lease."""
        note = None if note is None else check.text("note", note)
        done, total = _amount("done", done), _amount("total", total)
        session = self._port.session
        session.send(tasks.Progressed(session.task.token, done, total, note, self._call_key))

    def emit(self, value: Any) -> None:
        """Add `value` to the run's live output. A step or activity that runs again emits again."""
        encoded, session = encode("the emitted value", value), self._port.session
        if self._port.replayed and self._call_key is None and inside_once.get() is None:
            drive(self._calls.emit(encoded), self._port)
        else:
            session.send(tasks.Emitted(session.task.token, encoded, self._call_key))

    def _spawn(self, target: Target, options: ChildOptions) -> Op[str]:
        return self._calls.spawn(target, options)

    def _load(self, value: Value | None) -> Any:
        if isinstance(value, bytes) and "_port" not in vars(self):  # most steps need no journal
            return self._first_session.decode(value)
        return None if value is None else drive(self._port.load(value), self._port)


def _amount(what: str, value: float | None) -> int | float | None:
    if isinstance(value, int):
        return check.integer(what, value, 0)
    return None if value is None else check.number(what, value)
