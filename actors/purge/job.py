"""A purge job's state, computed from its events with no I/O.

    queued -> started -> runner returned -> erased -> swept -> hold released -> ended

An abort, at any point before the sweep is over, goes straight on to releasing the hold.
"""

from msgspec import Struct

from perdure.actors.protocol.views import PurgeReport, PurgeState, moment
from perdure.storage.schema import purge_events as events
from perdure.storage.schema.purge_events import OrderRecord, PurgeEvent
from perdure.storage.schema.values import ErrorInfo

HOLDER_PREFIX = "purge/"


class Job(Struct):
    """How far a purge has got. After a crash, the purge actor continues from this."""

    log: list[PurgeEvent]
    queued: events.PurgeQueued
    started_at: float | None = None
    runner_calls: int = 0
    runner_returned: bool = False
    erased: bool = False
    runs_erased: int = 0
    swept: bool = False
    error: ErrorInfo | None = None
    hold_released: bool = False
    release_error: ErrorInfo | None = None
    ended_at: float | None = None

    @classmethod
    def fold(cls, log: list[PurgeEvent]) -> "Job":
        """Replay a job's events."""
        assert isinstance(log[0], events.PurgeQueued)
        job = cls(log, log[0])
        for event in log:
            job._apply(event)
        return job

    @property
    def order(self) -> OrderRecord:
        return self.queued.order

    @property
    def holder(self) -> str:
        """The name in which the job holds its account's gate."""
        return f"{HOLDER_PREFIX}{self.order.job_id}"

    @property
    def state(self) -> PurgeState:
        if self.ended_at is not None:
            return PurgeState.DONE if self.error is None else PurgeState.FAILED
        return PurgeState.QUEUED if self.started_at is None else PurgeState.RUNNING

    def report(self, position: int | None) -> PurgeReport:
        """The job as callers see it. `position` is the number of jobs ahead of it."""
        order = self.order
        return PurgeReport(
            job_id=order.job_id,
            account=order.account,
            state=self.state,
            position=position,
            reason=order.reason,
            principal=order.principal,
            details=order.details,
            queued_at=moment(self.queued.at),
            started_at=moment(self.started_at),
            ended_at=moment(self.ended_at),
            runs_erased=self.runs_erased,
            error=self.error or self.release_error,
            gate_released=self.ended_at is not None and self.release_error is None,
            compacted=order.compact and self.swept,
        )

    def _apply(self, event: PurgeEvent) -> None:
        match event:
            case events.PurgeStarted():
                self.started_at = event.at
            case events.RunnerCalled():
                self.runner_calls += 1
            case events.RunnerInterrupted():
                self.runner_calls -= 1
            case events.RunnerReturned():
                self.runner_returned = True
            case events.AccountErased():
                self.erased, self.runs_erased = True, event.runs
            case events.AccountSwept():
                self.swept = True
            case events.PurgeAborted():
                self.error = event.error
            case events.HoldReleased():
                self.hold_released = True
            case events.PurgeEnded():
                self.ended_at, self.release_error = event.at, event.release_error
