"""What a worker and its pool say to each other, and the descriptors that carry it."""

from typing import Any, NamedTuple, TypeAlias

from perdure.actors.protocol.tasks import Message, Notice, Report, Task

TICKET_SIZE = 8
# The words of the activity file. Each is a token or 0: that of the async step which has the event
# loop, of one whose code is being loaded, and of the last step whose `Began` was held back.
ON_THE_LOOP, LOADING, BEGUN = range(3)
ACTIVITY_SIZE = 3 * TICKET_SIZE
GARBAGE = "sent something that is not a message"


class Pipes(NamedTuple):
    """The descriptors that a worker is started with.

    A worker begins a task only if it can read that task's token from `tickets`. The pool takes
    tasks back by reading the same pipe, so each is either begun or recalled, and never both.
    """

    orders: int
    notices: int  # read by a thread of its own, since the main one may be in a step
    reports: int
    tickets: int
    lifeline: int  # never written to; its closing means that the host is dead
    activity: int  # a file that says whose code is running, for when the worker cannot
    lock: int  # the owner's; while a worker lives, no other system takes over
    stderr: int  # the host's; until the worker is ready, its own is a pipe that the host reads


class Load(Message):
    """A workflow's packed code, for the tasks that follow."""

    workflow: str
    shipment: bytes


class SetLevels(Message):
    """The host's log levels, by logger."""

    levels: dict[str, int]


class ExpectShort(Message):
    """Whether the plain tasks that follow should end at once.

    The `Began` of such a task waits for its next report, and is merged with its `Ended`.
    """

    is_short: bool


class Stop(Message):
    """Cancel an async step."""

    token: int


class Served(Message):
    """The answer to a `Log` or a `Fetch`."""

    request: int
    value: bytes | None


class EarlyOutput(Message):
    """What the worker wrote to standard error before it was ready."""

    data: bytes


class Ready(Message):
    """The worker has started, and reads its orders."""


class Exporting(Message):
    """A worker on its way out has begun, or finished, exporting its spans."""

    is_under_way: bool


class Log(Message):
    """Asks the host to handle a log record."""

    request: int
    fields: dict[str, Any]


class Fetch(Message):
    """Asks for a name in the host's `__main__`."""

    request: int
    name: str


Order: TypeAlias = Task | Load | SetLevels | ExpectShort
Notification: TypeAlias = Notice | Stop | Served | EarlyOutput
ServiceRequest: TypeAlias = Log | Fetch
FromWorker: TypeAlias = Report | Ready | Exporting | ServiceRequest
