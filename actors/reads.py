"""Answers reads from what has committed, so that nothing is shown before it is durable."""

import contextlib
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

from msgspec.structs import replace

from perdure.actors import calls, views
from perdure.actors.accounts import kv_page, unlocked_space
from perdure.actors.errors import BadArgument, RunNotFound
from perdure.actors.purge.job import Job
from perdure.actors.run import carry, show
from perdure.actors.run.log import RunLog
from perdure.actors.run.state import RunState
from perdure.storage import events, run_index
from perdure.storage.errors import CorruptStore
from perdure.storage.events import RunStatus
from perdure.storage.records import RunRecord
from perdure.storage.store import Store
from perdure.storage.table import last_number, u64
from perdure.storage.values import Value

if TYPE_CHECKING:
    from perdure.actors.engine import Engine

RUNS_PER_PAGE = 256
EMISSIONS_PER_PAGE = 256


def require_run(store: Store, run: calls.RunRef, *, despite_gate: bool = False) -> RunRecord:
    record = store.runs.get(u64(run.number))
    if record is None or record.id != run.id or run_index.is_erased(store, record):
        raise RunNotFound.of(run.id)
    if not despite_gate:
        unlocked_space(store, record.account)
    return record


def step_of(state: RunState, name: str) -> int:
    if name not in state.plan.position:
        raise BadArgument(f"workflow {state.plan.graph.workflow!r} has no step {name!r}")
    return state.plan.position[name]


