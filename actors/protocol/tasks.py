"""What passes between the engine and a running step. Every message is serialisable."""

from enum import IntEnum
from hashlib import blake2b
from typing import Any, TypeAlias

from msgspec import Struct

from perdure.actors.protocol.code import QueueSpec
from perdure.storage.schema.events import EarlierCall, Entry, Site, UndoCall, Verdict
from perdure.storage.schema.graph import PackedGraph, RetryPolicy
from perdure.storage.schema.values import ErrorInfo, Value


class Message(Struct, array_like=True, tag=True, gc=False):
    """Any of these messages. It is tagged with its class's name."""


# From the engine to a step.


class Task(Message):
    """One execution of a step. `token` is its fence, and names it in every other message."""

    token: int
    workflow: str
    function: str  # a key of the workflow's code
    duration_key: str  # tasks that share it run the same code, so may take as long
    shares_loop: bool
    confirm: bool  # its start must commit before it runs
    step: str
    run_id: str
    account: str | None
    nonce: bytes
    input: Value
    results: dict[str, Value | None] = {}  # of its parents
    attempt: int = 1
    round: int = 0
    state: Value | None = None
    journal: dict[str, Entry] | None = None
    item: int | None = None
    argument: Value | None = None  # a map's item
    split: str | None = None  # instead of calling the function, split this step's result
    salt: int = 0
    outcome: Verdict | None = None  # set for clean-up
    scheduled_at: float | None = None
    trace: dict[str, str] | None = None
    is_async: bool = False
    run_number: int = 0  # never reused, unlike the id
    journal_order: int = 0  # the number of the last change to its run's journals
    resumes: int = 0  # the token of a task that left its function parked
    journal_after: int = 0  # with `resumes`, `journal` has only the changes after this one
    accepted_until: int = 0  # calls recorded up to this change match whatever their arguments
    labels: dict[str, int] = {}  # how often the run has called each activity, for a function
    has_earlier_calls: bool = False  # in the run that its own retries


NO_REQUEST = -1  # in an `Asked` that wants no answer, and in an `Answer` that nobody asked for


class Answer(Message):
    """The answer to an `Asked`. It may also bring the changes to the journal, in their order."""

    token: int
    request: int
    value: Any = None
    refused: bool = False  # the execution may no longer do that, and should give up
    entries: dict[str, Entry] | None = None


class Cancelled(Message):
    """The execution's outcome will be dropped; or, if it has ended, its parked function is."""

    token: int


Notice: TypeAlias = Answer | Cancelled


# How an execution ends.


class Ending(IntEnum):
    """What a step that has returned asks for: nothing more, a new round, or an early end."""

    DONE = 0
    CONTINUE = 1
    SKIP = 2
    SUCCEED = 3
    FAIL = 4
    CANCEL = 5


class Spawn(Message):
    """A run that a step wants started."""

    id: str
    workflow: PackedGraph | str
    input: bytes
    priority: int | None = None  # None: its parent's
    serial_key: str | None = None
    delay: float | None = None
    has_given_id: bool = False  # so that another run may have it
    tags: dict[str, str] | None = None

    @property
    def workflow_name(self) -> str:
        return self.workflow if isinstance(self.workflow, str) else self.workflow.workflow


class SpawnSlices(Message):
    """Spawns that are too many to build in one turn, packed as they will be stored."""

    slices: list[Value]  # a number is the blob that `StoreSlices` gave
    samples: list[Spawn]  # one of each graph, and those whose ids may be taken


class Effects(Message):
    """All that commits together with an outcome."""

    writes: dict[bytes, bytes | None]
    reads: dict[bytes, bytes | None]  # a digest of what it saw at each key that it also writes
    spawns: list[Spawn]
    tags: dict[str, str] | None = None
    more_spawns: SpawnSlices | None = None


def kv_digest(value: bytes | None) -> bytes | None:
    """Stands for what a step read, when its settlement checks that nobody has changed it."""
    return None if value is None else blake2b(value, digest_size=16).digest()


class Returned(Message):
    """The function has returned."""

    value: bytes
    ending: Ending = Ending.DONE
    effects: Effects | None = None
    reason: str = ""
    delay: float = 0.0


class Split(Message):
    """A map's list, cut into its items."""

    items: list[bytes]


class Raised(Message):
    """The function has raised, or run past its timeout."""

    error: ErrorInfo
    retryable: bool = True
    retry_after: float | None = None
    exception: bytes | None = None  # encoded, if it can be rebuilt
    call: str | None = None  # the key of the call whose recorded error this is, or comes from


class Lost(Message):
    """The execution ended without an outcome. It is `counted` unless it was a bystander."""

    reason: str
    counted: bool = True
    alone: bool = False


class OpenCall(Message):
    """Records a wait or a sleep. It ends after `delay`, or `at` a time, or with input."""

    key: str
    site: Site | None
    delay: float | None = None  # a negative one has passed
    at: float | None = None
    only_if_answered: bool = False  # otherwise the step will suspend, and bring it along then


class Suspended(Message):
    """The step can do nothing until its journal has another answer, or a queue has room."""

    seen: int  # the number of the last change to the journal that it knows
    opening: OpenCall | None = None  # a call that is recorded only now
    is_due: bool = False  # it has an activity to begin, so it needs no answer to go on
    queue: QueueSpec | None = None  # in which that activity needs a place
    parked: bool = False  # its function stays in its worker, and need not be replayed there
    queued_call: str | None = None  # the key of the only call that may take that place


