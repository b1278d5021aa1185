"""The handle of one run."""

from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, cast, overload

from perdure._base import checks as check
from perdure._base.checks import Duration
from perdure._base.errors import EarlierRelease, NoResult
from perdure._base.exceptions import raise_unless_completed
from perdure._base.generics import Out
from perdure._base.ops import Op, Pages, async_iterating, awaitable, blocking, drive, iterating
from perdure._base.values import are_equal, decode, encode
from perdure._client import checkpoints
from perdure._client.ids import new_call_id, new_ids
from perdure._client.records import Event, Output, StoredValue
from perdure._client.transport import Transport
from perdure._client.waiting import wait_for
from perdure._client.within import Insert
from perdure._define.functions import definition_of
from perdure._define.graph import StepNames, StepRef
from perdure.actors.protocol import calls, commands, queries
from perdure.actors.protocol.errors import RunConflict
from perdure.actors.protocol.views import EventView, Failure, RunInfo
from perdure.storage.exports import public
from perdure.storage.schema.events import RunStatus
from perdure.storage.schema.records import RunRecord
from perdure.storage.schema.values import Value

EVENTS_PER_QUERY = 1_000


class _RunCalls(Generic[Out]):
    """The calls that a `Run` and its `aio` share, each written once as a generator."""

    def __init__(
        self, transport: Transport, ref: calls.RunRef, names: StepNames | None = None
    ) -> None:
        self._port = transport
        self._ref = ref
        self._names = names

    def _status(self) -> Op[RunStatus]:
        record: RunRecord = yield queries.ReadRecord(self._ref)
        return record.status

    def _is_paused(self) -> Op[bool]:
        status = yield from self._status()
        if status is RunStatus.BLOCKED:  # which hides a pause
            return (yield from self._info()).is_paused
        return status is RunStatus.PAUSED

    def _info(self, *, steps: bool = True) -> Op[RunInfo]:
        """The run and its steps.

        Without `steps` it is quick at any size, and has no steps, `started_at`, `ended_at` or
        `unread`.
        """
        return cast(RunInfo, (yield queries.ReadInfo(self._ref, bool(steps))))

    def _history(self, *, after: int = 0, limit: int | None = None) -> Op[list[Event]]:
        """The run's events, in order: up to `limit` of those whose `number` is above `after`."""
        after = check.integer("after", after, 0)
        limit = None if limit is None else check.integer("limit", limit, 0)
        views: list[EventView] = []
        while True:  # in parts, since each is sent in one go
            wanted = (
                EVENTS_PER_QUERY if limit is None else min(EVENTS_PER_QUERY, limit - len(views))
            )
            try:
                part = yield queries.ReadHistory(self._ref, after + len(views), wanted)
            except EarlierRelease:  # which gives a history only whole
                views = (yield queries.ReadHistory(self._ref))[after:][:limit]
                break
            views += part
            if len(part) < wanted or len(views) == limit:
                break
        return [
            Event(v.kind, v.at, v.step, v.item, v.details, self._stored(v.value), number)
            for number, v in enumerate(views, after + 1)
        ]

    def _failures(self) -> Op[list[Failure]]:
        """The steps, map items and clean-up steps that have failed for good."""
        return cast(list[Failure], (yield queries.ReadFailures(self._ref)))

    def _checkpoint(self) -> Op[str]:
        """JSON with which `start(wf, checkpoint=...)` skips the completed steps, in any store.

        It carries the undos of their activities, but no journal.
        """
        return checkpoints.write((yield queries.ReadCheckpoint(self._ref)))

    def _result(self, step: StepRef | None = None, *, timeout: Duration | None = None) -> Op[Out]:
        """Wait for the outcome and its clean-up; give the result of the run, or of one `step`.

        Raises `RunFailed`, `RunCancelled` or `TimeoutError`. A step gives its result as soon as it
        completes, whatever becomes of the run. An activity's label is not a step here.
        """
        if isinstance(step, int | float | timedelta):  # as a future's `result` would take it
            raise TypeError("the first argument is a step; to limit the wait, pass timeout=")
        if step is None:
            verdict = (yield from self._await(False, timeout, "has no outcome")).verdict
            value = None if verdict is None else verdict.result
        else:
            step = self._name_of(step)
            ask = partial(queries.AwaitStep, self._ref, step)
            lack = f"step {step!r} has no result"
            found = yield from wait_for(self._port, ask, timeout, lack, self._obstacle)
            value, verdict = found.value, found.verdict
        if value is None:
            assert verdict is not None
            raise_unless_completed(self._ref.id, verdict)
            raise NoResult(f"step {step!r} was skipped, so it has no result")
        return cast(Out, decode((yield from self._fetch(value))))

    def _wait(self, timeout: Duration | None = None) -> Op[RunInfo]:
        """Wait until the run is closed, blocked, in need of input, or paused and idle."""
        yield from self._await(True, timeout, "is still going")
        return (yield from self._info())

    def _pause(self) -> Op[None]:
        """Dispatch nothing more. Steps in flight finish, and their results count."""
        yield commands.Pause(self._ref)

    def _resume(self) -> Op[None]:
        """End a pause, and give a blocked run another chance, with fresh attempts."""
        yield commands.Resume(self._ref)

    def _retry_now(self) -> Op[None]:
        """End the backoffs of the run's steps and activities, so that they are tried at once."""
        yield commands.RetryNow(self._ref)

    def _complete_step(
        self, step: StepRef, value: Any = None, *, item: int | None = None
    ) -> Op[None]:
        """Settle a step, a map's item, an activity's call or a clean-up step with `value`.

        `step` is its name in `info()`. A repeat with an equal value does nothing.
        """
        name, encoded = self._name_of(step), encode("the value", value)
        item = None if item is None else check.integer("item", item, 0)
        earlier = yield commands.CompleteStep(self._ref, name, item, encoded)
        if earlier is not None and not are_equal(earlier, encoded):
            raise RunConflict(f"step {name!r} has been completed by hand with another value")

    def _cancel(self, reason: str = "", *, kill: bool = False) -> Op[bool]:
        """Cancel the run, which is final on return. True only for the call that decided the run.

        Steps in flight see `ctx.cancelled` and may finish, but their outcomes and effects are
        dropped. With `kill`, their processes are ended.
        """
        cancel = commands.Cancel(self._ref, check.text("reason", reason), bool(kill), new_call_id())
        return cast(bool, (yield cancel))

    def _send(
        self,
        name: str,
        value: Any = None,
        *,
        id: str | None = None,
        step: StepRef | None = None,
        within: Any = None,
    ) -> Op[None]:
        """Give input to a `wait(name)`. A second send with the same `id` does nothing.

        With `step`, it raises `NotWaiting` unless that step waits for it now. With `within`, as in
        `Client.start`, it is given if and only if that transaction commits.
        """
        send = commands.Send(
            self._ref,
            check.name("name", name),
            encode("the value", value),
            new_call_id().hex() if id is None else check.name("id", id),
            None if step is None else self._name_of(step),
        )
        yield send if within is None else Insert(self._port.inbox(), within, send)

    def _resume_input(self, step: StepRef) -> Op[Any]:
        """The latest input that `step` received, or None."""
        value = yield queries.ReadLastInput(self._ref, self._name_of(step))
        return None if value is None else decode((yield from self._fetch(value)))

    def _retry(self, from_step: StepRef | None = None, *, id: str | None = None) -> "Op[Run[Out]]":
        """Start a new run that redoes what did not complete, and all from `from_step` on."""
        rewind = None if from_step is None else self._name_of(from_step)
        run_id = new_ids(1)[0] if id is None else check.name("id", id)
        record: RunRecord = yield commands.Retry(self._ref, rewind, run_id)
        return Run(self._port, calls.RunRef(record.number, record.id), self._names)

    def _delete(self) -> Op[None]:
        """Remove a closed run, and free its id."""
        yield commands.Delete(self._ref)

    def _stream(self, after: int | None = None) -> Pages[Output]:
        """What the run's steps emit, from beyond the cursor `after` until the run has ended."""
        cursor, ended = 0 if after is None else check.integer("after", after, 0), False

        def fetch() -> Op[list[Output] | None]:
            nonlocal cursor, ended
            if ended:
                return None
            ask = partial(queries.ReadStream, self._ref, cursor)
            page: queries.StreamPage = yield from wait_for(self._port, ask, None, "")
            outputs, ended = [], page.ended
            for cursor, e in page.items:
                value = decode((yield from self._fetch(e.value)))
                outputs.append(
                    Output(cursor, value, e.step, e.item, e.round, e.attempt, e.execution)
                )
            return outputs

        return Pages(fetch)

    def _await(self, until_idle: bool, timeout: Duration | None, state: str) -> Op[RunRecord]:
        ask = partial(queries.AwaitRun, self._ref, until_idle)
        return wait_for(self._port, ask, timeout, f"run {self._ref.id!r} {state}", self._obstacle)

    def _obstacle(self) -> Op[str | None]:
        record: RunRecord = yield queries.ReadRecord(self._ref)
        match record.status:
            case RunStatus.BLOCKED:
                return f"the run is blocked: {record.reason}"
            case RunStatus.PAUSED:
                return "the run is paused until it is resumed"
            case RunStatus.WAITING if record.stalled:
                return "the run waits for input, which info() names"
        return None

    def _fetch(self, value: Value) -> Op[bytes]:
        return value if isinstance(value, bytes) else (yield queries.ReadValue(self._ref, value))

    def _stored(self, value: Value | None) -> StoredValue | None:
        return None if value is None else StoredValue(lambda: drive(self._fetch(value), self._port))

    def _name_of(self, step: StepRef) -> str:
        if (definition := definition_of(step)) is not None:
            step = definition.name
        elif callable(step):
            try:
                step = step.__name__ if self._names is None else self._names.of(step)
            except LookupError as error:
                raise ValueError(f"in the workflow of run {self._ref.id!r}, {error}") from None
        return check.name("the step's name", step)


