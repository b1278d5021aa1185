"""The calls that change something. Each is answered once its change has committed."""

from msgspec import Struct

from perdure.actors.protocol.calls import Call, RunRef
from perdure.actors.protocol.code import Code
from perdure.storage.schema.events import Carried
from perdure.storage.schema.graph import PackedGraph
from perdure.storage.schema.purge_events import OrderRecord
from perdure.storage.schema.records import Hooks, RunRecord, ScheduleRecord


class FreesRoom:
    """Marks a call that is the way out of a full disk, and so may use the disk's reserve."""

    __slots__ = ()


class Register(Call[None]):
    graph: PackedGraph
    code: Code | None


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


class Flush(Call[None]):
    pass


class IssueToken(Call[int]):
    key: tuple[str, str]


class AcceptToken(Call[None]):
    key: tuple[str, str]
    token: int | None


class RevokeToken(Call[None]):
    key: tuple[str, str]
    token: int | None  # None: whichever is current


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


class CopyStore(Call[None]):
    destination: str | None  # None: compact in place


class PutSchedule(Call[None]):
    schedule: ScheduleRecord


class Unschedule(Call[None]):
    id: str


class CrashActor(Call[None]):
    name: str
