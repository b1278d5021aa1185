"""The calls that change nothing, with the types of their answers."""

from msgspec import Struct

from perdure.actors.protocol.calls import Call, RunRef, T
from perdure.actors.protocol.views import (
    EventView,
    Failure,
    PurgeReport,
    RunInfo,
    ScheduleInfo,
    Stats,
)
from perdure.storage.schema.events import Inherited, RunStatus, Verdict
from perdure.storage.schema.graph import PackedGraph
from perdure.storage.schema.records import Emission, Refusal, RunRecord
from perdure.storage.schema.values import Value


class Query(Call[T]):
    """A call that only reads what has committed, so it is answered even while commits fail."""


class RunQuery(Query[T]):
    """A query about one run that is answered at once, without waiting."""

    run: RunRef


class Checkpoint(Struct, array_like=True):
    """A run's input and finished steps, with the values themselves rather than references."""

    workflow: str
    input: bytes
    steps: dict[str, Inherited]


class FindRun(Query[RunRecord]):
    """Look a run up by id. Unless `any_account` is set, it must belong to `account`."""

    id: str
    account: str | None
    any_account: bool


class RunPage(Struct, array_like=True):
    """The answer to `ListRuns`. It may be empty without being the last."""

    records: list[RunRecord]
    before: int | None  # where the next page starts, if there is one


class ListRuns(Query[RunPage]):
    """One page of the runs that match, newest first."""

    status: RunStatus | None
    workflow: str | None
    account: str | None
    before: int | None
    tags: dict[str, str] | None = None
    parent: str | None = None
    retry_of: str | None = None
    since: int | None = None  # in microseconds, and included
    until: int | None = None  # excluded
    after: int = 0  # only the runs with a higher number


class RunCount(Struct, array_like=True):
    """The answer to `CountRuns`: the matches down to `before`, or all that were left."""

    count: int
    before: int | None


class CountRuns(Query[RunCount]):
    """Count the runs that a listing gives."""

    listing: ListRuns


class ReadRecord(RunQuery[RunRecord]):
    """A run's stored record, which has its status."""


class AwaitRun(Query[RunRecord | None]):
    """Wait for a run's outcome, and give its record, or None after `timeout`."""

    run: RunRef
    until_idle: bool  # closed or stalled; otherwise, until the verdict is final
    timeout: float


class ReadValue(RunQuery[bytes]):
    """The bytes of one of a run's values, which may be stored apart from its event."""

    value: Value


class ReadInfo(RunQuery[RunInfo]):
    """A run's `RunInfo`. With `steps`, this replays its log."""

    steps: bool


class ReadFailures(RunQuery[list[Failure]]):
    """The steps and items of a run that failed for good."""


class ReadCheckpoint(RunQuery[Checkpoint]):
    """What a new run needs in order to skip this run's finished steps."""


class StepResult(Struct, array_like=True):
    """The answer to `AwaitStep`. `value` is None if the run ended without that result."""

    value: Value | None
    verdict: Verdict | None  # the run's, if that ended the wait


class AwaitStep(Query[StepResult | None]):
    """Wait until a step completes or its run ends. The answer is None after `timeout`."""

    run: RunRef
    step: str
    timeout: float


class ReadLastInput(RunQuery[Value | None]):
    """The latest input that a step received, if any."""

    step: str


class ReadHistory(RunQuery[list[EventView]]):
    """A run's events in order: up to `limit` of those that follow the first `after`."""

    after: int = 0
    limit: int | None = None


class StreamPage(Struct, array_like=True):
    """The answer to `ReadStream`: emitted values, each with its cursor."""

    items: list[tuple[int, Emission]]
    ended: bool


class ReadStream(Query[StreamPage | None]):
    """Wait for output past the cursor `after`. The answer is None after `timeout`."""

    run: RunRef
    after: int
    timeout: float


class KvGet(Query[bytes | None]):
    """The value of one of an account's keys."""

    account: str | None
    key: bytes


class KvScan(Query[list[tuple[bytes, bytes]]]):
    """One page of an account's keys under `prefix`, with their values. An empty one is the last."""

    account: str | None
    prefix: bytes
    after: bytes | None


class ReadStats(Query[Stats]):
    """The counts of runs, and the engine's counters."""


class ReadHolders(Query[dict[str, str]]):
    """The holders of an account's gate, each with its note."""

    account: str


class ListGates(Query[dict[str, dict[str, str]]]):
    """Every locked account, with its holders."""


class FindPurge(Query[int | None]):
    """The id of an account's latest purge job, if it has had one."""

    account: str


class ListPurges(Query[list[int]]):
    """One page of job ids, newest first. An empty one is the last."""

    before: int | None


class ReadPurge(Query[PurgeReport]):
    """A purge job's current record."""

    job_id: int


class AwaitPurge(Query[PurgeReport | None]):
    """Wait for a purge job to end, and give its record, or None after `timeout`."""

    job_id: int
    timeout: float


class ListSchedules(Query[list[ScheduleInfo]]):
    """The schedules, except those of locked accounts."""


class LogPage(Struct, array_like=True):
    """The answer to `ReadLog`. Each of `records` is an encoded list of events."""

    record: RunRecord
    records: list[bytes]
    is_last: bool
    delays: dict[int, str]  # by node, why an executor holds it up


class ReadLog(RunQuery[LogPage]):
    """About `size` bytes of a run's log, from the record `start` on, for the caller to fold."""

    start: int
    size: int


class ReadGraph(Query[PackedGraph]):
    """A stored graph."""

    digest: bytes


class WasSent(RunQuery[bool]):
    """Whether a run has been sent an input with this id."""

    id: str


class Tally(Struct, array_like=True):
    """The answer to `TallyRuns`: the matches down to `before`, or all that were left."""

    counts: dict[RunStatus, int]
    before: int | None


class TallyRuns(Query[Tally]):
    """Count by status the runs that a listing gives, which must name no status."""

    listing: ListRuns


class TrafficPage(Struct, array_like=True):
    """The answer to `ReadTraffic`. A row is a workflow, an interval, an outcome and a count."""

    rows: list[tuple[str, int, RunStatus | None, int]]  # with no outcome, of runs that started
    unfinished: dict[str, int] | None  # by workflow, on the first page, if the store counts them
    before: int | None  # of the next page


class ReadTraffic(Query[TrafficPage]):
    """One page of the runs that started or ended from `since` to `until`, by interval.

    `since` and `interval` are multiples of 15 seconds.
    """

    since: float
    until: float
    interval: float
    before: int | None


class Holdings(Struct, array_like=True):
    """What an account has in the store."""

    runs: dict[RunStatus, int] = {}
    schedules: int = 0
    keys: int = 0
    has_more_keys: bool = False  # than were counted
    holders: dict[str, str] = {}


class ReadHoldings(Query[Holdings]):
    """How much an account holds, even while it is locked."""

    account: str


class Obstacle(Struct, array_like=True):
    """What an unfinished purge waits for."""

    reason: str
    needs_host: bool = False


class ExplainPurge(Query[Obstacle | None]):
    """Why a purge job has not ended. None once it has."""

    job_id: int


class ListLockedSchedules(Query[list[ScheduleInfo]]):
    """The schedules that `ListSchedules` leaves out."""


class RefusalPage(Struct, array_like=True):
    """Some refusals, and where the next page begins if there is one."""

    refusals: list[Refusal]
    after: bytes | None


class ListRefusals(Query[RefusalPage]):
    """The calls from the inbox that were refused."""

    after: bytes | None
