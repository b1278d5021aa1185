"""The stored records that are not events. As with events, a new field goes last."""

from msgspec import Struct

from perdure.storage.schema.events import RunStatus, Verdict
from perdure.storage.schema.values import Value

SHARED_SPACE = 0  # where runs with no account live
MAX_TAGS = 16  # of one run
REPLACED = "replaced it"  # ends the reason of a run that `busy="replace"` has cancelled


class Route(Struct, frozen=True, array_like=True, gc=False):
    """All that decides which executor and queues a ready step waits for, given today's code."""

    workflow: str  # its run's
    code: str  # the workflow in whose code `function` is a key
    function: str
    alone: bool  # it needs a worker to itself, even if the function is async
    in_own_queue: bool  # the function's queue applies
    queue: str | None  # the name of an activity's queue in which it needs a place


class RouteRecord(Struct, frozen=True, array_like=True, gc=False):
    """A route of the backlog, with the number of steps that wait on it."""

    route: Route
    steps: int  # how many take it, in the backlog


class BacklogPlace(Struct, frozen=True, array_like=True, gc=False):
    """Where some ready nodes of a run wait while it is not loaded."""

    route: Route
    priority: int
    order: int  # when the first of them became ready, in microseconds
    nodes: tuple[int, ...]
    calls: dict[int, str] | None = None  # by node: the key of the call that needs `route.queue`


class RunRecord(Struct, frozen=True, array_like=True, gc=False):
    """A run's summary. It answers most reads, and decides which indexes list the run."""

    number: int  # never reused, unlike the id
    id: str
    workflow: str
    account: str | None
    space: int
    created_at: float
    status: RunStatus
    active: bool  # it has work to do now, so opening the store must revive it
    serial_key: str | None = None
    caller: int | None = None  # the run that awaits this one
    stalled: bool = False  # it cannot go on unaided
    reason: str | None = None
    wake_at: float | None = None
    verdict: Verdict | None = None  # set once no clean-up step is left
    closed_at: float | None = None
    quarantined: bool = False  # its log could not be replayed
    tags: dict[str, str] | None = None
    parent: str | None = None  # the id of the run that called or spawned it
    retry_of: str | None = None  # the id of the run that it retries
    retried: bool = False  # it has had a retry, or one superseded it; that may have expired since
    backlog: tuple[BacklogPlace, ...] = ()
    # Once it has completed, by the step's label: how many items failed, or 0 for a clean-up step.
    failures: dict[str, int] | None = None


class RunSets(Struct, frozen=True, array_like=True, gc=False):
    """Which runs of a block have each status and each common term, as bitmaps."""

    statuses: dict[RunStatus, bytes]
    terms: dict[bytes, bytes]
    spaces: list[int]  # of each run; empty if all are in the shared space


class BlockTraffic(Struct, frozen=True, array_like=True, gc=False):
    """When the runs of a block started and closed."""

    latest: float  # of those times
    closed: bytes  # a bitmap of the runs whose closing is counted
    closing: dict[int, tuple[str, RunStatus]]  # the decided runs that have yet to close
    histograms: dict[int, bytes]  # by resolution; each is decoded only if it is needed


class Account(Struct, frozen=True, array_like=True):
    """An account's gate, and the space that holds its data. A purge gives it a new space."""

    space: int
    holders: dict[str, str] = {}
    gated_since: float | None = None
    gated_before: float = 0.0
    last_release: bytes | None = None  # lets a repeated call learn that it was the one

    def gated_for(self, now: float) -> float:
        """All the time that the gate has been closed."""
        ongoing = 0.0 if self.gated_since is None else max(0.0, now - self.gated_since)
        return self.gated_before + ongoing


class Emission(Struct, frozen=True, array_like=True):
    """One value of a run's live output, and the execution that it came from."""

    step: str
    item: int | None
    round: int
    attempt: int
    execution: int
    value: Value


class ScheduleRecord(Struct, frozen=True, array_like=True):
    """A cron schedule, and how far it has got."""

    id: str
    workflow: str
    cron: str
    tz: str
    input: bytes
    account: str | None
    missed: str
    overlap: str
    space: int = SHARED_SPACE
    seen_until: float = 0.0  # no tick up to here can start a run any more
    next_at: float | None = None
    last_run: int | None = None
    paused: bool = False  # then it has no `next_at`
    skipped: int = 0  # ticks that started no run
    overlapped: tuple[int, ...] = ()  # the earlier runs that were unclosed at its last trigger


class Snapshot(Struct, frozen=True, array_like=True):
    """A cache of the fold of a log's first `records` records. Another version's is ignored."""

    version: int
    records: int
    state: bytes


class Hooks(Struct, frozen=True, array_like=True):
    """Which hooks a host has."""

    runner: bool = False
    release: bool = False
    on_failure: str | None = None  # a workflow's name


class Refusal(Struct, frozen=True, array_like=True):
    """Why a call that committed with a user's transaction was refused. It has no value."""

    row: int  # of the inbox
    at: float
    error_type: str
    message: str
    call: str  # "start" or "send"
    run_id: str
    name: str  # of the workflow, or of the input
    account: str | None = None  # of a start
