"""One dispatch of a step, from its offer to its end, and the executors that run it."""

from typing import TYPE_CHECKING, Protocol, TypeAlias

from msgspec import Struct

from perdure.actors.actor import Mailbox
from perdure.actors.clock import Timer
from perdure.actors.tasks import Lost, Notice, Outcome, Report, Task

if TYPE_CHECKING:
    from perdure.actors.admission import Limit

Lane: TypeAlias = tuple[str, bool]  # one kind of room in an executor: a worker, or its event loop

INTERRUPTED = Lost("it was interrupted", counted=False)


class Executor(Protocol):
    """The part of `TaskExecutor` that the engine uses, and where each method is described."""

    def submit(self, task: Task) -> bool: ...

    def flush(self) -> None: ...

    def notify(self, notice: Notice) -> None: ...

    def kill(self, token: int) -> None: ...

    def recall(self) -> None: ...

    def workers(self) -> dict[str, int]: ...


class Execution(Struct, eq=False):
    owner: Mailbox
    node: int
    task: Task
    executor: str
    priority: int = 0
    limits: "tuple[Limit, ...]" = ()
    timeout: float | None = None
    lease: float | None = None

    order: int = 0  # its place among equals, kept if it is recalled
    wanted: bool = True  # False once its owner has withdrawn it
    launched: bool = False
    began_at: float | None = None
    worker: str = ""
    announced: bool = False  # its owner has recorded its start
    killed_as: Outcome | None = None  # what its end will count as, once it is being killed
    refused_to_stop: bool = False  # killing it took the whole event loop
    timeout_timer: Timer | None = None
    lease_timer: Timer | None = None

    @property
    def lane(self) -> Lane:
        return self.executor, self.task.shares_loop


class Reported(Struct, gc=False):
    """A step's report, on its way through the fence to its owner."""

    execution: Execution
    report: Report
