"""The purge queue's actor. Its mailbox is what makes purges go one at a time, in order.

A job takes its next step only once its log has committed, so a crash at any point resumes it.
"""

import sys
from functools import partial

from msgspec import Struct

from perdure.actors.core import logs
from perdure.actors.core.actor import WAKE, Actor, Mailbox
from perdure.actors.core.jobs import Batches
from perdure.actors.dispatch.execution import Execution, Reported
from perdure.actors.protocol import commands, tasks
from perdure.actors.protocol.code import HOOKS, RELEASE, RUNNER
from perdure.actors.protocol.errors import PurgeConflict
from perdure.actors.purge.job import Job
from perdure.actors.purge.services import PurgeServices
from perdure.actors.run.catalog import Catalog
from perdure.storage import run_index
from perdure.storage.errors import PerdureError
from perdure.storage.schema import purge_events as events
from perdure.storage.schema.records import Hooks
from perdure.storage.schema.values import ErrorInfo, encode_plain, storable
from perdure.storage.store import Counter
from perdure.storage.table import u64

MOST_RUNNER_CALLS = 5
LOOK_AGAIN_AFTER = 0.005


def hooks_of(catalog: Catalog) -> Hooks:
    """Which purge hooks this host has."""
    functions = catalog.code[HOOKS].functions if HOOKS in catalog.code else {}
    return Hooks(RUNNER in functions, RELEASE in functions)


class Swept(Struct):
    """From a background job: the account's records are deleted, or that failed."""

    job_id: int
    error: ErrorInfo | None


