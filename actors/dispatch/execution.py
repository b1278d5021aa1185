"""The one record of a task in flight, and the messages that are about it."""

from collections import deque
from typing import ClassVar, NamedTuple, TypeAlias

from msgspec import Struct, field

from perdure.actors.core.actor import ActorRef
from perdure.actors.core.clock import Timer
from perdure.actors.dispatch.turns import Turns
from perdure.actors.protocol.tasks import Lost, Outcome, Report, Task
from perdure.storage.schema.records import SHARED_SPACE, Route

Lane: TypeAlias = tuple[str, bool]  # one kind of room in an executor: a worker, or its event loop

INTERRUPTED = Lost("it was interrupted", counted=False)


class Limit:
    """A number of places that executions share, and those that wait for one."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self.parked: dict[Lane, Turns[Ready]] = {}  # none is empty
        self.woken: dict[Lane, Ready] = {}  # back in its lane, for a place that is free


class Ready(Struct, eq=False):
    """What waits in admission."""

    is_placeholder: ClassVar[bool] = False
    lane: Lane
    account: str | None
    priority: int
    order: int = 0  # its place among its account's, kept if it is recalled
    limits: tuple[Limit, ...] = ()
    wanted: bool = True  # False once it has been withdrawn
    has_turn: bool = False  # it has come to the front of the backlog, and does not go back there
    ticket: int = 0  # its place among those with the same `order`, which it keeps as well


class Placeholder(Ready, kw_only=True):
    """Stands for a line of the backlog, whose first entry has the key `key`."""

    is_placeholder: ClassVar[bool] = True
    key: bytes
    route: Route


class Needs(NamedTuple):
    """What a ready node waits for."""

    lane: Lane
    queue: str | None  # its own
    awaited: str | None  # that of its next activity, or of a key
    undoes_call: bool  # which has another route in the backlog
    map: int | None  # if it is an item of a large one


class RunningCall(Struct):
    """What an activity holds while it runs inside an execution."""

    limits: tuple[Limit, ...]
    lease: float | None
    timeout_timer: Timer | None = None
    lease_timer: Timer | None = None


class Execution(Ready, kw_only=True):
    """One dispatch of a step, from its offer until its owner has taken in how it ended.

    The owner fills in the first group of fields. Only `dispatch/` changes the second.
    """

    owner: ActorRef
    node: int  # which of its owner's it is
    task: Task
    executor: str
    space: int = SHARED_SPACE
    timeout: float | None = None
    lease: float | None = None
    reserved: tuple[Limit, ...] = ()  # those of its limits that are for its next activity
    reserved_for: str | None = None  # the key of that call, unless any may take them
    queue: str | None = None  # the name of its own
    reserved_in: str | None = None  # and that of the queue in which it has waited for `reserved`
    stored_ahead: tuple[int, ...] = ()  # the blobs of spawns that it has sent before its outcome
    needs: Needs | None = None  # if it was offered from a window

    launched: bool = False
    began_at: float | None = None
    worker: str = ""
    killed_as: Outcome | None = None  # what its end will count as, once it is being killed
    follows: bool = False  # it has asked to be sent answers as they come
    may_have_gap: bool = False  # its owner crashed, and may have dropped one of its reports
    refused_to_stop: bool = False  # killing it took the whole event loop
    timeout_timer: Timer | None = None
    lease_timer: Timer | None = None
    calls: dict[str, RunningCall] | None = None  # by key
    contested: str | None = None  # the queue of the last key that it conflicted on or waited for

    def has_waited_for(self, lane: Lane, queue: str | None) -> bool:
        """Whether a step with these needs no executor or queue that this one did not."""
        return lane == self.lane and queue in (None, self.queue)


class Window(Struct, eq=False):
    """A run's many ready nodes that have the same `Needs`. Only the first are on offer."""

    workflow: str
    queue: str | None  # in which they count as ready
    offered: deque[Execution] = field(default_factory=deque)
    deferred: dict[int, int] = {}  # each node's order, oldest first


class Windows(Struct, eq=False):
    """Those of one run. There may be many, so only the ones that are `due` are looked at."""

    by_needs: dict[Needs, Window] = {}
    due: dict[Needs, None] = {}
    holding: set[Needs] = set()  # those for a key that have deferred nodes


class Reported(Struct, gc=False):
    """A step's report, on its way through the fence to its owner."""

    execution: Execution
    report: Report


class Reports(Struct, gc=False):
    """All the reports of one turn, for the fence actor."""

    each: list[Reported]


class Dispatch(Struct):
    """Asks the fence actor to launch whatever can be admitted, each step with a new token."""

    only: ActorRef | None = None  # if set, no other actor's steps
    may_load: bool = False  # it may stop for the backlog, which the sender will then load


class Revoke(Struct):
    """Tells the fence actor that a token may write nothing more."""

    execution: Execution
    token: int