class Reads:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._store = engine.committed
        self._last_awaited = -1

    def answer(self, read: calls.Read[object], reply: calls.Reply) -> None:
        wait = self._engine.waiters.wait
        match read:
            case calls.AwaitRun():
                self._read_ahead(read.run.number)
                wait(read.run.number, partial(self._awaited_run, read), reply, read.timeout)
            case calls.AwaitStep():
                wait(read.run.number, partial(self._awaited_step, read), reply, read.timeout)
            case calls.ReadStream():
                wait(read.run.number, partial(self._stream, read), reply, read.timeout)
            case calls.AwaitPurge(job_id):
                wait(("purge", job_id), partial(self._ended_purge, job_id), reply, read.timeout)
            case calls.RunRead():
                calls.answer(reply, self._of_run(read, require_run(self._store, read.run)))
            case _:
                calls.answer(reply, self._of_store(read))

    def _of_run(self, read: calls.RunRead[object], record: RunRecord) -> object:
        fetch = partial(self._store.fetch, u64(record.number))
        match read:
            case calls.ReadRecord():
                return record
            case calls.ReadValue():
                return fetch(read.value)
            case calls.ReadInfo() if record.quarantined or not read.steps:
                return show.bare_info(record)
        state = self._replay(record)
        match read:
            case calls.ReadInfo():
                mailbox = self._engine.runs.mailboxes.get(record.number)
                delays = {} if mailbox is None else self._engine.broker.delays(mailbox)
                return show.info(record, state, delays)
            case calls.ReadFailures():
                return show.failures(state)
            case calls.ReadHistory():
                return show.history(state, RunLog(self._store, record.number).events())
            case calls.ReadCheckpoint():
                steps = carry.for_checkpoint(state, fetch)
                return calls.Checkpoint(record.workflow, fetch(state.life.start.input), steps)
            case calls.ReadLastInput():
                return state.nodes[step_of(state, read.step)].last_input
        raise BadArgument(f"{type(read).__name__} is not a call that this release knows")

    def _of_store(self, read: calls.Read[object]) -> object:
        store = self._store
        match read:
            case calls.FindRun():
                return self._find(read)
            case calls.ListRuns():
                return self._list(read)
            case calls.KvGet():
                space = unlocked_space(store, read.account)
                return None if space is None else store.kv.get(u64(space) + read.key)
            case calls.KvScan():
                space = unlocked_space(store, read.account)
                return [] if space is None else kv_page(store, space, read.prefix, read.after)
            case calls.ReadStats():
                return self._stats()
            case calls.ReadHolders():
                account = store.accounts.get(read.account.encode())
                return {} if account is None else account.holders
            case calls.ListGates():
                names = store.gated.stored_keys()
                return {name.decode(): store.accounts.require(name).holders for name in names}
            case calls.FindPurge():
                return store.last_purge.get(read.account.encode())
            case calls.ReadPurge():
                return self._purge(read.job_id)
            case calls.ListPurges():
                before = None if read.before is None else u64(read.before)
                logs = store.purge_log.scan(after=before, reverse=True)
                return [last_number(key) for key, _ in islice(logs, RUNS_PER_PAGE)]
            case calls.ListSchedules():
                return self._schedules()
        raise BadArgument(f"{type(read).__name__} is not a call that this release knows")

    def _find(self, find: calls.FindRun) -> RunRecord:
        record = run_index.find_run(self._store, find.id)
        if record is None or not (find.any_account or record.account == find.account):
            raise RunNotFound.of(find.id)
        unlocked_space(self._store, record.account)
        return record

    def _list(self, query: calls.ListRuns) -> calls.RunPage:
        """Looks at a bounded number of runs, so a page may be empty without being the last."""
        store, before = self._store, query.before
        if query.account is not None:
            if (space := unlocked_space(store, query.account)) is None:
                return calls.RunPage([], None)
            listed = run_index.numbers_under(store.by_space, u64(space), before=before)
        elif query.workflow is not None and query.status is None:
            prefix = run_index.workflow_prefix(query.workflow)
            listed = run_index.numbers_under(store.by_workflow, prefix, before=before)
        else:
            statuses = list(RunStatus) if query.status is None else [query.status]
            listed = run_index.numbers_with_status(store, statuses, before=before)
        numbers = list(islice(listed, RUNS_PER_PAGE))
        records = [
            record
            for record in (store.runs.require(u64(number)) for number in numbers)
            if query.status in (None, record.status)
            and query.workflow in (None, record.workflow)
            and self._is_shown(record.account, record.space)
        ]
        return calls.RunPage(records, numbers[-1] if len(numbers) == RUNS_PER_PAGE else None)

    def _is_shown(self, name: str | None, space: int) -> bool:
        account = None if name is None else self._store.accounts.require(name.encode())
        return account is None or (account.space == space and not account.holders)

    def _read_ahead(self, number: int) -> None:
        """A caller who collects results in order is spared a turn of the dispatcher for each."""
        in_order, self._last_awaited = number == self._last_awaited + 1, number
        if in_order:
            with contextlib.suppress(CorruptStore):  # that is for whoever asks for the damaged run
                shown: tuple[str | None, int] | None = None
                for _, record in islice(self._store.runs.scan(after=u64(number)), RUNS_PER_PAGE):
                    home = record.account, record.space
                    if record.closed_at is None or not (home == shown or self._is_shown(*home)):
                        break
                    self._engine.closed_runs[record.number], shown = record, home
                    self._last_awaited = record.number

    def _awaited_run(self, wait: calls.AwaitRun) -> RunRecord | None:
        record = require_run(self._store, wait.run)
        if wait.until_idle:
            return record if record.closed_at is not None or record.stalled else None
        verdict = record.verdict
        if verdict is None:
            return None
        if not isinstance(verdict.result, int):
            return record
        return replace(record, verdict=replace(verdict, result=self._whole(record, verdict.result)))

    def _awaited_step(self, wait: calls.AwaitStep) -> calls.StepResult | None:
        engine, record = self._engine, require_run(self._store, wait.run)
        # This is asked after each of the run's commits, so it must not cost a replay each time.
        state = self._replay(record) if engine.commits.pending else engine.runs.state_of(record)
        value = state.nodes[step_of(state, wait.step)].result
        if value is not None:
            return calls.StepResult(self._whole(record, value), record.verdict)
        return None if record.verdict is None else calls.StepResult(None, record.verdict)

    def _whole(self, record: RunRecord, value: Value) -> bytes:
        """A result goes with the answer to a wait, as the run may expire before another call."""
        return self._store.fetch(u64(record.number), value)

    def _replay(self, record: RunRecord) -> RunState:
        return RunLog(self._store, record.number).replay(self._engine.catalog)

    def _stream(self, read: calls.ReadStream) -> calls.StreamPage | None:
        record = require_run(self._store, read.run)
        key = u64(record.number)
        found = islice(
            self._store.streams.scan(key, after=key + u64(read.after)), EMISSIONS_PER_PAGE
        )
        items = [(last_number(place), emission) for place, emission in found]
        ended = record.verdict is not None and len(items) < EMISSIONS_PER_PAGE
        return calls.StreamPage(items, ended) if items or ended else None

    def _purge(self, job_id: int) -> views.PurgeReport:
        job = self._job(job_id)
        if job.ended_at is not None:
            return job.report(None)
        ahead = self._store.purge_queue.scan(after=u64(job.queued.place), reverse=True)
        return job.report(sum(1 for _ in ahead))

    def _ended_purge(self, job_id: int) -> views.PurgeReport | None:
        job = self._job(job_id)  # not its report, whose position takes a walk along the queue
        return None if job.ended_at is None else job.report(None)

    def _job(self, job_id: int) -> Job:
        return Job.fold(self._store.purge_log.require(u64(job_id)))

    def _schedules(self) -> list[views.ScheduleInfo]:
        return [
            views.ScheduleInfo(
                s.id,
                s.workflow,
                s.cron,
                s.tz,
                s.account,
                s.missed,
                s.overlap,
                views.moment(s.next_at),
            )
            for _, s in self._store.schedules.scan()
            if self._is_shown(s.account, s.space)
        ]

    def _stats(self) -> views.Stats:
        engine = self._engine
        return views.Stats(
            hosted=not engine.options.passive,
            runs=run_index.count_by_status(self._store),
            steps_ready=engine.broker.count_waiting(),
            steps_running=len(engine.broker.live),
            steps_completed=engine.tally[events.StepCompleted],
            steps_failed=engine.tally[events.StepFailed],
            steps_retried=engine.tally[events.StepRetrying],
            steps_lost=engine.tally[events.StepLost],
            actors=len(engine.runs.mailboxes),
            actor_restarts=engine.supervisor.restarts,
            commits=engine.commits.count,
            failed_commits=engine.commits.failures,
            buffered_updates=engine.commits.buffered_updates,
            purge_runner_calls=engine.purge_meter.runner_calls,
            purges_peak_in_flight=engine.purge_meter.peak_in_flight,
            workers=[
                views.WorkerInfo(name.lstrip("\0"), worker, steps)
                for name, executor in engine.broker.executors.items()
                for worker, steps in executor.workers().items()
            ],
        )
