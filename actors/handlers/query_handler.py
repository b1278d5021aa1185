"""Answers queries from what has committed, so that nothing is shown before it is durable."""

import contextlib
from collections.abc import Callable, Iterable
from functools import partial

from msgspec.structs import replace

from perdure.actors.accounts import holdings, kv_page, unlocked_space
from perdure.actors.core.replies import answer
from perdure.actors.core.waiters import Waiters, record_of
from perdure.actors.handlers import refusals
from perdure.actors.handlers.listing import (
    RUNS_PER_PAGE,
    count_runs,
    list_runs,
    tally_runs,
    visible,
)
from perdure.actors.handlers.log_queries import LogQueries, Paged
from perdure.actors.handlers.lookups import require_run
from perdure.actors.handlers.traffic import read_traffic
from perdure.actors.protocol import queries, views
from perdure.actors.protocol.calls import Call, Reply
from perdure.actors.protocol.errors import BadArgument, RunNotFound
from perdure.actors.purge.job import Job
from perdure.actors.run import views as run_views
from perdure.actors.run.log import encoded_records
from perdure.storage import attribute_index, run_index
from perdure.storage.errors import CorruptStore
from perdure.storage.schema.records import RunRecord, ScheduleRecord
from perdure.storage.schema.values import Value
from perdure.storage.store import Store
from perdure.storage.table import last_number, u64

EMISSIONS_PER_PAGE = 256


