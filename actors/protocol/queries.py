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
from perdure.storage.schema.events import Carried, RunStatus, Verdict
from perdure.storage.schema.records import Emission, RunRecord
from perdure.storage.schema.values import Value


class Query(Call[T]):
    """Changes nothing, so it is answered even while commits fail."""


class RunQuery(Query[T]):
    run: RunRef


class Checkpoint(Struct, array_like=True):
    """What a run has done, with every value inline."""

    workflow: str
    input: bytes
    steps: dict[str, Carried]


class FindRun(Query[RunRecord]):
    id: str
    account: str | None
    any_account: bool


class RunPage(Struct, array_like=True):
    records: list[RunRecord]
    before: int | None  # where the next page starts, if there is one


class ListRuns(Query[RunPage]):
    status: RunStatus | None
    workflow: str | None
    account: str | None
    before: int | None


class ReadRecord(RunQuery[RunRecord]):
    pass


class AwaitRun(Query[RunRecord | None]):
    """Answers None after `timeout`, so that no wait outlives its caller for long."""

    run: RunRef
    until_idle: bool  # closed or stalled; otherwise, until the verdict is final
    timeout: float


class ReadValue(RunQuery[bytes]):
    value: Value


class ReadInfo(RunQuery[RunInfo]):
    steps: bool


class ReadFailures(RunQuery[list[Failure]]):
    pass


class ReadCheckpoint(RunQuery[Checkpoint]):
    pass


class StepResult(Struct, array_like=True):
    value: Value | None
    verdict: Verdict | None  # the run's, if that ended the wait


class AwaitStep(Query[StepResult | None]):
    run: RunRef
    step: str
    timeout: float


class ReadLastInput(RunQuery[Value | None]):
    step: str


class ReadHistory(RunQuery[list[EventView]]):
    pass


class StreamPage(Struct, array_like=True):
    items: list[tuple[int, Emission]]
    ended: bool


class ReadStream(Query[StreamPage | None]):
    run: RunRef
    after: int
    timeout: float


class KvGet(Query[bytes | None]):
    account: str | None
    key: bytes


class KvScan(Query[list[tuple[bytes, bytes]]]):
    """One page. An empty one is the last."""

    account: str | None
    prefix: bytes
    after: bytes | None


class ReadStats(Query[Stats]):
    pass


class ReadHolders(Query[dict[str, str]]):
    account: str


class ListGates(Query[dict[str, dict[str, str]]]):
    pass


class FindPurge(Query[int | None]):
    account: str


class ListPurges(Query[list[int]]):
    """One page of job ids, newest first. An empty one is the last."""

    before: int | None


class ReadPurge(Query[PurgeReport]):
    job_id: int


class AwaitPurge(Query[PurgeReport | None]):
    job_id: int
    timeout: float


class ListSchedules(Query[list[ScheduleInfo]]):
    pass
