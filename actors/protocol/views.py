"""Read-only records that describe runs, purges and the system to callers."""

from datetime import UTC, datetime, timedelta
from enum import StrEnum
from typing import Any, overload

from msgspec import Struct
from msgspec.structs import asdict

from perdure.actors.protocol import metrics
from perdure.storage.exports import public
from perdure.storage.schema.events import RunStatus
from perdure.storage.schema.values import ErrorInfo, Value

EPOCH, MICROSECOND = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)


@overload
def moment(at: float) -> datetime: ...
@overload
def moment(at: float | None) -> datetime | None: ...
def moment(at: float | None) -> datetime | None:
    """A Unix time as a datetime in UTC."""
    return None if at is None else datetime.fromtimestamp(at, UTC)


def microseconds(at: datetime) -> int:
    """An aware time as a Unix time in microseconds, which is exact."""
    return (at - EPOCH) // MICROSECOND


@public
class StepStatus(StrEnum):
    """The state of a step. `retrying` is the wait between two attempts."""

    PENDING = "pending"
    RUNNING = "running"
    WAITING = "waiting"
    RETRYING = "retrying"
    COMPLETED = "completed"
    FAILED = "failed"
    SKIPPED = "skipped"
    CANCELLED = "cancelled"


@public
class Progress(Struct, frozen=True):
    """What a step last gave to `ctx.progress`."""

    done: int | float | None
    total: int | float | None
    note: str | None


@public
class StepInfo(Struct, frozen=True):
    """The state of one step, or of one call of an activity, at the time of `run.info()`.

    Attributes:
        losses: How many of its executions were lost with their worker or host.
        reason: Why it was skipped, was last lost, or is held up by its executor.
        waiting_for: The name of the input that it waits for.
        child: The id of the run that it waits for.
        wake_at: When its sleep, its wait or its backoff ends.
        items: For a map, how many items have each status.
    """

    name: str
    status: StepStatus
    after: tuple[str, ...]
    attempt: int
    round: int
    losses: int
    started_at: datetime | None
    ended_at: datetime | None
    worker: str | None
    progress: Progress | None
    error: ErrorInfo | None
    reason: str | None
    waiting_for: str | None
    child: str | None
    wake_at: datetime | None
    items: dict[StepStatus, int] | None


@public
class RunInfo(Struct, frozen=True):
    """The state of a run, at the time of `run.info()`.

    Attributes:
        reason: Why it is blocked, or has failed or been cancelled.
        ended_at: When its outcome was decided.
        closed_at: When its last execution and its clean-up had ended too.
        steps: Its steps by name, and its calls of activities by label.
        cleanup: Its clean-up steps, as `undo:charge` and `on_finish`.
        parent: The id of the run that called or spawned it.
        retry_of: The id of the run that it retries.
        unread: By name, how many inputs no wait has taken.
    """

    id: str
    workflow: str
    account: str | None
    status: RunStatus
    reason: str | None
    is_paused: bool
    created_at: datetime
    started_at: datetime | None
    ended_at: datetime | None
    closed_at: datetime | None
    steps: dict[str, StepInfo]
    cleanup: dict[str, StepInfo]
    tags: dict[str, str] = {}
    parent: str | None = None
    retry_of: str | None = None
    unread: dict[str, int] = {}


@public
class Failure(Struct, frozen=True):
    """A step, a map's item or a clean-up step that failed for good.

    Attributes:
        item: The index of a map's item.
        undo: Whether it was the step's undo that failed.
    """

    step: str
    error: ErrorInfo
    item: int | None = None
    undo: bool = False


class EventView(Struct, frozen=True):
    """A history event as the engine sends it. The client makes an `Event` of it."""

    kind: str
    at: datetime
    step: str | None
    item: int | None
    details: dict[str, Any]
    value: Value | None


@public
class PurgeState(StrEnum):
    """The state of a purge job."""

    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    FAILED = "failed"


@public
class PurgeReport(Struct, frozen=True):
    """A purge job's record, which stays as the audit trail.

    Attributes:
        position: How many jobs are ahead of it; None once it has ended.
        compacted: Whether the store was rewritten, so that the account's bytes have left it.
    """

    job_id: int
    account: str
    state: PurgeState
    position: int | None
    reason: str
    principal: str
    details: Any
    queued_at: datetime
    started_at: datetime | None
    ended_at: datetime | None
    runs_erased: int
    error: ErrorInfo | None
    gate_released: bool
    compacted: bool = False


@public
class ScheduleInfo(Struct, frozen=True):
    """A stored schedule.

    Attributes:
        next_at: Its next tick. It is None while it is paused, or if it is never due again.
        last_run: The id of the newest run that it started, while that exists.
        skipped: How many ticks started no run because of `overlap`, `missed` or a gate. Of the
            ticks that one outage passes over, at most 100 are counted.
    """

    id: str
    workflow: str
    cron: str
    tz: str
    account: str | None
    missed: str
    overlap: str
    next_at: datetime | None
    paused: bool = False
    last_run: str | None = None
    skipped: int = 0


@public
class WorkerInfo(Struct, frozen=True):
    """One worker of an executor, with the number of `steps` that it holds now."""

    executor: str
    name: str
    steps: int


@public
class Stats(Struct, frozen=True):
    """Counts of runs, steps and commits. The counters start at zero when an owner opens the store.

    Attributes:
        hosted: Whether a host runs steps. It is false while only `connect` has the store open.
        runs: How many runs the whole store has, by status.
    """

    hosted: bool
    runs: dict[RunStatus, int]
    steps_ready: int
    steps_running: int
    steps_completed: int
    steps_failed: int
    steps_retried: int
    steps_lost: int
    actors: int
    actor_restarts: int
    commits: int
    failed_commits: int
    buffered_updates: int
    purge_runner_calls: int
    purges_peak_in_flight: int
    workers: list[WorkerInfo]
    _breakdown: metrics.Breakdown | None = None  # only for `prometheus`

    def prometheus(self) -> str:
        """These figures in Prometheus's text format."""
        return metrics.prometheus(asdict(self))
