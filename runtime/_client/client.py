"""The calls that every kind of system offers, blocking and awaitable."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from datetime import datetime
from itertools import groupby
from types import TracebackType
from typing import TYPE_CHECKING, Any, Self, TypedDict, TypeVar, Unpack, cast, overload

from msgspec import structs

from perdure._base import checks as check
from perdure._base.arguments import Arguments
from perdure._base.checks import Duration
from perdure._base.ops import Op, Pages, async_iterating, awaitable, blocking, iterating
from perdure._base.values import encode
from perdure._client import checkpoints
from perdure._client.by_id import ById
from perdure._client.cron import check_timetable
from perdure._client.fences import AsyncCompletionFences, CompletionFences
from perdure._client.filters import AnyWorkflow, query_for
from perdure._client.gates import AsyncGates, Gates
from perdure._client.ids import new_call_id, new_ids
from perdure._client.kv import AsyncKv, Kv
from perdure._client.purges import AsyncPurgeQueue, PurgeJob, PurgeQueue, _QueueCalls
from perdure._client.registry import Registry
from perdure._client.run import Run
from perdure._client.starts import start_all
from perdure._client.transport import Transport
from perdure._client.within import Insert
from perdure._define.functions import (
    Bindable,
    Call,
    Gives,
    TakesInput,
    TakesNothing,
    target_of,
    workflow_of,
)
from perdure._define.purge_order import PurgeOrder
from perdure._define.workflow import Workflow
from perdure._step.tracing import start_span
from perdure.actors.protocol import calls, commands, queries
from perdure.actors.protocol.views import ScheduleInfo, Stats
from perdure.storage.backends.locations import Location, destination_of
from perdure.storage.exports import public
from perdure.storage.schema.events import RunStatus
from perdure.storage.schema.records import Hooks, RunRecord, ScheduleRecord

In = TypeVar("In")
Out = TypeVar("Out")

ANY_ACCOUNT: Any = object()


class RunOptions(TypedDict, total=False):
    """The options that every way of starting one run takes, for type checkers."""

    id: str | None
    account: str | None
    priority: int
    serial_key: str | None
    delay: Duration | None
    tags: Mapping[str, str] | None
    busy: str
    within: Any


class StartOptions(RunOptions, total=False):
    """The options of `start`, for type checkers."""

    checkpoint: str | None


class BulkOptions(TypedDict, total=False):
    """The options of `start_many`, for type checkers."""

    ids: Iterable[str] | None
    account: str | None
    priority: int
    tags: Mapping[str, str] | None


class _SystemCalls:
    """The calls that a `Client` and its `aio` share, each written once as a generator."""

    def __init__(self, transport: Transport, registry: Registry, hooks: Hooks) -> None:
        self._port = transport
        self._registry = registry
        self._hooks = hooks

    def _register(self, wf: Workflow[Any, Any] | Bindable) -> Op[None]:
        """Make this the workflow's code from now on, and unblock its stored runs."""
        yield from self._registry.register(wf)

    def _start(
        self,
        wf: Workflow[In, Out] | Call[Out] | TakesInput[In, Out] | TakesNothing[Out] | str,
        input: In | None = None,
        *,
        id: str | None = None,
        account: str | None = None,
        priority: int = 0,
        checkpoint: str | None = None,
        serial_key: str | None = None,
        delay: Duration | None = None,
        tags: Mapping[str, str] | None = None,
        busy: str = "queue",
        within: Any = None,
    ) -> Op[Run[Out]]:
        """Start a run, which is stored when this returns. It registers `wf` if need be.

        Ids are global. The same `id` gives the same run for as long as that is kept, or raises
        `RunConflict` with another workflow, another account or an unequal input.

        Args:
            wf: A workflow function, an activity, a `Call`, a `Workflow`, or the name of one.
            input: A function's one argument, or a graph's `ctx.input`.
            id: By default it is a new one.
            account: Whose data it is. An account has keys of its own, and can be purged.
            priority: Higher goes first.
            checkpoint: What `Run.checkpoint` gave. The steps that it has completed are skipped.
            serial_key: An account's runs with one key go one at a time, in the order of their
                starts.
            delay: How much later the run begins.
            tags: Pairs of names, by which `runs` finds it.
            busy: What to do about undecided runs of the same workflow, account and `serial_key`:
                "queue" behind them, "join" the newest, or "replace" those that have not begun.
            within: A connection to the store's PostgreSQL database. The run then starts if and only
                if its transaction commits, and until then the handle raises `RunNotFound`.
        """
        if checkpoint is not None and input is None and not isinstance(wf, Call | str):
            wf = workflow_of("the workflow", wf)  # whose arguments are in the checkpoint
        target = target_of(wf, input)
        start = _describe_start([target.input], None if id is None else [id], account, priority)
        start.has_arguments = isinstance(target.input, Arguments)
        start.serial_key = check.optional_name("serial_key", serial_key)
        start.delay = check.optional_duration("delay", delay)
        if tags is not None:
            start.tags = check.tags(tags)
        if busy != "queue":
            start.busy = check.one_of("busy", busy, ("queue", "join", "replace"))
            if serial_key is None:
                raise ValueError(f"busy={busy!r} needs a serial_key, to say which runs it is about")
        if within is not None and busy == "join":
            raise ValueError("busy='join' cannot go with within=, whose handle goes by its own id")
        inbox = None if within is None else self._port.inbox()
        start.workflow, start.graph = yield from self._registry.ensure(target.workflow)
        if checkpoint is not None:
            saved = checkpoints.read(check.typed("checkpoint", checkpoint, str), start.workflow)
            start.inherited = saved.steps
            if target.input is None:
                start.inputs = [saved.input]
        if inbox is None:
            return (yield from self._launch(start))[0]
        with start_span(start.workflow, start.ids) as start.trace:
            yield Insert(inbox, within, start)
        ref = calls.RunRef(calls.BY_ID, start.ids[0])
        return Run(ById(self._port), ref, self._registry.names(start.workflow))

    def _start_many(
        self,
        wf: Workflow[In, Out] | TakesInput[In, Out] | Iterable[Call[Out]] | str,
        inputs: Iterable[In] | None = None,
        *,
        ids: Iterable[str] | None = None,
        account: str | None = None,
        priority: int = 0,
        tags: Mapping[str, str] | None = None,
    ) -> Op[list[Run[Out]]]:
        """Start a run for each input, or for each `Call` in a list. Each gets all of `tags`.

        They commit in batches of 250, so give `ids` if you may have to repeat the call.
        """
        if isinstance(inputs, str | bytes | Mapping) or isinstance(ids, str):
            raise TypeError("inputs and ids take one item for each run; put them in a list")
        groups = _grouped(wf, inputs)
        every = _describe_start((i for _, inputs in groups for i in inputs), ids, account, priority)
        every.tags = check.tags(tags)
        runs: list[Run[Out]] = []
        for workflow, its_inputs in groups:
            part = slice(len(runs), len(runs) + len(its_inputs))
            start = structs.replace(every, ids=every.ids[part], inputs=every.inputs[part])
            start.workflow, start.graph = yield from self._registry.ensure(workflow)
            runs += yield from self._launch(start)
        return runs

    def _launch(self, start: commands.Start) -> Op[list[Run[Any]]]:
        with start_span(start.workflow, start.ids) as start.trace:
            refs = yield from start_all(start)
        names = self._registry.names(start.workflow)
        return [Run(self._port, ref, names) for ref in refs]

    def _run(self, id: str, *, account: str | None = ANY_ACCOUNT) -> Op[Run[Any]]:
        """The run with this id, or `RunNotFound`: also if `account` is given and is not its own."""
        owner = None if account is ANY_ACCOUNT else check.optional_name("account", account)
        find = queries.FindRun(check.name("id", id), owner, account is ANY_ACCOUNT)
        return self._handle((yield find))

    def _runs(
        self,
        *,
        status: RunStatus | str | None = None,
        workflow: AnyWorkflow | None = None,
        account: str | None = None,
        before: Run[Any] | None = None,
        tags: Mapping[str, str] | None = None,
        parent: Run[Any] | str | None = None,
        retry_of: Run[Any] | str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> Pages[Run[Any]]:
        """The runs that match, newest first; with `before`, only those older than that one.

        A run must have all of `tags`, and be created at or after `since` and before `until`.
        """
        query: queries.ListRuns | None = query_for(
            status, workflow, account, before, tags, parent, retry_of, since, until
        )

        def fetch() -> Op[list[Run[Any]] | None]:
            nonlocal query
            if query is None:
                return None
            page: queries.RunPage = yield query
            query.before = page.before
            if page.before is None:
                query = None
            return [self._handle(record) for record in page.records]

        return Pages(fetch)

    def _count(
        self,
        *,
        status: RunStatus | str | None = None,
        workflow: AnyWorkflow | None = None,
        account: str | None = None,
        before: Run[Any] | None = None,
        tags: Mapping[str, str] | None = None,
        parent: Run[Any] | str | None = None,
        retry_of: Run[Any] | str | None = None,
        since: datetime | None = None,
        until: datetime | None = None,
    ) -> Op[int]:
        """How many runs `runs` gives for these filters."""
        query = query_for(status, workflow, account, before, tags, parent, retry_of, since, until)
        total = 0
        while True:
            page: queries.RunCount = yield queries.CountRuns(query)
            total, query.before = total + page.count, page.before
            if page.before is None:
                return total

    def _flush(self) -> Op[None]:
        """Write the buffered status updates now."""
        yield commands.Flush()

    def _stats(self) -> Op[Stats]:
        """Counts of runs by status, and what the owner has done since it opened the store."""
        return cast(Stats, (yield queries.ReadStats()))

    def _purge(
        self,
        account: str,
        *,
        reason: str = "",
        principal: str = "",
        expect_empty: bool = False,
        details: Any = None,
        compact: bool = False,
    ) -> Op[PurgeJob]:
        """Lock the account out, as of this call's return, and queue its erasure.

        Args:
            reason: Stays in the job's record, as do `principal` and `details`.
            principal: Who asked for it.
            expect_empty: Fails the job, destroying nothing, if a run of the account is unfinished.
            details: JSON data for your `purge_runner`.
            compact: Rewrites the store afterwards, so that the account's bytes leave it.
        """
        order = PurgeOrder(  # checked before an id is spent on it
            account,
            1,
            reason=reason,
            principal=principal,
            expect_empty=expect_empty,
            details=details,
            compact=compact,
        )
        queue = _QueueCalls(self._port, self._hooks)
        return (yield from queue._enqueue(replace(order, job_id=(yield commands.NextJobId()))))

    def _compact(self) -> Op[None]:
        """Rewrite the live store, so that deleted bytes leave its files."""
        yield commands.CopyStore(None)

    def _backup(self, path: Location) -> Op[None]:
        """Copy the live store into a new directory or schema, which opens as a store of its own."""
        yield commands.CopyStore(destination_of(path))

    def _schedule(
        self,
        id: str,
        wf: Workflow[Any, Any] | Call[Any] | Bindable | str,
        cron: str,
        *,
        tz: str = "UTC",
        input: Any = None,
        account: str | None = None,
        missed: str = "once",
        overlap: str = "skip",
    ) -> Op[None]:
        """Start a run at each tick of `cron`. The same `id` again replaces the schedule."""
        id, account = check.name("id", id), check.optional_name("account", account)
        cron = str.__str__(check.typed("cron", cron, str))
        tz = yield from check_timetable(id, cron, tz)
        missed = check.one_of("missed", missed, ("skip", "once", "all"))
        overlap = check.one_of("overlap", overlap, ("skip", "allow"))
        target = target_of(wf, input)
        encoded = encode("the input", target.input)
        workflow, _ = yield from self._registry.ensure(target.workflow)
        schedule = ScheduleRecord(id, workflow, cron, tz, encoded, account, missed, overlap)
        yield commands.PutSchedule(schedule)

    def _schedules(self) -> Op[list[ScheduleInfo]]:
        """Every schedule, by id."""
        return cast(list[ScheduleInfo], (yield queries.ListSchedules()))

    def _unschedule(self, id: str) -> Op[None]:
        """Remove a schedule, if there is one. The runs that it has started go on."""
        yield commands.Unschedule(check.name("id", id))

    def _pause_schedule(self, id: str) -> Op[None]:
        """Start no run at the schedule's ticks until it is resumed, even if it is declared anew."""
        yield commands.PauseSchedule(check.name("id", id))

    def _resume_schedule(self, id: str) -> Op[None]:
        """Go on from the schedule's next tick. Those that fell in its pause start no run."""
        yield commands.ResumeSchedule(check.name("id", id))

    def _trigger_schedule(self, id: str) -> Op[Run[Any]]:
        """Start a run of the schedule now, even if it is paused or its last run has not ended."""
        return self._handle((yield commands.TriggerSchedule(check.name("id", id), new_call_id())))

    def _handle(self, record: RunRecord) -> Run[Any]:
        ref = calls.RunRef(record.number, record.id)
        return Run(self._port, ref, self._registry.names(record.workflow))


class AsyncClient(_SystemCalls):
    """The calls of a system, as awaitables."""

    register = awaitable(_SystemCalls._register)
    run = awaitable(_SystemCalls._run)
    runs = async_iterating(_SystemCalls._runs)
    count = awaitable(_SystemCalls._count)
    flush = awaitable(_SystemCalls._flush)
    stats = awaitable(_SystemCalls._stats)
    purge = awaitable(_SystemCalls._purge)
    compact = awaitable(_SystemCalls._compact)
    backup = awaitable(_SystemCalls._backup)
    schedule = awaitable(_SystemCalls._schedule)
    schedules = awaitable(_SystemCalls._schedules)
    unschedule = awaitable(_SystemCalls._unschedule)
    pause_schedule = awaitable(_SystemCalls._pause_schedule)
    resume_schedule = awaitable(_SystemCalls._resume_schedule)
    trigger_schedule = awaitable(_SystemCalls._trigger_schedule)

    if TYPE_CHECKING:  # which input fits depends on what is started

        @overload
        async def start(
            self, wf: Gives[Out], *, checkpoint: str, **options: Unpack[RunOptions]
        ) -> Run[Out]: ...
        @overload
        async def start(
            self,
            wf: Call[Out] | TakesNothing[Out],
            input: None = None,
            **options: Unpack[StartOptions],
        ) -> Run[Out]: ...
        @overload
        async def start(
            self, wf: TakesInput[In, Out], input: In, **options: Unpack[StartOptions]
        ) -> Run[Out]: ...
        @overload
        async def start(
            self, wf: Workflow[In, Out], input: In | None = None, **options: Unpack[StartOptions]
        ) -> Run[Out]: ...
        @overload
        async def start(
            self, wf: str, input: Any = None, **options: Unpack[StartOptions]
        ) -> Run[Any]: ...
        async def start(self, wf: Any, input: Any = None, **options: Any) -> Run[Any]: ...

        @overload
        async def start_many(
            self, wf: Iterable[Call[Out]], inputs: None = None, **options: Unpack[BulkOptions]
        ) -> list[Run[Out]]: ...
        @overload
        async def start_many(
            self,
            wf: Workflow[In, Out] | TakesInput[In, Out],
            inputs: Iterable[In],
            **options: Unpack[BulkOptions],
        ) -> list[Run[Out]]: ...
        @overload
        async def start_many(
            self, wf: str, inputs: Iterable[Any], **options: Unpack[BulkOptions]
        ) -> list[Run[Any]]: ...
        async def start_many(
            self, wf: Any, inputs: Any = None, **options: Any
        ) -> list[Run[Any]]: ...
    else:
        start = awaitable(_SystemCalls._start)
        start_many = awaitable(_SystemCalls._start_many)

    def __init__(self, transport: Transport, registry: Registry, hooks: Hooks) -> None:
        super().__init__(transport, registry, hooks)
        self.kv = AsyncKv(transport)
        self.fences = AsyncCompletionFences(transport)
        self.gates = AsyncGates(transport)
        self.purges = AsyncPurgeQueue(transport, hooks)

    async def close(self, timeout: Duration = 10) -> None:
        import asyncio

        await asyncio.to_thread(self._port.close, check.duration("timeout", timeout))


@public
class Client(_SystemCalls):
    """The calls of a system. It is a context manager, and any thread may use it.

    Attributes:
        kv: The committed keys, as bytes: `kv.get(key, *, account=None)`, and `kv.scan(prefix="", *,
            account=None)` for pairs in order.
        gates: The locks on accounts: `take`, `release`, `holders` and `held`.
        purges: The `PurgeQueue`.
        fences: The `CompletionFences`.
        aio: The same calls, as awaitables and async iterators.
    """

    register = blocking(_SystemCalls._register)
    run = blocking(_SystemCalls._run)
    runs = iterating(_SystemCalls._runs)
    count = blocking(_SystemCalls._count)
    flush = blocking(_SystemCalls._flush)
    stats = blocking(_SystemCalls._stats)
    purge = blocking(_SystemCalls._purge)
    compact = blocking(_SystemCalls._compact)
    backup = blocking(_SystemCalls._backup)
    schedule = blocking(_SystemCalls._schedule)
    schedules = blocking(_SystemCalls._schedules)
    unschedule = blocking(_SystemCalls._unschedule)
    pause_schedule = blocking(_SystemCalls._pause_schedule)
    resume_schedule = blocking(_SystemCalls._resume_schedule)
    trigger_schedule = blocking(_SystemCalls._trigger_schedule)

    if TYPE_CHECKING:  # which input fits depends on what is started

        @overload
        def start(
            self, wf: Gives[Out], *, checkpoint: str, **options: Unpack[RunOptions]
        ) -> Run[Out]: ...
        @overload
        def start(
            self,
            wf: Call[Out] | TakesNothing[Out],
            input: None = None,
            **options: Unpack[StartOptions],
        ) -> Run[Out]: ...
        @overload
        def start(
            self, wf: TakesInput[In, Out], input: In, **options: Unpack[StartOptions]
        ) -> Run[Out]: ...
        @overload
        def start(
            self, wf: Workflow[In, Out], input: In | None = None, **options: Unpack[StartOptions]
        ) -> Run[Out]: ...
        @overload
        def start(
            self, wf: str, input: Any = None, **options: Unpack[StartOptions]
        ) -> Run[Any]: ...
        def start(self, wf: Any, input: Any = None, **options: Any) -> Run[Any]: ...

        @overload
        def start_many(
            self, wf: Iterable[Call[Out]], inputs: None = None, **options: Unpack[BulkOptions]
        ) -> list[Run[Out]]: ...
        @overload
        def start_many(
            self,
            wf: Workflow[In, Out] | TakesInput[In, Out],
            inputs: Iterable[In],
            **options: Unpack[BulkOptions],
        ) -> list[Run[Out]]: ...
        @overload
        def start_many(
            self, wf: str, inputs: Iterable[Any], **options: Unpack[BulkOptions]
        ) -> list[Run[Any]]: ...
        def start_many(self, wf: Any, inputs: Any = None, **options: Any) -> list[Run[Any]]: ...
    else:
        start = blocking(_SystemCalls._start)
        start_many = blocking(_SystemCalls._start_many)

    def __init__(self, transport: Transport, registry: Registry, hooks: Hooks) -> None:
        super().__init__(transport, registry, hooks)
        self.kv = Kv(transport)
        self.fences = CompletionFences(transport)
        self.gates = Gates(transport)
        self.purges = PurgeQueue(transport, hooks)
        self.aio = AsyncClient(transport, registry, hooks)

    @property
    def buffered_update_count(self) -> int:
        """How many status updates wait for a commit."""
        return self.stats().buffered_updates

    def close(self, timeout: Duration = 10) -> None:
        """Start no more steps, give those that are running `timeout` to finish, and then kill them.

        They run again at the next open, at no cost. Ctrl-C and the interpreter's exit close without
        waiting.
        """
        self._port.close(check.duration("timeout", timeout))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if isinstance(error, KeyboardInterrupt | SystemExit):
            self.close(0)
        else:
            self.close()


def _grouped(
    wf: object, inputs: Iterable[object] | None
) -> list[tuple[Workflow[Any, Any] | str, list[object]]]:
    """The inputs of a bulk start, in order, by the workflow that each stretch of them is for."""
    if inputs is not None and isinstance(wf, Workflow | str):
        return [(wf, list(inputs))]
    if inputs is not None:
        workflow, bind = workflow_of("the workflow", wf), cast(Bindable, wf).bind
        return [(workflow, [bind(input)._input for input in inputs])]
    calls = list(wf) if isinstance(wf, Iterable) and not isinstance(wf, str) else [None]
    if not all(isinstance(call, Call) for call in calls):
        raise TypeError("start_many takes a workflow and its inputs, or a list of fn.bind(...)")
    targets = groupby((target_of(call, None) for call in calls), lambda target: target.workflow)
    return [(workflow, [target.input for target in group]) for workflow, group in targets]


def _describe_start(
    inputs: Iterable[object], ids: Iterable[str] | None, account: str | None, priority: int
) -> commands.Start:
    """All of a start but its workflow, so that a bad argument is refused before any call."""
    encoded = [encode("the input", input) for input in inputs]
    run_ids = new_ids(len(encoded)) if ids is None else [check.name("id", id) for id in ids]
    if len(run_ids) != len(encoded):
        raise ValueError(f"there are {len(run_ids)} ids for {len(encoded)} inputs; give one each")
    account, priority = check.optional_name("account", account), check.integer("priority", priority)
    return commands.Start("", None, run_ids, encoded, account, priority)
