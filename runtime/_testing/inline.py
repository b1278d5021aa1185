"""Runs plain steps one at a time, on the thread of the test that waits for them."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from perdure._executors.protocol import ExecutorHost
from perdure._step.ambient import WorkingDirectory
from perdure._step.instances import Parking
from perdure._step.program import Program
from perdure._step.runner import Execution
from perdure.actors.protocol import tasks

CTRL_C = KeyboardInterrupt.__name__


class InlineExecutor:
    """It has room only during `take`, so ready steps stay with admission until one can run.

    `send` must not return from a step's question until the engine has answered it.
    """

    def __init__(self, host: ExecutorHost, send: Callable[[tasks.Report], None]) -> None:
        self._host = host
        self._send = send
        self.parking = Parking()
        self._has_room = False
        self._taken: Execution | None = None
        self._running: dict[int, Execution] = {}  # several, if a step itself waits on the system

    def submit(self, task: tasks.Task) -> bool:
        if not self._has_room:
            return False
        self._has_room = False
        self._taken = self._running[task.token] = Execution(task, "test", self._send, self.parking)
        return True

    def flush(self) -> None:
        """Nothing is held back."""

    def recall(self) -> None:
        """Every task begins as soon as it is taken."""

    def notify(self, notice: tasks.Notice) -> None:
        if (execution := self._running.get(notice.token)) is not None:
            execution.session.notify(notice)
        else:
            self.parking.drop(notice.token)

    def kill(self, token: int) -> None:
        self.notify(tasks.Cancelled(token))

    def workers(self) -> dict[str, int]:
        return {"test": len(self._running)}

    def take(self, turn: Callable[[], object]) -> Execution | None:
        """Make room for one task during a turn, and give the task that filled it."""
        self._has_room, self._taken = True, None
        turn()
        self._has_room = False
        return self._taken

    def run(self, execution: Execution) -> None:
        directory = WorkingDirectory()
        ended = _outside_any_loop(lambda: execution.run(self._load))
        directory.leave()
        del self._running[ended.token]
        self._host.report(ended)
        if isinstance(ended.outcome, tasks.Raised) and ended.outcome.error.type == CTRL_C:
            raise KeyboardInterrupt  # it was meant for the test, not for the step

    def _load(self, workflow: str) -> Program:
        program: Program = self._host.code(workflow).live
        return program


def _outside_any_loop(run: Callable[[], tasks.Ended]) -> tasks.Ended:
    """A plain step may call `asyncio.run`, which the thread of an async test would refuse."""
    if not _loop_is_running():
        return run()
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(run).result()


def _loop_is_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
