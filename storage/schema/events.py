"""The events of a run's log.

Records are positional and tagged by number. A tag is never reused, and a new field goes last,
with a default, so that every stored log keeps decoding.
"""

from enum import StrEnum
from typing import TypeAlias

from msgspec import Struct

from perdure.storage.exports import public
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


class Verdict(Struct, frozen=True, array_like=True):
    """How a run ended."""

    status: RunStatus
    result: Value | None = None
    reason: str | None = None
    step: str | None = None
    error: ErrorInfo | None = None


class Carried(Struct, frozen=True, array_like=True):
    """What a step brings along from a checkpoint or from the run that is being retried."""

    result: Value | None = None  # None: the step runs again
    skipped: bool = False
    items: dict[int, Value] = {}  # a map's completed items
    salt: int = 0  # changes the idempotency key of a step that was undone or rewound
    arguments: list[Value] = []  # the items of a map that is kept whole, for its undo


class Wait(Struct, frozen=True, array_like=True):
    """What a suspended step needs in order to go on."""

    key: str  # the journal entry that it lacks
    input: str | None = None
    until: float | None = None


class Entry(Struct, frozen=True, array_like=True):
    """One answer in a step's journal. With no field set, it says that a wait's time ran out."""

    value: Value | None = None
    child: str | None = None  # the id of a called run
    verdict: Verdict | None = None  # how that run ended, once it has


class Event(Struct, array_like=True, gc=False):
    at: float


class RunStarted(Event, tag=1):
    graph: bytes
    input: Value
    nonce: bytes
    priority: int = 0
    gated_for: float = 0.0  # how long the account had stood gated; see DeadlineMoved
    queued_until: float | None = None  # set for a delay or a serial key
    scheduled_at: float | None = None
    carried: dict[int, Carried] | None = None
    trace: dict[str, str] | None = None


class RunBegan(Event, tag=2):
    """A queued run's delay is over and its serial key is free."""


class RunPaused(Event, tag=3):
    pass


class RunResumed(Event, tag=4):
    pass


class RunBlocked(Event, tag=5):
    reason: str


class RunUnblocked(Event, tag=6):
    pass


class DeadlineMoved(Event, tag=7):
    """Time that the account stood gated is given back to the run."""

    by: float
    gated_for: float


class InputSent(Event, tag=8):
    name: str
    value: Value


class ResultChosen(Event, tag=9):
    """A step returned `Succeed`. Only the nodes in flight go on."""

    value: Value
    in_flight: tuple[int, ...]
    by: int  # the node


class RunDecided(Event, tag=10):
    verdict: Verdict
    call_id: bytes | None = None  # lets a repeated cancel learn that it was the one that decided
    by: int | None = None  # the node that returned `Cancel`


class CleanupBegan(Event, tag=11):
    pass


class RunClosed(Event, tag=12):
    pass


class NodeEvent(Event):
    """An event of one node: a step, a map's item, an undo or `on_finish`."""

    node: int


class StepStarted(NodeEvent, tag=20):
    worker: str


class StepProgressed(NodeEvent, tag=21):
    done: int | float | None
    total: int | float | None
    note: str | None


class StepCompleted(NodeEvent, tag=22):
    value: Value


class StepSkipped(NodeEvent, tag=23):
    reason: str


class StepFailed(NodeEvent, tag=24):
    error: ErrorInfo


class StepRetrying(NodeEvent, tag=25):
    error: ErrorInfo
    until: float
    spends_attempt: bool


class StepLost(NodeEvent, tag=26):
    reason: str
    counted: bool
    alone: bool = False  # from now on it shares no event loop


class StepContinued(NodeEvent, tag=27):
    value: Value
    until: float | None


class StepWaiting(NodeEvent, tag=28):
    wait: Wait


class StepWoke(NodeEvent, tag=29):
    """A backoff or the delay between two rounds is over."""


class InputReceived(NodeEvent, tag=30):
    """The oldest input sent under `name` moves into the node's journal."""

    key: str
    name: str


class EntryRecorded(NodeEvent, tag=31):
    key: str
    entry: Entry


class MapExpanded(NodeEvent, tag=32):
    items: list[Value]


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
)