class QueryHandler:
    """`committed` is a view of the store with nothing staged. No query goes to an actor."""

    def __init__(
        self,
        committed: Store,
        logs: LogQueries,
        waiters: Waiters,
        delays: Callable[[int], dict[int, str]],
        stats: Callable[[], views.Stats],
        obstacle: Callable[[Job], queries.Obstacle | None],
        newest: Callable[[], int],
    ) -> None:
        """`delays` says why executors hold up a run's steps, and `newest` which run came last."""
        self._store, self._logs, self._waiters = committed, logs, waiters
        self._delays, self._stats, self._obstacle, self._newest = delays, stats, obstacle, newest
        self._last_awaited = -1
        self._closed_runs: dict[int, RunRecord] = {}  # read ahead; good until the next commit

    def receive(self, query: queries.Query[object], reply: Reply) -> None:
        try:
            self._answer(query, reply)
        except Exception as error:
            answer(reply, error)

    def answer_at_once(self, query: Call[object]) -> RunRecord | None:
        """The answer to a wait for a run that was read ahead. Any thread may ask."""
        if type(query) is not queries.AwaitRun:
            return None
        record = self._closed_runs.pop(query.run.number, None)
        return record if record is not None and record.id == query.run.id else None

    def forget_read_ahead(self) -> None:
        self._closed_runs.clear()

    def _answer(self, query: queries.Query[object], reply: Reply) -> None:
        wait = self._waiters.wait
        match query:
            case queries.AwaitRun():
                self._read_ahead(query.run.number)
                wait(
                    record_of(query.run.number),
                    partial(self._awaited_run, query),
                    reply,
                    query.timeout,
                )
            case queries.AwaitStep():
                begin = partial(wait, query.run.number, reply=reply, timeout=query.timeout)
                self._logs.run(query.run, self._logs.watch_step(query), begin, reply)
            case queries.ReadStream():
                wait(query.run.number, partial(self._stream, query), reply, query.timeout)
            case queries.AwaitPurge(job_id):
                wait(("purge", job_id), partial(self._ended_purge, job_id), reply, query.timeout)
            case queries.RunQuery():
                reading = self._of_run(query, require_run(self._store, query.run))
                self._logs.run(query.run, reading, partial(answer, reply), reply)
            case _:
                answer(reply, self._of_store(query))

    def _of_run(self, query: queries.RunQuery[object], record: RunRecord) -> Paged[object]:
        match query:
            case queries.ReadRecord():
                return record
            case queries.ReadValue():
                return self._whole(record, query.value)
            case queries.ReadLog():
                page = encoded_records(self._store, record.number, query.start, query.size)
                record = attribute_index.complete(self._store, record)
                return queries.LogPage(record, *page, self._delays(record.number))
            case queries.WasSent():
                return bool(self._store.sent.get(u64(record.number) + query.id.encode()))
            case queries.ReadInfo() if record.quarantined or not query.steps:
                return run_views.bare_info(attribute_index.complete(self._store, record))
        return (yield from self._logs.answer(query, record.number))

    def _of_store(self, query: queries.Query[object]) -> object:
        store = self._store
        match query:
            case queries.FindRun():
                return self._find(query)
            case queries.ListRuns():
                return list_runs(store, query)
            case queries.CountRuns():
                return count_runs(store, query.listing)
            case queries.TallyRuns():
                return tally_runs(store, query.listing)
            case queries.ReadTraffic():
                return read_traffic(store, query)
            case queries.ReadGraph():
                return store.graphs.require(query.digest)
            case queries.ReadHoldings():
                return holdings(store, query.account)
            case queries.KvGet():
                space = unlocked_space(store, query.account)
                return None if space is None else store.kv.get(u64(space) + query.key)
            case queries.KvScan():
                space = unlocked_space(store, query.account)
                return [] if space is None else kv_page(store, space, query.prefix, query.after)
            case queries.ReadStats():
                return self._stats()
            case queries.ReadHolders():
                account = store.accounts.get(query.account.encode())
                return {} if account is None else account.holders
            case queries.ListGates():
                names = list(store.gated.stored_keys())
                gated = zip(names, store.accounts.require_many(names), strict=True)
                return {name.decode(): account.holders for name, account in gated}
            case queries.FindPurge():
                return store.last_purge.get(query.account.encode())
            case queries.ReadPurge():
                return self._purge(query.job_id)
            case queries.ExplainPurge():
                return self._obstacle(self._job(query.job_id))
            case queries.ListPurges():
                before = None if query.before is None else u64(query.before)
                logs = store.purge_log.scan(after=before, reverse=True, limit=RUNS_PER_PAGE)
                return [last_number(key) for key, _ in logs]
            case queries.ListRefusals():
                return refusals.page(store, query.after)
            case queries.ListSchedules():
                return self._schedules(visible(store, (each for _, each in store.schedules.scan())))
            case queries.ListLockedSchedules():
                locked = store.accounts.require_many(list(store.gated.stored_keys()))
                listed = (store.schedules_by_space.scan(u64(each.space)) for each in locked)
                keys = [schedule_id.encode() for scan in listed for _, schedule_id in scan]
                return self._schedules(store.schedules.require_many(keys))
        raise BadArgument(f"{type(query).__name__} is not a call that this release knows")

    def _find(self, find: queries.FindRun) -> RunRecord:
        record = run_index.find_run(self._store, find.id)
        if record is None or not (find.any_account or record.account == find.account):
            raise RunNotFound.of(find.id)
        unlocked_space(self._store, record.account)
        return record

    def _read_ahead(self, number: int) -> None:
        """A caller who collects results in order is spared a turn of the dispatcher for each."""
        in_order, self._last_awaited = number == self._last_awaited + 1, number
        if in_order and number != self._newest():
            closed, following = [], range(number + 1, number + 1 + RUNS_PER_PAGE)
            with contextlib.suppress(CorruptStore):  # that is for whoever asks for the damaged run
                for record in map(self._store.runs.get, map(u64, following)):
                    if record is None or record.closed_at is None:
                        break
                    closed.append(record)
                for record in visible(self._store, closed):
                    self._closed_runs[record.number], self._last_awaited = record, record.number

    def _awaited_run(self, wait: queries.AwaitRun) -> RunRecord | None:
        record = require_run(self._store, wait.run)
        if wait.until_idle:
            return record if record.closed_at is not None or record.stalled else None
        verdict = record.verdict
        if verdict is None:
            return None
        if not isinstance(verdict.result, int):
            return record
        return replace(record, verdict=replace(verdict, result=self._whole(record, verdict.result)))

    def _whole(self, record: RunRecord, value: Value) -> bytes:
        """A result goes with the answer to a wait, as the run may expire before another call."""
        return self._store.fetch(u64(record.number), value)

    def _stream(self, query: queries.ReadStream) -> queries.StreamPage | None:
        record = require_run(self._store, query.run)
        key = u64(record.number)
        found = self._store.streams.scan(
            key, after=key + u64(query.after), limit=EMISSIONS_PER_PAGE
        )
        items = [(last_number(place), emission) for place, emission in found]
        ended = record.verdict is not None and len(items) < EMISSIONS_PER_PAGE
        return queries.StreamPage(items, ended) if items or ended else None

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

    def _schedules(self, schedules: Iterable[ScheduleRecord]) -> list[views.ScheduleInfo]:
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
                s.paused,
                self._id_of(s.last_run),
                s.skipped,
            )
            for s in schedules
        ]

    def _id_of(self, number: int | None) -> str | None:
        with contextlib.suppress(CorruptStore):  # a damaged run must not hide the schedules
            if number is not None and (record := self._store.runs.get(u64(number))) is not None:
                return record.id
        return None
