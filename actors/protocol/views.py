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
    """The state of one step of a run, at the time of `run.info()`."""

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
    reason: str | None  # why it was skipped, was last lost, or is held up by its executor
    waiting_for: str | None  # the name of an input
    child: str | None  # the id of the run that it waits for
    wake_at: datetime | None
    items: dict[StepStatus, int] | None  # for a map, how many items have each status


@public
class RunInfo(Struct, frozen=True):
    """The state of a run, at the time of `run.info()`.

    `ended_at` is when its outcome was decided, and `closed_at` when its last execution and its
    clean-up had ended too.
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
    cleanup: dict[str, StepInfo]  # "undo:<step>" and "on_finish"
    tags: dict[str, str] = {}
    parent: str | None = None  # the id of the run that called or spawned it
    retry_of: str | None = None  # the id of the run that it retries
    unread: dict[str, int] = {}  # by name, how many inputs no wait has taken


@public
class Failure(Struct, frozen=True):
    """A step, a map's item or a clean-up step that failed for good."""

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
    """A purge job's record, which stays as the audit trail."""

    job_id: int
    account: str
    state: PurgeState
    position: int | None  # how many jobs are ahead of it; None once it has ended
    reason: str
    principal: str
    details: Any
    queued_at: datetime
    started_at: datetime | None
    ended_at: datetime | None
    runs_erased: int
    error: ErrorInfo | None
    gate_released: bool
    compacted: bool = False  # the store was rewritten, so the account's bytes have left its files


@public
class ScheduleInfo(Struct, frozen=True):
    """A stored schedule. `next_at` is None while it is paused, or if it is never due again."""

    id: str
    workflow: str
    cron: str
    tz: str
    account: str | None
    missed: str
    overlap: str
    next_at: datetime | None
    paused: bool = False
    last_run: str | None = None  # the id of the newest run that it started, while that exists
    skipped: int = 0  # how many of its ticks started no run


@public
class WorkerInfo(Struct, frozen=True):
    """One worker of an executor."""

    executor: str
    name: str
    steps: int  # how many it holds now


@public
class Stats(Struct, frozen=True):
    """Counts of runs, steps and commits.

    `runs` covers the whole store; the counters start at zero when an owner opens it.
    """

    hosted: bool  # whether a host runs steps; False while only `connect` has the store open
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
