"""Every call that a host can make. Each is serialisable, and safe to send twice."""

from typing import Generic, Protocol, TypeVar

from msgspec import Struct

from perdure.actors import logs
from perdure.actors.catalog import Code
from perdure.actors.views import EventView, Failure, PurgeReport, RunInfo, ScheduleInfo, Stats
from perdure.storage.events import Carried, RunStatus, Verdict
from perdure.storage.graph import PackedGraph
from perdure.storage.purge_events import OrderRecord
from perdure.storage.records import Emission, Hooks, RunRecord, ScheduleRecord
from perdure.storage.values import Value

T = TypeVar("T", covariant=True)


class Reply(Protocol):
    """Where a call's answer goes. A `concurrent.futures.Future` is one."""

    def set_result(self, result: object, /) -> None: ...

    def set_exception(self, exception: BaseException, /) -> None: ...


def answer(reply: Reply, value: object) -> None:
    """Give a caller its result, or raise `value` to it. A reply that raises harms nobody else."""
    try:
        if isinstance(value, Exception):
            reply.set_exception(value)
        else:
            reply.set_result(value)
    except Exception as error:
        logs.error("a caller could not be given its answer", exc_info=error)


class Call(Struct, Generic[T], array_like=True, tag=True, gc=False):
    """A call whose answer is a `T`."""


class Read(Call[T]):
    """Changes nothing, so it is answered even while commits fail."""


class FreesRoom:
    """Marks a call that is the way out of a full disk, and so may use the disk's reserve."""

    __slots__ = ()


class RunRef(Struct, frozen=True, array_like=True, gc=False):
    number: int
    id: str


class RunRead(Read[T]):
    run: RunRef


class Register(Call[None]):
    graph: PackedGraph
    code: Code | None


class Checkpoint(Struct, array_like=True):
    """What a run has done, with every value inline."""

    workflow: str
    input: bytes
    steps: dict[str, Carried]


class Started(Struct, array_like=True):
    """Either the runs' numbers or, by position, the stored inputs whose bytes differ.

    In the second case nothing has started: only the caller can unpickle and compare them.
    """

    numbers: list[int]
    differing: dict[int, bytes]


class Start(Call[Started]):
    workflow: str
    graph: bytes | None  # None: the newest that was registered
    ids: list[str]
    inputs: list[bytes]
    account: str | None = None
    priority: int = 0
    serial_key: str | None = None
    delay: float | None = None
    carried: dict[str, Carried] | None = None
    trace: dict[str, str] | None = None


class Retry(Call[RunRecord]):
    run: RunRef
    from_step: str | None
    id: str


class Delete(Call[None], FreesRoom):
    run: RunRef


class Pause(Call[None]):
    run: RunRef


class Resume(Call[None]):
    run: RunRef


class Cancel(Call[bool], FreesRoom):
    run: RunRef
    reason: str
    kill: bool
    call_id: bytes


class Send(Call[None]):
    run: RunRef
    name: str
    value: bytes
    id: str
    step: str | None


class FindRun(Read[RunRecord]):
    id: str
    account: str | None
    any_account: bool


class RunPage(Struct, array_like=True):
    records: list[RunRecord]
    before: int | None  # where the next page starts, if there is one


class ListRuns(Read[RunPage]):
    status: RunStatus | None
    workflow: str | None
    account: str | None
    before: int | None


class ReadRecord(RunRead[RunRecord]):
    pass


class AwaitRun(Read[RunRecord | None]):
    """Answers None after `timeout`, so that no wait outlives its caller for long."""

    run: RunRef
    until_idle: bool  # closed or stalled; otherwise, until the verdict is final
    timeout: float


class ReadValue(RunRead[bytes]):
    value: Value


class ReadInfo(RunRead[RunInfo]):
    steps: bool


class ReadFailures(RunRead[list[Failure]]):
    pass


class ReadCheckpoint(RunRead[Checkpoint]):
    pass


class StepResult(Struct, array_like=True):
    value: Value | None
    verdict: Verdict | None  # the run's, if that ended the wait


class AwaitStep(Read[StepResult | None]):
    run: RunRef
    step: str
    timeout: float


class ReadLastInput(RunRead[Value | None]):
    step: str


class ReadHistory(RunRead[list[EventView]]):
    pass


class StreamPage(Struct, array_like=True):
    items: list[tuple[int, Emission]]
    ended: bool


class ReadStream(Read[StreamPage | None]):
    run: RunRef
    after: int
    timeout: float


class KvGet(Read[bytes | None]):
    account: str | None
    key: bytes


class KvScan(Read[list[tuple[bytes, bytes]]]):
    """One page. An empty one is the last."""

    account: str | None
    prefix: bytes
    after: bytes | None


class Flush(Call[None]):
    pass


class ReadStats(Read[Stats]):
    pass


class IssueToken(Call[int]):
    key: tuple[str, str]


class AcceptToken(Call[None]):
    key: tuple[str, str]
    token: int | None


class RevokeToken(Call[None]):
    key: tuple[str, str]
    token: int | None  # None: whichever is current


class ReadHolders(Read[dict[str, str]]):
    account: str


class ListGates(Read[dict[str, dict[str, str]]]):
    pass


class TakeGate(Call[None]):
    account: str
    holder: str
    note: str


class ReleaseGate(Call[bool]):
    account: str
    holder: str
    call_id: bytes


class NextJobId(Call[int], FreesRoom):
    pass


class EnqueuePurge(Call[int], FreesRoom):
    order: OrderRecord
    hooks: Hooks  # those of the caller, which the job will wait for


class StopPurges(Call[int | None]):
    """Answers with the job that is still running."""


class FindPurge(Read[int | None]):
    account: str


class ListPurges(Read[list[int]]):
    """One page of job ids, newest first. An empty one is the last."""

    before: int | None


class ReadPurge(Read[PurgeReport]):
    job_id: int


class AwaitPurge(Read[PurgeReport | None]):
    job_id: int
    timeout: float


class CopyStore(Call[None]):
    destination: str | None  # None: compact in place


class PutSchedule(Call[None]):
    schedule: ScheduleRecord


class Unschedule(Call[None]):
    id: str


class ListSchedules(Read[list[ScheduleInfo]]):
    pass


class CrashActor(Call[None]):
    name: str