class Yielded(Message):
    """An activity has returned, and its function lets other tasks run while that commits."""

    key: str
    outcome: Returned


class CallOverdue(Message):
    """The engine ended the execution, since one of its activities outran its timeout or lease."""

    key: str
    outcome: Raised | Lost


class Missing(Message):
    """The step's code or a value's class cannot be loaded, or a replay does not match."""

    reason: str
    traceback: str = ""  # for the log
    only_arguments: bool = False  # a replayed call differs from its record in nothing else


class Killed(Message):
    """Confirms `kill`."""

    alone: bool = False


class Recalled(Message):
    """The task was taken back before it began."""


Outcome: TypeAlias = (
    Returned
    | Split
    | Raised
    | Suspended
    | Yielded
    | CallOverdue
    | Missing
    | Lost
    | Killed
    | Recalled
)


# What a step asks of its run. Each gets one Answer.


class ReadBlob(Message):
    """Asks for a large value, which is stored apart from the log."""

    blob: int


class ReadResult(Message):
    """Asks for the result of an earlier step."""

    step: str


class ReadKey(Message):
    """Asks for the committed value of a key."""

    key: bytes


class ReadKeys(Message):
    """Asks for a page of the committed keys under a prefix."""

    prefix: bytes
    after: bytes | None


class ReadTags(Message):
    """Asks for the tags that the run has now."""


class ConfirmStart(Message):
    """Asks to be answered once the step's start has committed."""


class ReadChild(Message):
    """Asks for the workflow of a child run, if that still exists."""

    id: str


class FindClash(Message):
    """Asks for the position of the first spawn whose id is another's, if there is one."""

    spawns: list[tuple[str, str]]  # each an id and a workflow


class StoreSlices(Message):
    """Asks for packed spawns to be stored ahead of the outcome, and for the number of each blob."""

    slices: list[bytes]


class ReadChildStart(Message):
    """Asks for the workflow and the input of a child run, if that still exists."""

    id: str


class ReadEarlierCalls(Message):
    """Asks for the `EarlierCall`s of the step's present round, by key."""


class Follow(Message):
    """Asks for the changes to the journal after this one, and for later answers as they come."""

    after: int


class Remember(Message):
    """Records an answer that the step has worked out itself."""

    key: str
    value: bytes | None
    site: Site | None = None
    error: ErrorInfo | None = None


class RecordTime(Message):
    """Records the present time, for `ctx.now`."""

    key: str
    site: Site | None


class RecordOutput(Message):
    """A workflow function's `emit`."""

    key: str
    site: Site | None
    value: bytes


class RecordSpawn(Message):
    """A workflow function's `spawn`."""

    key: str
    site: Site | None
    child: Spawn


class RecordTags(Message):
    """A workflow function's `tag`."""

    key: str
    site: Site | None
    tags: dict[str, str]


class KeepAnswer(Message):
    """A call of a retry takes the answer that it had in the run that is retried."""

    key: str
    site: Site
    answer: Entry
    activity: str | None = None
    undo: UndoCall | None = None


class CallChild(Message):
    """Starts a child and awaits it. With `activity`, that is one with an executor of its own."""

    key: str
    site: Site | None
    child: Spawn
    activity: str | None = None
    undo: UndoCall | None = None
    continues: EarlierCall | None = None  # the same call, in the run that is retried


class BeginActivity(Message):
    """Asks to begin an attempt. The answer is whether it may, which it cannot in a full queue."""

    key: str
    site: Site
    activity: str
    policy: RetryPolicy
    timeout: float | None = None
    lease: float | None = None
    queue: QueueSpec | None = None
    undo: UndoCall | None = None


class EndActivity(Message):
    """An attempt's outcome. The answer says whether the next activity must ask before it begins."""

    key: str
    outcome: Returned | Raised


class CancelCall(Message):
    """The caller no longer waits for this call."""

    key: str


class ReopenCall(Message):
    """A call that is recorded as cancelled is awaited after all."""

    key: str


Lookup: TypeAlias = (
    ReadBlob
    | ReadResult
    | ReadKey
    | ReadKeys
    | ReadChild
    | ReadChildStart
    | ReadEarlierCalls
    | ReadTags
    | FindClash
)
Recording: TypeAlias = (
    OpenCall
    | Remember
    | RecordTime
    | RecordOutput
    | RecordSpawn
    | RecordTags
    | CallChild
    | KeepAnswer
)
JournalRequest: TypeAlias = (
    Recording | BeginActivity | EndActivity | CancelCall | ReopenCall | Follow
)
Question: TypeAlias = Lookup | ConfirmStart | StoreSlices | JournalRequest


# From a step to the engine.


class Began(Message):
    """The step's code is loaded, and is about to run."""

    token: int
    worker: str


class Progressed(Message):
    """A call of `ctx.progress`."""

    token: int
    done: int | float | None
    total: int | float | None
    note: str | None
    call: str | None = None  # the key of the activity's call that it comes from


class Emitted(Message):
    """A call of `ctx.emit`, from a step or an activity."""

    token: int
    value: bytes
    call: str | None = None


class Asked(Message):
    """A question, with the number that its `Answer` must quote."""

    token: int
    request: int
    question: Question


class Ended(Message):
    """An execution's last report."""

    token: int
    outcome: Outcome
    seconds: float = 0.0
    worker: str | None = None  # if set, this stands for its `Began` too


Report: TypeAlias = Began | Progressed | Emitted | Asked | Ended