class AsyncRun(_RunCalls[Out]):
    """The calls of a `Run`, as awaitables. Cancelling one that waits leaves the run alone."""

    status = awaitable(_RunCalls._status)
    is_paused = awaitable(_RunCalls._is_paused)
    info = awaitable(_RunCalls._info)
    history = awaitable(_RunCalls._history)
    failures = awaitable(_RunCalls._failures)
    checkpoint = awaitable(_RunCalls._checkpoint)
    wait = awaitable(_RunCalls._wait)
    pause = awaitable(_RunCalls._pause)
    resume = awaitable(_RunCalls._resume)
    retry_now = awaitable(_RunCalls._retry_now)
    complete_step = awaitable(_RunCalls._complete_step)
    cancel = awaitable(_RunCalls._cancel)
    send = awaitable(_RunCalls._send)
    resume_input = awaitable(_RunCalls._resume_input)
    retry = awaitable(_RunCalls._retry)
    delete = awaitable(_RunCalls._delete)
    stream = async_iterating(_RunCalls._stream)

    if TYPE_CHECKING:  # a step's result is not of the run's type

        @overload
        async def result(self, step: None = None, *, timeout: Duration | None = None) -> Out: ...
        @overload
        async def result(self, step: StepRef, *, timeout: Duration | None = None) -> Any: ...
        async def result(self, step: Any = None, *, timeout: Any = None) -> Any: ...
    else:
        result = awaitable(_RunCalls._result)


