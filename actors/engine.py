"""The engine: it builds the parts, and turns them.

It has no thread and does no waiting. A driver calls `turn`, and sleeps for as long as that says.
"""

import contextlib
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from operator import attrgetter

from msgspec.structs import replace

from perdure.actors.accounts import Accounts
from perdure.actors.core import logs
from perdure.actors.core.actor import WAKE, ActorSpec
from perdure.actors.core.clock import Clock, Timers
from perdure.actors.core.committer import Committer
from perdure.actors.core.durable_timers import DurableTimers
from perdure.actors.core.jobs import BackgroundJobs, Batches
from perdure.actors.core.replies import refuse
from perdure.actors.core.supervisor import Supervisor
from perdure.actors.core.unit_of_work import UnitOfWork
from perdure.actors.core.waiters import Waiters
from perdure.actors.dispatch.admission import Admission
from perdure.actors.dispatch.execution import Dispatch
from perdure.actors.dispatch.fences import FenceActor
from perdure.actors.dispatch.tracker import TaskTracker
from perdure.actors.handlers.command_router import CommandRouter
from perdure.actors.handlers.log_queries import LogQueries
from perdure.actors.handlers.preloader import FOR_A_RUN, Preloader
from perdure.actors.handlers.query_handler import QueryHandler
from perdure.actors.handlers.starts import Starter
from perdure.actors.handlers.stats import StatsReader
from perdure.actors.maintenance.copying import Copier
from perdure.actors.maintenance.garbage_collector import GarbageCollector
from perdure.actors.maintenance.migration import Migration
from perdure.actors.maintenance.retention import Retention
from perdure.actors.maintenance.summariser import Summariser
from perdure.actors.protocol import commands, queries
from perdure.actors.protocol.calls import Call, Reply
from perdure.actors.protocol.code import Code
from perdure.actors.protocol.errors import SystemClosed
from perdure.actors.protocol.executor import Executor
from perdure.actors.protocol.options import Options
from perdure.actors.protocol.tasks import Report
from perdure.actors.purge.actor import PurgeActor, hooks_of
from perdure.actors.purge.obstacles import obstacle_of
from perdure.actors.purge.services import PurgeMeter, PurgeServices
from perdure.actors.run.backlog import Backlog
from perdure.actors.run.catalog import Catalog
from perdure.actors.run.failure_log import FailureLog
from perdure.actors.run.recovery import Recovery
from perdure.actors.run.registry import RunRegistry
from perdure.actors.run.retries import Retries
from perdure.actors.run.services import RunServices
from perdure.actors.run.task_builder import TaskBuilder
from perdure.actors.schedules.scheduler import Scheduler
from perdure.storage import store as stores
from perdure.storage.backends.protocol import FIRST_FORMAT, NEWEST_FORMAT, Backend
from perdure.storage.errors import PerdureError
from perdure.storage.store import Store

CALLS_PER_TURN = 256
WRITES_PER_TURN = 2_000  # once timers or calls have staged so many, the rest of them wait a turn
TOKENS_PER_EPOCH = 2**40
LOADS_PER_TURN = 64  # runs, from the backlog
DISPATCH_ALL, DISPATCH_LOADED = Dispatch(may_load=True), Dispatch()

_due_at = attrgetter("due_at")


