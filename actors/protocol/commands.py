"""The calls that change something. Each is answered once its change has committed."""

from msgspec import Struct

from perdure.actors.protocol.calls import Call, RunRef
from perdure.actors.protocol.code import Code
from perdure.storage.schema.events import Inherited
from perdure.storage.schema.graph import PackedGraph
from perdure.storage.schema.purge_events import OrderRecord
from perdure.storage.schema.records import Hooks, Refusal, RunRecord, ScheduleRecord


class FreesRoom:
    """Marks a command that frees disk space, and so may use the reserve on a full disk."""

    __slots__ = ()


class Register(Call[None]):
    """Store a workflow's graph and, if there is `code`, make it what the runs execute."""

    graph: PackedGraph
    code: Code | None


class Started(Struct, array_like=True):
    """The answer to `Start`: the runs' numbers, or else the inputs that may conflict.

    `differing` maps a position to the stored input of the run that has that id, where its bytes
    differ. Then nothing has started: only the caller can unpickle and compare them.
    """

    numbers: list[int]
    differing: dict[int, bytes]
    joined: str | None = None  # the id of the run that the start joined, in place of its own


class Start(Call[Started]):
    """Start a run for each id and input. An id that exists gives the run that has it."""

    workflow: str
    graph: bytes | None  # None: the newest that was registered
    ids: list[str]
    inputs: list[bytes]
    account: str | None = None
    priority: int = 0
    serial_key: str | None = None
    delay: float | None = None
    inherited: dict[str, Inherited] | None = None
    trace: dict[str, str] | None = None
    tags: dict[str, str] | None = None
    busy: str = "queue"  # "join" and "replace" are for one run, with a serial key
    has_arguments: bool = False  # its input stands for a function's arguments


class Retry(Call[RunRecord]):
    """Start the run `id` from a closed run, keeping the steps that completed."""

    run: RunRef
    from_step: str | None
    id: str
    only_first: bool = False  # refuse if the run has had a retry


class Delete(Call[None], FreesRoom):
    """Delete a closed run. It is not an error if the run is already gone."""

    run: RunRef


class Pause(Call[None]):
    """Start no more steps of a run until it is resumed."""

    run: RunRef


class Resume(Call[None]):
    """End a run's pause, or try a blocked run again."""

    run: RunRef


class RetryNow(Call[None]):
    """End a run's backoffs."""

    run: RunRef


class CompleteStep(Call[bytes | None]):
    """Settle a step by hand. If that was done before, the answer is the value that it was given."""

    run: RunRef
    step: str
    item: int | None
    value: bytes


class Cancel(Call[bool], FreesRoom):
    """Cancel a run. The answer is whether this call, known by `call_id`, decided its outcome."""

    run: RunRef
    reason: str
    kill: bool
    call_id: bytes


class Send(Call[None]):
    """Give a run the input `name`. A second one with the same `id` does nothing."""

    run: RunRef
    name: str
    value: bytes
    id: str
    step: str | None


class Flush(Call[None]):
    """Commit the buffered status updates now."""


class IssueToken(Call[int]):
    """Issue a fencing token for `key`, which supersedes any earlier one."""

    key: tuple[str, str]


class AcceptToken(Call[None]):
    """Consume the token if it is the current one for `key`, or raise `CompletionRejected`."""

    key: tuple[str, str]
    token: int | None


class RevokeToken(Call[None]):
    """Withdraw a fencing token, if it is the current one for `key`."""

    key: tuple[str, str]
    token: int | None  # None: whichever is current


class TakeGate(Call[None]):
    """Lock an account in the name of `holder`."""

    account: str
    holder: str
    note: str


class ReleaseGate(Call[bool]):
    """Release the hold of `holder`. The answer is whether there was one."""

    account: str
    holder: str
    call_id: bytes


class NextJobId(Call[int], FreesRoom):
    """Reserve an id for a purge job."""


class EnqueuePurge(Call[int], FreesRoom):
    """Lock an account and queue its purge. The answer is the job's id."""

    order: OrderRecord
    hooks: Hooks  # those of the caller, which the job will wait for


class StopPurges(Call[int | None]):
    """Start no more purges until the next open. The answer is the job that is running."""


class CopyStore(Call[None]):
    """Copy the live records: a backup to `destination`, or a compaction."""

    destination: str | None  # None: compact in place


class CollectGarbage(Call[None]):
    """Delete the records of the runs and accounts that are gone, so that no copy has them."""


class NoteRefusals(Call[None]):
    """Store why calls from the inbox were refused."""

    refusals: list[Refusal]


class PutSchedule(Call[None]):
    """Create a schedule, or replace the one with its id."""

    schedule: ScheduleRecord


class Unschedule(Call[None]):
    """Remove a schedule, if it exists."""

    id: str


class PauseSchedule(Call[None]):
    """Start no run at a schedule's ticks until it is resumed."""

    id: str


class ResumeSchedule(Call[None]):
    """End a schedule's pause. It goes on from its next tick."""

    id: str


class TriggerSchedule(Call[RunRecord]):
    """Start a run of a schedule now. A second one with the same `call_id` gives the same run."""

    id: str
    call_id: bytes


class CrashActor(Call[None]):
    """Crash an actor on purpose, for `perdure.testing.crash_actor`."""

    name: str
