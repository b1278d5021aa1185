"""The one record of a task in flight, and the messages that are about it."""

from typing import TypeAlias

from msgspec import Struct

from perdure.actors.core.actor import ActorRef
from perdure.actors.core.clock import Timer
from perdure.actors.protocol.tasks import Lost, Outcome, Report, Task

Lane: TypeAlias = tuple[str, bool]  # one kind of room in an executor: a worker, or its event loop
Place: TypeAlias = "tuple[int, int, Execution]"  # in a heap: minus the priority, then the order

INTERRUPTED = Lost("it was interrupted", counted=False)


class Limit:
    """A number of places that executions share, and the heap of those that wait for one."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self.parked: list[Place] = []


class RunningCall(Struct):
    """What an activity holds while it runs inside an execution."""

    limits: tuple[Limit, ...]
    lease: float | None
    timeout_timer: Timer | None = None
    lease_timer: Timer | None = None


class Execution(Struct, eq=False):
    """One dispatch of a step, from its offer until its owner has taken in how it ended.

    The owner fills in the first group of fields. Only `dispatch/` changes the second.
    """

    owner: ActorRef
    node: int  # which of its owner's it is
    task: Task
    executor: str
    priority: int = 0
    limits: tuple[Limit, ...] = ()
    timeout: float | None = None
    lease: float | None = None
    reserved: tuple[Limit, ...] = ()  # those of its limits that are for its next activity
    reserved_for: str | None = None  # the key of that call, unless any may take them

    order: int = 0  # its place among equals, kept if it is recalled
    wanted: bool = True  # False once its owner has withdrawn it
    launched: bool = False
    began_at: float | None = None
    worker: str = ""
    killed_as: Outcome | None = None  # what its end will count as, once it is being killed
    may_have_gap: bool = False  # its owner crashed, and may have dropped one of its reports
    refused_to_stop: bool = False  # killing it took the whole event loop
    timeout_timer: Timer | None = None
    lease_timer: Timer | None = None
    calls: dict[str, RunningCall] | None = None  # by key

    @property
    def lane(self) -> Lane:
        return self.executor, self.task.shares_loop


class Reported(Struct, gc=False):
    """A step's report, on its way through the fence to its owner."""

    execution: Execution
    report: Report


class Dispatch(Struct):
    """Asks the fence actor to launch whatever can be admitted, each step with a new token."""

    only: ActorRef | None = None  # if set, no other actor's steps


class Revoke(Struct):
    """Tells the fence actor that a token may write nothing more."""

    execution: Execution
    token: int