class Engine:
    """`call`, `report` and `post` are for any thread. All else belongs to the one that turns.

    `wake` is called, on any thread, when there is something for a turn to do.
    """

    def __init__(
        self,
        backend: Backend,
        clock: Clock,
        executors: Mapping[str, Executor],
        options: Options,
        wake: Callable[[], None] = lambda: None,
    ) -> None:
        self.options, self.executors, self._wake = options, executors, wake
        self.timers = timers = Timers(clock)
        self._clock = clock
        self.ended: PerdureError | None = None  # what every call gets from now on
        self._inbox: deque[tuple[Call[object], Reply]] = deque()
        self._reports: deque[Report] = deque()
        self._posted: deque[Callable[[], object]] = deque()
        self._recovering = True
        self._turn_ends_at = 0  # a mark in the staged writes
        self._has_more_to_load = False

        # A passive engine runs no step, so it writes no record that the first format lacks.
        self._store = store = Store(backend, FIRST_FORMAT if options.passive else NEWEST_FORMAT)
        committed = Store(backend)
        tokens = itertools.count(store.allocate(stores.Counter.EPOCH) * TOKENS_PER_EPOCH)
        self._work = work = UnitOfWork(store, options.flush_threshold)
        self._supervisor = supervisor = Supervisor(work, timers)
        self._jobs = jobs = BackgroundJobs(work)
        self._waiters = waiters = Waiters(timers)

        self._admission = admission = Admission(store, clock, timers)
        fence_spec = ActorSpec(lambda mailbox: FenceActor(mailbox, tokens, admission, tracker))
        self._fences = fences = supervisor.spawn("fences", fence_spec)
        tracker = TaskTracker(executors, self._reports, admission, fences, work, clock, timers)
        self._tracker = tracker
        supervisor.watch(tracker)
        committer = Committer(work, store, clock, timers, options.flush_interval, tracker.recall)
        self._committer = committer

        self._catalog = catalog = Catalog(store)
        self._accounts = accounts = Accounts(store, committed, clock, work, admission, self._locked)
        builder, event_counts = (
            TaskBuilder(catalog, executors, admission, tracker.parked),
            defaultdict[tuple[str, object], int](int),
        )
        self._backlog = backlog = Backlog(store, work, admission, builder)
        retries = Retries(store, committed, catalog, jobs, tokens)
        run_services = RunServices(
            store, committed, clock, work, jobs, catalog, accounts, tracker, builder, retries,
            backlog, FailureLog(clock, work), event_counts, runs_steps=not options.passive,
            survivors=options.survivors,
        )  # fmt: skip
        runs = RunRegistry(run_services, supervisor, waiters, lambda at: expiry.expect(at))
        self._runs, self._recovery = runs, Recovery(store, runs)

        scheduler = Scheduler(store, clock, work, catalog, accounts, runs)
        self._collector = collector = GarbageCollector(store, work, jobs, scheduler)
        copier = Copier(store, work, collector)
        self._migration = Migration(store, work, runs)
        self._summariser = Summariser(store, jobs, lambda: committer.refusal is None)
        retention = Retention(options.retention, store, clock, work, runs, collector)
        expiry: DurableTimers = retention.closed
        self._expiry_timers = retention.timers
        self._waking_timers = [runs.timers] if options.passive else [runs.timers, scheduler.timers]
        self._durable_timers = self._expiry_timers + self._waking_timers

        meter = PurgeMeter()
        purge_services = PurgeServices(
            store, clock, timers, work, jobs, waiters, catalog, accounts, tracker, runs,
            collector, copier, meter, options.purge_timeout,
        )  # fmt: skip
        purge_spec = ActorSpec(lambda mailbox: PurgeActor(mailbox, purge_services))
        self._purges = supervisor.spawn("purges", purge_spec)

        stats = StatsReader(
            not options.passive, committed, executors, event_counts, work, committer, supervisor,
            tracker, runs, meter, store, builder, clock,
        )  # fmt: skip
        obstacle = partial(obstacle_of, purge_services, committed)
        from_logs = LogQueries(committed, catalog, timers, jobs, runs.delays)
        self._queries = QueryHandler(
            committed, from_logs, waiters, runs.delays, stats.read, obstacle, runs.newest
        )
        self._commands = CommandRouter(
            store, work, jobs, catalog, accounts, runs, self._recovery,
            Starter(store, catalog, accounts, runs, retries), scheduler, collector, copier,
            tracker.parked, backlog, fences, self._purges,
        )  # fmt: skip
        self._preloader = Preloader(store, runs, retries, jobs, self._carry_out)

    def open(self, registrations: Iterable[commands.Register], reply: Reply) -> None:
        """Recover the store. Code comes first, so that no run is blocked for want of it."""
        for registration in registrations:
            self._catalog.register(registration.graph, registration.code)
        if not self.options.passive:
            self._migration.begin()
            hooks = replace(hooks_of(self._catalog), on_failure=self.options.on_failure)
            self._store.hooks.put(b"", hooks)
        self._work.keep_writes()
        self._jobs.add(self._recover(), reply)

    def call(self, call: Call[object], reply: Reply) -> None:
        """Have a command or a query answered in a coming turn."""
        if (record := self._queries.answer_at_once(call)) is not None:
            reply.set_result(record)
            return
        self._inbox.append((call, reply))
        if self.ended is None:
            self._wake()
        else:
            refuse(self._take_calls(), self.ended)

    def report(self, report: Report) -> None:
        """Pass on what an executor says of a task."""
        self._reports.append(report)
        self._wake()

    def post(self, action: Callable[[], object]) -> None:
        """Have `action` run in the next turn."""
        self._posted.append(action)
        self._wake()

    def turn(self) -> float:
        """Do what is due. The result is how long the driver may sleep if nothing arrives."""
        drain, outbox, tracker = self._supervisor.drain, self._work.outbox, self._tracker
        while self._posted:
            self._posted.popleft()()
        if self._reports:
            tracker.receive_reports()  # before the timers: a step that ended in time lives
        self.timers.fire()
        if min(map(_due_at, self._durable_timers)) <= self._clock.now():
            self._fire_durable_timers()
        if outbox:
            drain()
        if self._inbox:
            self._receive_calls()
        self._dispatch()
        if self._committer.delay(tracker.executors_are_fed) <= 0:
            if tracker.has_unflushed:  # which need not wait for the disk
                tracker.flush()
            self._commit()
            if outbox:
                drain()
            self._dispatch()
        tracker.flush()
        self._work.answer()  # last, or a caller would take the GIL while steps wait to be sent
        if self._jobs.may_run:
            self._jobs.run_batch()
            drain()
        if not (self._work.actions or self._work.needs_write):
            self._runs.retire_idle()
        return self._rest()

    @property
    def code(self) -> Mapping[str, Code]:
        """Today's code, by workflow."""
        return self._catalog.code

    @property
    def has_work(self) -> bool:
        """Whether something has arrived since the last turn."""
        return bool(self._inbox or self._posted or self._reports)

    @property
    def expects_report(self) -> bool:
        """Whether a step is likelier to be heard from next than a caller is."""
        return bool(self._tracker.live()) and not self._committer.expects_writer

    @property
    def has_uncommitted(self) -> bool:
        return self._work.needs_write

    def begin_closing(self, timeout: float) -> None:
        """Dispatch nothing more, and kill what still runs after `timeout`."""
        self._tracker.begin_closing(timeout)

    @property
    def may_close(self) -> bool:
        return self._tracker.has_closed

    def close(self, failure: PerdureError | None = None) -> None:
        """Commit what is left, unless a `failure` has made it untrustworthy, and end all waits."""
        error = failure or SystemClosed("the system is closed; open the store again to go on")
        try:
            if failure is None:
                self._work.flush()
                self._commit()
        finally:
            self.ended = error
            self._work.answer()
            self._queries.forget_read_ahead()
            waiting = self._work.take_replies() + self._jobs.abandon() + self._waiters.take_all()
            refuse(waiting + self._take_calls(), error)
            self._store.backend.close()

    def _fire_durable_timers(self) -> None:
        if self._committer.refusal is not None:
            return
        for timers in self._expiry_timers:  # first, so that a run's waiters see it close
            if timers.due_at <= self._clock.now():
                timers.fire_due(lambda: True)
        self._supervisor.drain()
        for timers in self._waking_timers:
            if timers.due_at <= self._clock.now():
                self._turn_ends_at = self._store.mark() + WRITES_PER_TURN
                timers.fire_due(self._may_go_on)

    def _receive_calls(self) -> None:
        self._turn_ends_at = self._store.mark() + WRITES_PER_TURN
        for _ in range(min(len(self._inbox), CALLS_PER_TURN)):
            self._receive(*self._inbox.popleft())
            if not self._may_go_on():
                break

    def _may_go_on(self) -> bool:
        """Deliver what a timer or a call has sent, and say if the turn has room for another."""
        self._supervisor.drain()
        return self._store.mark() < self._turn_ends_at

    def _receive(self, call: Call[object], reply: Reply) -> None:
        if isinstance(call, queries.Query):
            self._committer.expect_no_writer()
            self._queries.receive(call, reply)
        elif type(call) in FOR_A_RUN:
            self._preloader.receive(call, reply)
        else:
            self._carry_out(call, reply)

    def _carry_out(self, call: Call[object], reply: Reply) -> None:
        if (refusal := self._committer.refusal_of(call)) is not None:
            refuse([reply], refusal)
        else:
            if isinstance(call, commands.FreesRoom):
                if self._committer.is_too_large_for_reserve:
                    self._drop_uncommitted()
                self._work.may_spend_reserve = True
            self._commands.receive(call, reply)

    def _commit(self) -> None:
        if self._work.needs_write:
            self._queries.forget_read_ahead()
        if (failure := self._committer.commit()) is not None:
            refuse(self._jobs.take_replies(), failure)
            return
        if self._tracker.has_unflushed:  # first, as steps and callers are waiting
            self._tracker.flush()
        self._waiters.check_touched()
        self._tracker.note_commit()
        self._runs.retire_idle()

    def _dispatch(self) -> None:
        self._has_more_to_load = False
        if not self._admission.has_steps():
            return
        if self._tracker.is_closing or self._recovering or self._work.failure is not None:
            return
        # On the disk's reserve only a purge's hooks run, since that purge makes room.
        has_room = self._committer.refusal is None
        self._fences.tell(DISPATCH_ALL if has_room else Dispatch(only=self._purges))
        self._supervisor.drain()
        loads = 0
        while self._admission.due is not None:
            loaded = self._runs.load_due()
            loads += LOADS_PER_TURN if loaded is None else max(loaded, 1)
            self._has_more_to_load = loads >= LOADS_PER_TURN
            self._fences.tell(DISPATCH_LOADED if self._has_more_to_load else DISPATCH_ALL)
            self._supervisor.drain()

    def _rest(self) -> float:
        if self.has_work or self._jobs.may_run or self._work.outbox or self._has_more_to_load:
            return 0.0
        rest = min(self._committer.delay(self._tracker.executors_are_fed), self.timers.delay())
        if self._committer.refusal is None:
            rest = min(rest, min(map(_due_at, self._durable_timers)) - self._clock.now())
        return max(rest, 0.0)

    def _recover(self) -> Batches:
        if not self.options.passive:
            yield from self._backlog.restore()
            yield from self._recovery.revive_active()
            yield from self._recovery.refresh_blocked(set(self._catalog.code))
            if self._work.outbox or self._work.actions:  # the last steps must be admitted too
                self._work.after_prompt_commit(lambda: None)
                yield
        self._recovering = False  # until now, a run of higher priority could have been on its way
        self._collector.wake()
        self._purges.tell(WAKE)
        if not self.options.passive:
            yield from self._migration.finish()
        self._summariser.wake()

    def _drop_uncommitted(self) -> None:
        """Go back to the last commit, as if every actor that has acted since had crashed."""
        logs.error("work that there is no room to commit is dropped, and will be done again")
        self._work.drop()
        self._runs.rebuild_touched()
        self._supervisor.discard(self._purges)
        self._purges.tell(WAKE)
        self._collector.wake()
        if not self.options.passive:  # runs that were loaded are back in their lines
            self._jobs.add(self._backlog.restore())
        for timers in self._durable_timers:
            timers.look_again()
        # The commit that failed may have landed all the same, and what was to follow it is gone.
        self._work.after_prompt_commit(self._accounts.sync_gates)
        self._work.after_prompt_commit(self._runs.evict_erased)
        self._supervisor.drain()

    def _locked(self) -> None:
        """An account's gate has closed: its queued steps stay, and its waiters are refused."""
        self._tracker.recall()
        self._waiters.touch_all()

    def _take_calls(self) -> list[Reply]:
        replies = []
        with contextlib.suppress(IndexError):
            while True:  # other threads may be emptying it too
                replies.append(self._inbox.popleft()[1])
        return replies
