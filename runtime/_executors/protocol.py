"""The contract between Perdure and whatever runs its steps."""

from collections.abc import Callable
from typing import Protocol

from perdure.actors.core.clock import Timer
from perdure.actors.protocol.code import Code
from perdure.actors.protocol.tasks import Notice, Report, Task
from perdure.storage.exports import public


@public
class ExecutorHost(Protocol):
    """What an executor may ask of its system. Only `report` and `post` are for other threads."""

    lock: int  # a descriptor; no other system takes over while any process has a copy of it

    def report(self, report: Report) -> None:
        """Pass on what a task says. Every task that was accepted must end with one `Ended`."""

    def post(self, action: Callable[[], object]) -> None:
        """Run `action` on the dispatcher thread."""

    def code(self, workflow: str) -> Code:
        """A workflow's code. It is a new object whenever the code has changed."""

    def call_later(self, delay: float, action: Callable[[], object]) -> Timer:
        """Run `action` on the dispatcher thread after `delay` seconds."""

    def watch(self, descriptor: int, events: int, action: Callable[[], object]) -> None:
        """Run `action` whenever the descriptor is ready for `selectors` events; 0 ends that."""


@public
class TaskExecutor(Protocol):
    """Runs steps. Every method is called on the dispatcher thread, and only `close` may block.

    An executor with a true `runs_in_host` attribute uses `Code.live`, so its steps need not pickle.
    One with a `delay` attribute sets it to a reason while it can take no task at all.
    What it raises is logged, and holds up its own steps until it is tried again.
    """

    def open(self, host: ExecutorHost) -> None:
        """Begin to serve a system."""

    def submit(self, task: Task) -> bool:
        """Accept a task, or say that there is no room. It is offered again in a later turn."""

    def flush(self) -> None:
        """Send whatever was held back in this turn."""

    def notify(self, notice: Notice) -> None:
        """Deliver an answer or a cancellation to a task, if it is still running or parked."""

    def kill(self, token: int) -> None:
        """End a task, and confirm with its `Ended` once it can do no more."""

    def recall(self) -> None:
        """Make sure that tasks which have not begun never do, and end each as `Recalled`."""

    def workers(self) -> dict[str, int]:
        """How many tasks each worker holds, by a name for people to read."""

    def close(self) -> None:
        """End every task and worker."""
