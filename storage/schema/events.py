"""The events of a run's log.

Records are positional and tagged by number. A tag is never reused, and a new field goes last,
with a default, so that every stored log keeps decoding.
"""

from enum import IntEnum, StrEnum
from typing import TypeAlias

from msgspec import Struct

from perdure.storage.exports import public
from perdure.storage.schema.graph import RetryPolicy, StepSpec
from perdure.storage.schema.values import ErrorInfo, Value


@public
class RunStatus(StrEnum):
    """Where a run stands. When several apply, the first in this order is the run's status."""

    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    BLOCKED = "blocked"
    PAUSED = "paused"
    QUEUED = "queued"
    WAITING = "waiting"
    RUNNING = "running"


DECIDED = (RunStatus.COMPLETED, RunStatus.FAILED, RunStatus.CANCELLED)


class Verdict(Struct, frozen=True, array_like=True, gc=False):
    """How a run ended."""

    status: RunStatus
    result: Value | None = None
    reason: str | None = None
    step: str | None = None
    error: ErrorInfo | None = None
    exception: bytes | None = None  # the error itself, encoded, if it is small and can be rebuilt


class Wait(Struct, frozen=True, array_like=True):
    """What a suspended step waits for. If that is several things, the one that is shown."""

    key: str  # the journal entry that it lacks
    input: str | None = None
    until: float | None = None


class Site(Struct, frozen=True, array_like=True, omit_defaults=True):
    """What a durable call was made with, beyond the kind and the name that are in its key."""

    replayed: bool = False  # a workflow function made it, and not a graph's step
    digest: bytes = b""  # of those of its arguments that are plain data
    label: str = ""  # what an activity's call is shown as
    after: str = ""  # the key of the call before it in its branch
    inputs: tuple[str, ...] = ()  # the names under which a wait takes input
    workflow: str = ""  # that of a child
    nonce: bytes | None = None  # a child's, so that a retry has its keys even once it has expired
    salt: int = 0  # changes the idempotency key of a call that a retry makes anew


class AttemptState(IntEnum):
    """Where an activity's call stands, until it has its answer."""

    DUE = 0
    RUNNING = 1
    BACKOFF = 2
    LOST = 3  # and due again
    EXHAUSTED = 4  # until a person resumes its run


class Attempts(Struct, frozen=True, array_like=True, omit_defaults=True):
    """The count that an activity's call keeps apart from its caller's."""

    policy: RetryPolicy
    state: AttemptState
    attempt: int = 1
    losses: int = 0
    error: ErrorInfo | None = None  # of the last attempt, or why it was lost


class Entry(Struct, frozen=True, array_like=True, omit_defaults=True):
    """One durable call in a step's journal. With no field set, it says that its time ran out."""

    value: Value | None = None  # the answer; beside an `error`, the exception itself
    child: str | None = None  # the id of a called run
    verdict: Verdict | None = None  # how that run ended, once it has
    site: Site | None = None  # stored with a call's first event, and kept from then on
    open: bool = False  # it has no answer yet
    attempts: Attempts | None = None
    until: float | None = None  # when an open call's timeout, sleep or backoff ends
    error: ErrorInfo | None = None
    cancelled: bool = False  # its caller gave up on it, and must not be given its answer
    # The rest is set by the fold. Each input, and each change to a journal, has the next number.
    input: tuple[str, int] | None = None  # the name and the number of the input that it took
    born: int = 0  # the number of its first change
    order: int = 0  # the number of its latest

    @property
    def is_answered(self) -> bool:
        return not self.open and (self.child is None or self.verdict is not None)

    @property
    def is_exhausted(self) -> bool:
        return self.attempts is not None and self.attempts.state is AttemptState.EXHAUSTED

    @property
    def is_held_back(self) -> bool:
        """For an activity's call: whether its next attempt must wait, for a time or a person."""
        return self.until is not None or self.is_exhausted


class UndoCall(Struct, frozen=True, array_like=True):
    """How to undo one call of an activity."""

    spec: StepSpec  # the activity's policies, under the call's label
    arguments: Value  # which activity it is, and what it was called with
    is_async: bool
    queue: tuple[str, int | None, int | None, float] | None = None
    workflow: str | None = None  # the activity's own, if it does not run in its caller's worker
    queue_by_account: bool = False