@public
class Run(_RunCalls[Out]):
    """A handle to one run. It holds no state of its own: every call asks the store.

    Giving up on a wait, by `TimeoutError` or by cancelling it, never touches the run.
    """

    info = blocking(_RunCalls._info)
    history = blocking(_RunCalls._history)
    failures = blocking(_RunCalls._failures)
    checkpoint = blocking(_RunCalls._checkpoint)
    wait = blocking(_RunCalls._wait)
    pause = blocking(_RunCalls._pause)
    resume = blocking(_RunCalls._resume)
    retry_now = blocking(_RunCalls._retry_now)
    complete_step = blocking(_RunCalls._complete_step)
    cancel = blocking(_RunCalls._cancel)
    send = blocking(_RunCalls._send)
    resume_input = blocking(_RunCalls._resume_input)
    retry = blocking(_RunCalls._retry)
    delete = blocking(_RunCalls._delete)
    stream = iterating(_RunCalls._stream)

    if TYPE_CHECKING:  # a step's result is not of the run's type

        @overload
        def result(self, step: None = None, *, timeout: Duration | None = None) -> Out: ...
        @overload
        def result(self, step: StepRef, *, timeout: Duration | None = None) -> Any: ...
        def result(self, step: Any = None, *, timeout: Any = None) -> Any: ...
    else:
        result = blocking(_RunCalls._result)

    @property
    def id(self) -> str:
        """The run's id."""
        return self._ref.id

    @property
    def status(self) -> RunStatus:
        """Its status at this moment."""
        return drive(self._status(), self._port)

    @property
    def is_paused(self) -> bool:
        """Whether it is paused, which the status `blocked` may hide."""
        return drive(self._is_paused(), self._port)

    @property
    def aio(self) -> AsyncRun[Out]:
        """The same calls, as awaitables. There `status()` and `is_paused()` are methods."""
        return AsyncRun(self._port, self._ref, self._names)

    def _number(self) -> int:
        if self._ref.number != calls.BY_ID:
            return self._ref.number
        return cast(RunRecord, self._port.perform(queries.ReadRecord(self._ref))).number

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Run) or other.id != self.id:
            return False
        return other._ref == self._ref or calls.BY_ID in (other._ref.number, self._ref.number)

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<Run {self.id!r}>"
