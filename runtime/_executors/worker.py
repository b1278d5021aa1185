"""A worker as its pool sees it, whether it is a local process or on another machine."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from perdure._executors.durations import DurationEstimator
from perdure._executors.exits import ExitDeadline
from perdure._executors.protocol import ExecutorHost
from perdure._os.streams import MessageWriter
from perdure._worker import wire
from perdure.actors.protocol import tasks
from perdure.actors.protocol.code import Code


class WorkerContext(NamedTuple):
    """What a pool gives each of its workers."""

    host: ExecutorHost
    durations: DurationEstimator
    serve: Callable[[wire.ServiceRequest, Callable[[wire.Served], object]], None]
    on_ready: Callable[[], None]
    on_start_failure: Callable[[str], None]  # why it died before it was ready, or is slow
    on_gone: Callable[[Any], None]  # it is given the worker


class Worker(ABC):
    """Holds tasks from `give` until they end. Its tasks are all plain, or all share an event loop.

    Messages to it are buffered until `flush`.
    """

    orders: MessageWriter  # for tasks, and what they need first
    notices: MessageWriter  # for what must arrive while a task runs

    def __init__(self, context: WorkerContext) -> None:
        self._context, self._host = context, context.host
        self.name: str | None = None  # for people to read; None until it is known
        self.tasks: dict[int, tasks.Task] = {}  # by token, oldest first
        self.parked: set[int] = set()  # the tokens of ended tasks whose functions it keeps
        self.in_service = False  # it may be given tasks
        self.shares_loop = False  # which kind of tasks it holds
        self.is_batching = False  # its tasks are expected to end soon, so more may queue behind
        self.exit_deadline: ExitDeadline | None = None  # set once it has been asked to exit
        self._loaded: dict[str, Code] = {}
        self._levels: dict[str, int] = {}

    def give(self, task: tasks.Task, code: Code, levels: dict[str, int], is_short: bool) -> None:
        """Send a task, after its code and the host's log levels if the worker lacks those."""
        if is_new_code := self._loaded.get(task.workflow) is not code:
            self._loaded[task.workflow] = code
            self.orders.put(wire.Load(task.workflow, code.shipment))
        if self._levels is not levels:
            self._levels = levels
            self.orders.put(wire.SetLevels(levels))
        if not self.tasks:
            self.shares_loop, self.is_batching = task.shares_loop, is_short
        self._send_task(task, is_short, is_new_code)
        self.tasks[task.token] = task

    def notify(self, notice: tasks.Notice) -> None:
        self.notices.put(notice)
        if type(notice) is tasks.Cancelled:
            self.parked.discard(notice.token)

    @abstractmethod
    def flush(self) -> None: ...

    @abstractmethod
    def kill(self, token: int) -> None:
        """End one of its tasks, with the whole process if need be."""

    @abstractmethod
    def recall(self) -> None:
        """End as `Recalled` each task that has not begun."""

    @abstractmethod
    def renew(self) -> None:
        """Run no later task in the present interpreter, whose modules are out of date."""

    @abstractmethod
    def dismiss(self) -> None:
        """Have it go. If it is idle, it has until `exit_deadline` to export its spans and exit."""

    @abstractmethod
    def poll(self) -> bool:
        """Take in its messages while the host's loop no longer runs. False once it has gone."""

    @abstractmethod
    def close(self) -> None:
        """Release all that the host holds of it. This may block."""

    @abstractmethod
    def _send_task(self, task: tasks.Task, is_short: bool, is_new_code: bool) -> None: ...

    def _end(self, ended: tasks.Ended) -> None:
        task, outcome = self.tasks.pop(ended.token), ended.outcome
        if ended.seconds:  # else it was lost, or never began
            self._context.durations.record(task, ended.seconds)
        if task.resumes and type(outcome) is not tasks.Recalled:
            self.parked.discard(task.resumes)
        if type(outcome) is tasks.Suspended and outcome.parked:
            self.parked.add(ended.token)
        self._host.report(ended)

    def _relay(self, message: tasks.Report | wire.ServiceRequest | wire.Exporting) -> None:
        """Deal with a message that means the same from every kind of worker."""
        if isinstance(message, wire.Log | wire.Fetch):
            self._context.serve(message, self._answer)
        elif not isinstance(message, wire.Exporting):
            self._host.report(message)
        elif self.exit_deadline is not None:
            self.exit_deadline.note_exporting(message.is_under_way)

    def _answer(self, served: wire.Served) -> None:
        self._host.post(partial(self.notices.put, served))