class EarlierCall(Struct, frozen=True, array_like=True, omit_defaults=True):
    """A call of the run that is being retried, which the retry may or may not make again."""

    site: Site  # its `salt` and `nonce` are those that the call is to have now
    answer: Entry | None = None  # if it completed, and that still stands
    child: str | None = None  # the run to go on from
    must_match: bool = False  # it completed before the failure, so no other may come in its place
    is_early: bool = False  # it was made before some that are kept, in another branch
    place: int = 0  # how many calls of its kind and name had been made before it in its round


NO_ITEM = -1


class PartialWork(Struct, frozen=True, array_like=True):
    """What a step or an item had done, in the run that is being retried, short of completing."""

    round: int = 0
    state: Value | None = None
    journal: dict[str, Entry] = {}  # the answers that a function must replay, or a step's patches
    earlier: dict[str, EarlierCall] = {}  # its other calls, from this round on
    inputs: list[tuple[str, Value]] = []  # those that it took, and is to be given again


class KeptUndo(Struct, frozen=True, array_like=True):
    """The undo of a call whose result a retry keeps."""

    place: int  # among its run's undos, oldest first
    key: str  # of the call in its step's journal; empty if that journal is not kept
    undo: UndoCall
    result: Value | None


class Inherited(Struct, frozen=True, array_like=True, omit_defaults=True):
    """What a step brings along from a checkpoint or from the run that is being retried."""

    result: Value | None = None  # None: the step runs again
    skipped: bool = False
    items: dict[int, Value] = {}  # a map's completed items
    salt: int = 0  # changes the idempotency key of a step that was undone or rewound
    arguments: list[Value] = []  # the items of a map that is kept whole, for its undo
    partial: dict[int, PartialWork] = {}  # of one that runs again: by item, or under NO_ITEM
    undos: list[KeptUndo] = []


class FailedUndo(Struct, frozen=True, array_like=True):
    """A run whose clean-up failed, so that nobody knows whether its work stands."""

    number: int
    id: str
    step: str  # the first undo that failed


class Event(Struct, array_like=True, gc=False):
    """Something that has happened to a run, at a wall-clock time."""

    at: float


class RunStarted(Event, tag=1):
    """The first event of every log: all that the run was created with."""

    graph: bytes
    input: Value
    nonce: bytes
    priority: int = 0
    gated_for: float = 0.0  # how long the account had stood gated; see DeadlineMoved
    queued_until: float | None = None  # set for a delay or a serial key
    scheduled_at: float | None = None
    inherited: dict[int, Inherited] | None = None
    trace: dict[str, str] | None = None
    tags: dict[str, str] | None = None
    retry_of: str | None = None
    is_alert: bool = False  # it is `on_failure`, or descends from that
    failed_undo: FailedUndo | None = None  # a retry is blocked until a person has settled that


class RunBegan(Event, tag=2):
    """A queued run's delay is over and its serial key is free."""


class RunPaused(Event, tag=3):
    """No more steps are dispatched until it is resumed."""


class RunResumed(Event, tag=4):
    """Its pause is over."""


class RunBlocked(Event, tag=5):
    """The run cannot go on with the present code, or without a person."""

    reason: str
    arguments_of: int | None = None  # the node whose replay differs only in a call's arguments
    needs_person: bool = False  # so new code does not lift it


class RunUnblocked(Event, tag=6):
    """It gets another chance."""

    accepted_for: int | None = None  # a person accepts this node's answers, whatever the arguments
    settles_undo: bool = False  # its `failed_undo` is in doubt no longer


class DeadlineMoved(Event, tag=7):
    """Time that the account stood gated is given back to the run."""

    by: float
    gated_for: float


class InputSent(Event, tag=8):
    """Input has arrived. It is kept until a wait takes it."""

    name: str
    value: Value


class ResultChosen(Event, tag=9):
    """A step returned `Succeed`. Only the nodes in flight go on."""

    value: Value
    in_flight: tuple[int, ...]
    by: int  # the node


class RunDecided(Event, tag=10):
    """The run has its outcome, which never changes."""

    verdict: Verdict
    call_id: bytes | None = None  # lets a repeated cancel learn that it was the one that decided
    by: int | None = None  # the node that returned `Cancel`


class CleanupBegan(Event, tag=11):
    """Its undos and its `on_finish` may run."""


