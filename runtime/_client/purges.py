"""The handles of the purge queue and its jobs."""

from functools import partial
from typing import cast

from perdure._base import checks as check
from perdure._base.checks import Duration
from perdure._base.errors import PurgeFailed
from perdure._base.ops import Op, Pages, async_iterating, awaitable, blocking, drive, iterating
from perdure._client.transport import Transport
from perdure._client.waiting import wait_for
from perdure._define.purge_order import PurgeOrder
from perdure.actors.protocol import commands, queries
from perdure.actors.protocol.views import PurgeReport, PurgeState, Stats
from perdure.storage.exports import public
from perdure.storage.schema.records import Hooks
from perdure.storage.schema.values import ErrorInfo


class _JobCalls:
    """The operations behind `PurgeJob` and `AsyncPurgeJob`."""

    def __init__(self, transport: Transport, job_id: int) -> None:
        self._port = transport
        self.id = job_id

    def _info(self) -> Op[PurgeReport]:
        """The job's record as it stands now."""
        return cast(PurgeReport, (yield queries.ReadPurge(self.id)))

    def _result(self, timeout: Duration | None = None) -> Op[PurgeReport]:
        """Wait for the job to end, and give its record or raise `PurgeFailed`."""
        report = yield from self._await(timeout)
        if report.state is PurgeState.FAILED and report.error is not None:
            raise PurgeFailed(self.id, report.error)
        return report

    def _await(self, timeout: Duration | None) -> Op[PurgeReport]:
        ask = partial(queries.AwaitPurge, self.id)
        return wait_for(self._port, ask, timeout, f"purge job {self.id} has not ended")


class AsyncPurgeJob(_JobCalls):
    """A `PurgeJob`, with awaitable methods."""

    info = awaitable(_JobCalls._info)
    result = awaitable(_JobCalls._result)


@public
class PurgeJob(_JobCalls):
    """A handle to one purge of an account. Each property reads the job's current record."""

    info = blocking(_JobCalls._info)
    result = blocking(_JobCalls._result)

    @property
    def state(self) -> PurgeState:
        """Its `PurgeState`."""
        return self.info().state

    @property
    def position(self) -> int | None:
        """How many jobs are ahead of it; None once it has ended."""
        return self.info().position

    @property
    def error(self) -> ErrorInfo | None:
        """Why the job failed or, if it did not, why `gate_release` did."""
        return self.info().error

    @property
    def gate_released(self) -> bool:
        """Whether its hold is off and `gate_release`, if there is one, has returned."""
        return self.info().gate_released

    @property
    def aio(self) -> AsyncPurgeJob:
        """`info` and `result`, as awaitables."""
        return AsyncPurgeJob(self._port, self.id)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, PurgeJob) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        return f"<PurgeJob {self.id}>"


class _QueueCalls:
    """The operations behind `PurgeQueue` and `AsyncPurgeQueue`."""

    def __init__(self, transport: Transport, hooks: Hooks) -> None:
        self._port = transport
        self._hooks = hooks

    def _next_job_id(self) -> Op[int]:
        """An id that no job has had, or will be given."""
        return cast(int, (yield commands.NextJobId()))

    def _enqueue(self, order: PurgeOrder) -> Op[PurgeJob]:
        """Lock the account and queue its purge, or give the unfinished job that it already has.

        With `next_job_id` it is `Client.purge` in two calls, so that you can first record the job's
        id in your own database. The same order again gives the same job.
        """
        record = check.typed("order", order, PurgeOrder)._record()
        return PurgeJob(self._port, (yield commands.EnqueuePurge(record, self._hooks)))

    def _status(self, account: str) -> Op[PurgeJob | None]:
        """The account's latest job, if it has had one."""
        job_id = yield queries.FindPurge(check.name("account", account))
        return None if job_id is None else PurgeJob(self._port, job_id)

    def _jobs(self) -> Pages[PurgeJob]:
        """Every job, the highest id first."""
        before = None

        def fetch() -> Op[list[PurgeJob] | None]:
            nonlocal before
            ids: list[int] = yield queries.ListPurges(before)
            before = ids[-1] if ids else None
            return [PurgeJob(self._port, job_id) for job_id in ids] or None

        return Pages(fetch)

    def _stop(self) -> Op[None]:
        """Wait for the current job to end. Queued jobs stay, gated, for the next open."""
        if (current := (yield commands.StopPurges())) is not None:
            yield from _JobCalls(self._port, current)._await(None)

    def _stats(self) -> Op[Stats]:
        return cast(Stats, (yield queries.ReadStats()))


class AsyncPurgeQueue(_QueueCalls):
    """The `PurgeQueue`, with awaitable methods."""

    next_job_id = awaitable(_QueueCalls._next_job_id)
    enqueue = awaitable(_QueueCalls._enqueue)
    status = awaitable(_QueueCalls._status)
    jobs = async_iterating(_QueueCalls._jobs)
    stop = awaitable(_QueueCalls._stop)


@public
class PurgeQueue(_QueueCalls):
    """The queue of purge jobs, `system.purges`. They run one at a time, in order."""

    next_job_id = blocking(_QueueCalls._next_job_id)
    enqueue = blocking(_QueueCalls._enqueue)
    status = blocking(_QueueCalls._status)
    jobs = iterating(_QueueCalls._jobs)
    stop = blocking(_QueueCalls._stop)

    @property
    def peak_in_flight(self) -> int:
        """The most jobs that have run at once since the owner opened the store."""
        return drive(self._stats(), self._port).purges_peak_in_flight

    @property
    def runs(self) -> int:
        """How often `purge_runner` has been called since the owner opened the store."""
        return drive(self._stats(), self._port).purge_runner_calls