class PurgeActor(Actor):
    """The purge queue. It reads each job's state from the store, and so keeps little itself."""

    def __init__(self, mailbox: Mailbox, services: PurgeServices) -> None:
        super().__init__(mailbox)
        self._ref = mailbox.ref
        self._services = services
        self._store, self._clock, self._work = services.store, services.clock, services.work
        self._tracker, self._meter = services.tracker, services.meter
        self._kill_deadline: float | None = None
        self._sweeping = False

    def on_receive(self, message: object) -> object:
        result = None
        match message:
            case commands.NextJobId():
                result = self._next_job_id()
            case commands.EnqueuePurge():
                result = self._enqueue(message.order, message.hooks)
            case commands.StopPurges():
                self._meter.stopped = True
                job = self._head()
                result = job.order.job_id if job and job.started_at is not None else None
            case Reported():
                self._receive(message.execution, message.report)
            case Swept():
                self._finish_sweep(message)
        job = self._head()
        if job is not None and not self._tracker.owned_by(self._ref) and self._may_go_on(job):
            self._advance(job)
        return result

    def _next_job_id(self) -> int:
        while self._job(job_id := self._store.allocate(Counter.JOB)):
            pass  # an order brought that id itself
        return job_id

    def _enqueue(self, order: events.OrderRecord, callers: Hooks) -> int:
        store, account = self._store, order.account
        existing = self._job(order.job_id) or self._job(store.last_purge.get(account.encode()))
        if existing and (existing.order.job_id == order.job_id or existing.ended_at is None):
            _check_agrees(order, existing.order)
            return existing.order.job_id
        owners, place = store.hooks.get(b"") or Hooks(), store.allocate(Counter.PLACE)
        needs = callers.runner or owners.runner, callers.release or owners.release
        job = Job.fold([events.PurgeQueued(self._clock.now(), order, place, *needs)])
        store.purge_log.put(u64(order.job_id), job.log)
        store.purge_queue.put(u64(place), order.job_id)
        store.last_purge.put(account.encode(), order.job_id)
        self._services.accounts.take_gate(account, job.holder, order.reason)
        self._work.after_prompt_commit(self._wake)
        return order.job_id

    def _may_go_on(self, job: Job) -> bool:
        hooks, queued = hooks_of(self._services.catalog), job.queued
        return not (
            u64(job.order.job_id) in self._store.purge_log.staged
            or (job.started_at is None and self._meter.stopped)
            or (queued.needs_runner and not hooks.runner and not job.runner_returned)
            or (queued.needs_release and not hooks.release and job.hold_released)
            or self._tracker.is_closing
        )

    def _advance(self, job: Job) -> None:
        now, meter = self._clock.now(), self._meter
        meter.in_flight.add(job.order.job_id)
        meter.peak_in_flight = max(meter.peak_in_flight, len(meter.in_flight))
        if job.started_at is None:
            self._emit(job, events.PurgeStarted(now), *self._objections(job))
        elif job.hold_released and job.queued.needs_release:
            self._call_hook(job, RELEASE)
        elif job.hold_released:
            self._end(job, None)
        elif job.swept or job.error is not None:
            self._services.accounts.release_gate(job.order.account, job.holder)
            self._emit(job, events.HoldReleased(now))
        elif job.erased:
            self._begin_sweep(job)
        elif not self._steps_have_ended(job):
            pass
        elif job.runner_returned or not job.queued.needs_runner:
            self._erase(job)
        elif job.runner_calls < MOST_RUNNER_CALLS:
            self._emit(job, events.RunnerCalled(now))
            self._call_hook(job, RUNNER)
        else:
            self._abort(job, ErrorInfo("StepLost", f"{RUNNER} was lost {job.runner_calls} times"))

    def _objections(self, job: Job) -> list[events.PurgeAborted]:
        space = self._services.accounts.ensure(job.order.account).space
        if job.order.expect_empty and (count := run_index.count_unclosed(self._store, space)):
            error = ErrorInfo("NotEmpty", f"expect_empty is set, but {count} run(s) are unfinished")
            return [events.PurgeAborted(self._clock.now(), error)]
        return []

    def _steps_have_ended(self, job: Job) -> bool:
        """Kill the account's steps. Its gate keeps them from being dispatched again."""
        services, now = self._services, self._clock.monotonic()
        live = [e for e in self._tracker.live() if e.task.account == job.order.account]
        if not live:
            self._tracker.parked.drop_where(lambda parked: parked.account == job.order.account)
            return True
        self._kill_deadline = self._kill_deadline or now + services.timeout
        if now < self._kill_deadline:
            self._tracker.fence_off(live, kill=True)
            services.timers.call_later(LOOK_AGAIN_AFTER, self._wake)
        else:
            self._abort(job, ErrorInfo("PurgeTimeout", f"{len(live)} step(s) would not end"))
        return False

    def _erase(self, job: Job) -> None:
        services = self._services
        space = services.accounts.renew_space(job.order.account)
        self._store.erased.put(u64(space), True)
        runs = run_index.forget_counts(self._store, space)
        services.runs.note_erasure(space)
        self._emit(job, events.AccountErased(self._clock.now(), space, runs))

    def _begin_sweep(self, job: Job) -> None:
        def sweep() -> Batches:
            copier, collector, error = self._services.copier, self._services.collector, None
            try:
                yield from copier.compact() if job.order.compact else collector.sweep()
            except PerdureError as failure:
                error = ErrorInfo(type(failure).__name__, storable(str(failure)))
            self._ref.tell(Swept(job.order.job_id, error))

        if not self._sweeping:
            self._sweeping = True
            self._services.jobs.add(sweep())

    def _finish_sweep(self, swept: Swept) -> None:
        job = self._job(swept.job_id)
        if job is None or job.swept or job.error is not None:
            return  # begun twice, around a crash
        if swept.error is None:
            self._emit(job, events.AccountSwept(self._clock.now()))
        else:
            self._abort(job, swept.error)

    def _call_hook(self, job: Job, hook: str) -> None:
        services, job_id = self._services, job.order.job_id
        executor = services.catalog.code[HOOKS].functions[hook].executor
        order = encode_plain(job.order)
        task = tasks.Task(0, HOOKS, hook, "", False, False, hook, job.holder, None, b"", order)
        execution = Execution(
            (executor, False), None, sys.maxsize, owner=self._ref, node=job_id, task=task,
            executor=executor, timeout=services.timeout,
        )  # fmt: skip
        self._tracker.offer(execution, self._clock.now())

    def _receive(self, execution: Execution, report: tasks.Report) -> None:
        meter, is_runner = self._meter, execution.task.function == RUNNER
        if is_runner and execution.began_at is not None and report.token > meter.last_runner_token:
            meter.last_runner_token = report.token
            meter.runner_calls += 1
        current = self._tracker.owned_by(self._ref).get(execution.node) is execution
        if not (current and isinstance(report, tasks.Ended)):
            return
        self._tracker.release(execution)
        job, outcome = self._job(execution.node), report.outcome
        if job and is_runner and isinstance(outcome, tasks.Lost) and not outcome.counted:
            self._emit(job, events.RunnerInterrupted(self._clock.now()))
        if job is None or not isinstance(outcome, tasks.Returned | tasks.Raised | tasks.Missing):
            return  # it was lost, and is called again
        error = outcome.error if isinstance(outcome, tasks.Raised) else None
        if isinstance(outcome, tasks.Missing):
            error = ErrorInfo("ImportError", outcome.reason)
        if not is_runner:
            self._end(job, error)
        elif error is None:
            self._emit(job, events.RunnerReturned(self._clock.now()))
        else:
            self._abort(job, error)

    def _abort(self, job: Job, error: ErrorInfo) -> None:
        self._emit(job, events.PurgeAborted(self._clock.now(), error))

    def _end(self, job: Job, release_error: ErrorInfo | None) -> None:
        self._store.purge_queue.delete(u64(job.queued.place))
        self._emit(job, events.PurgeEnded(self._clock.now(), release_error))
        if (error := job.error or release_error) is not None:
            arguments = "purge job %d met an error: %s", job.order.job_id, error
            log = partial(logs.error, *arguments, exc_text=error.traceback)
            self._work.after_commit(log)
        self._meter.in_flight.discard(job.order.job_id)
        self._kill_deadline, self._sweeping, self._mailbox.crashes = None, False, 0

    def _emit(self, job: Job, *new: events.PurgeEvent) -> None:
        self._store.purge_log.put(u64(job.order.job_id), [*job.log, *new])
        self._work.may_spend_reserve = True
        self._services.waiters.touch(("purge", job.order.job_id))
        self._work.after_prompt_commit(self._wake)

    def _wake(self) -> None:
        self._ref.tell(WAKE)

    def _head(self) -> Job | None:
        first = next(self._store.purge_queue.scan(), None)
        return self._job(first and first[1])

    def _job(self, job_id: int | None) -> Job | None:
        log = None if job_id is None else self._store.purge_log.get(u64(job_id))
        return None if log is None else Job.fold(log)


def _check_agrees(new: events.OrderRecord, old: events.OrderRecord) -> None:
    for field in ("account", "expect_empty", "details", "compact"):
        if getattr(new, field) != getattr(old, field):
            raise PurgeConflict(
                f"purge job {old.job_id} has {field}={getattr(old, field)!r}; "
                "repeat its options, or wait for it to end and use a new job id"
            )