class RunClosed(Event, tag=12):
    """Nothing of the run is left to execute."""


class RunTagged(Event, tag=13):
    """The run gains these tags, or new values for them."""

    tags: dict[str, str]


class SpawnsStored(Event, tag=14):
    """A step has spawned more runs than are built at once. These are the others, in slices."""

    slices: list[Value]


class SpawnsBuilt(Event, tag=15):
    """The runs of the oldest stored slice now exist, and the slice itself is deleted."""


class CancelsDeferred(Event, tag=16):
    """Of the children that are out, only the first `sent` have been cancelled so far."""

    sent: int
    kill: bool


class CancelsSent(Event, tag=17):
    """So many more of them have been."""

    count: int


class NodeEvent(Event):
    """An event of one node: a step, a map's item, an undo or `on_finish`."""

    node: int


class StepStarted(NodeEvent, tag=20):
    """An execution has begun. A crash may lose this event."""

    worker: str


class StepProgressed(NodeEvent, tag=21):
    """A call of `ctx.progress`. A crash may lose this event."""

    done: int | float | None
    total: int | float | None
    note: str | None
    call: str | None = None  # the key of an activity's call, if the progress is that call's


class StepCompleted(NodeEvent, tag=22):
    """The step has its result."""

    value: Value


class StepSkipped(NodeEvent, tag=23):
    """The step has ended with no result, and those after it go on."""

    reason: str


class StepFailed(NodeEvent, tag=24):
    """The step has failed for good."""

    error: ErrorInfo
    exception: bytes | None = None
    call: str | None = None  # the key of the call whose recorded error this is, or comes from


class StepRetrying(NodeEvent, tag=25):
    """An attempt has failed, and the next is due at `until`."""

    error: ErrorInfo
    until: float
    spends_attempt: bool


class StepLost(NodeEvent, tag=26):
    """An execution has ended with no outcome, so the step runs again."""

    reason: str
    counted: bool
    alone: bool = False  # from now on it shares no event loop


class StepContinued(NodeEvent, tag=27):
    """A round is over. The next begins with `value` as its state."""

    value: Value
    until: float | None


class StepWaiting(NodeEvent, tag=28):
    """The step is suspended."""

    wait: Wait


class StepWoke(NodeEvent, tag=29):
    """The step is ready again: after a backoff, a delay between rounds, or letting others run."""


class InputReceived(NodeEvent, tag=30):
    """The oldest input sent under `name` moves into the node's journal."""

    key: str
    name: str


class EntryRecorded(NodeEvent, tag=31):
    """A call has its answer, or has started its child."""

    key: str
    entry: Entry


class MapExpanded(NodeEvent, tag=32):
    """A map has its items, each of which becomes a node."""

    items: list[Value]


class EntryChanged(NodeEvent, tag=33):
    """A call was made or cancelled, or an attempt of an activity began or ended, with no answer."""

    key: str
    entry: Entry


class UndoRegistered(NodeEvent, tag=34):
    """An activity with an `undo` is called. That is owed once the call has begun."""

    key: str
    undo: UndoCall


class StepExhausted(NodeEvent, tag=35):
    """The step's attempts are spent, and it waits for a person."""

    error: ErrorInfo


class StepSettled(NodeEvent, tag=36):
    """A person has completed the step or, with `key`, one of its calls of an activity."""

    value: Value
    key: str | None = None


class StepInherited(NodeEvent, tag=37):
    """A step of a retry goes on from its `PartialWork`. The answers that it keeps come next."""

    round: int
    value: Value | None  # the state of that round


RunEvent: TypeAlias = (
    RunStarted
    | RunBegan
    | RunPaused
    | RunResumed
    | RunBlocked
    | RunUnblocked
    | DeadlineMoved
    | InputSent
    | ResultChosen
    | RunDecided
    | CleanupBegan
    | RunClosed
    | RunTagged
    | SpawnsStored
    | SpawnsBuilt
    | CancelsDeferred
    | CancelsSent
    | StepStarted
    | StepProgressed
    | StepCompleted
    | StepSkipped
    | StepFailed
    | StepRetrying
    | StepLost
    | StepContinued
    | StepWaiting
    | StepWoke
    | InputReceived
    | EntryRecorded
    | MapExpanded
    | EntryChanged
    | UndoRegistered
    | StepExhausted
    | StepSettled
    | StepInherited
)
