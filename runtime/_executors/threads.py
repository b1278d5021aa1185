"""Runs steps in the host, for live objects and blocking I/O."""

import contextlib
import itertools
import queue
import threading
import time
from functools import partial
from typing import TYPE_CHECKING

from perdure._base import checks as check
from perdure._executors.protocol import ExecutorHost
from perdure._os import forks
from perdure._step.instances import Parking
from perdure._step.program import Program
from perdure._step.runner import Execution
from perdure.actors.protocol import tasks
from perdure.storage.exports import public

if TYPE_CHECKING:
    from perdure._step.loop import StepLoop

TIME_TO_STOP = 1.0
MOST_ON_THE_LOOP = 1_000

HELD_UP = tasks.Lost("another step blocked its event loop", counted=False)


@public
class ThreadExecutor:
    """Gives each plain step one of up to `threads` threads; async steps share one event loop.

    A thread cannot be killed. A step that does not heed `ctx.cancelled` within a second is left
    behind, fenced off from every write, and no longer counts against `threads`. If it blocks
    the event loop, the loop is left behind too, and the other steps there run again at no cost.
    """

    runs_in_host = True

    def __init__(self, threads: int = 64) -> None:
        self._most = check.integer("threads", threads, 1)

    def open(self, host: ExecutorHost) -> None:
        self._host = host
        self._executions: dict[int, Execution] = {}
        self._on_threads: set[int] = set()
        self._threads: list[threading.Thread] = []
        self._idle = threading.Semaphore(0)
        self._jobs: queue.SimpleQueue[Execution | None] = queue.SimpleQueue()
        self._numbers = itertools.count(1)
        self._loop: StepLoop | None = None
        self._parking = Parking()

    def submit(self, task: tasks.Task) -> bool:
        if task.shares_loop and len(self._executions) - len(self._on_threads) >= MOST_ON_THE_LOOP:
            return False
        if not task.shares_loop and len(self._on_threads) >= self._most:
            return False
        # Threads start first: if none is to be had, the task must not have been taken.
        execution = Execution(task, "host", self._host.report, self._parking)
        if task.shares_loop:
            loop = self._event_loop()
            self._executions[task.token] = execution
            loop.start(execution, self._load, self._hand_in)
            return True
        if not self._idle.acquire(blocking=False):
            name = f"perdure-step-{next(self._numbers)}"
            thread = threading.Thread(target=self._serve, name=name, daemon=True)
            thread.start()
            self._threads.append(thread)
        self._executions[task.token] = execution
        self._on_threads.add(task.token)
        self._jobs.put(execution)
        return True

    def flush(self) -> None:
        """Nothing is held back."""

    def recall(self) -> None:
        """Every task begins as soon as it is accepted."""

    def notify(self, notice: tasks.Notice) -> None:
        if (execution := self._executions.get(notice.token)) is not None:
            execution.session.notify(notice)
        else:
            self._parking.drop(notice.token)

    def kill(self, token: int) -> None:
        self.notify(tasks.Cancelled(token))
        if self._loop is not None:
            self._loop.cancel(token)
        self._host.call_later(TIME_TO_STOP, partial(self._leave_behind, token))

    def workers(self) -> dict[str, int]:
        return {"host": len(self._executions)} if self._threads or self._loop else {}

    def close(self) -> None:
        self._parking.close()
        for execution in self._executions.values():
            execution.session.cancelled = True
            execution.session.end()
        for _ in self._threads:
            self._jobs.put(None)
        if self._loop is not None:
            self._loop.close()
            self._threads.append(self._loop.thread)
        deadline = time.monotonic() + 0.2  # for the idle ones; a step that hangs is left behind
        for thread in self._threads:
            with contextlib.suppress(RuntimeError):  # a step is closing its own system
                thread.join(max(deadline - time.monotonic(), 0))

    def _load(self, workflow: str) -> Program:
        program: Program = self._host.code(workflow).live
        return program

    def _event_loop(self) -> "StepLoop":
        from perdure._step.loop import StepLoop  # asyncio is slow to import

        if self._loop is None:
            self._has_the_loop = memoryview(bytearray(8)).cast("Q")  # a step's token, or 0
            with forks.held_off:  # which keeps its descriptors off the standard streams
                self._loop = StepLoop(self._has_the_loop)
        return self._loop

    def _leave_behind(self, token: int) -> None:
        self._end(tasks.Ended(token, tasks.Killed(alone=token not in self._on_threads)))
        if self._loop is not None and self._has_the_loop[0] == token:
            for neighbour in sorted(self._executions.keys() - self._on_threads):
                self.notify(tasks.Cancelled(neighbour))
                self._end(tasks.Ended(neighbour, HELD_UP))
            self._loop.wind_down()
            self._loop = None

    def _serve(self) -> None:
        while (execution := self._jobs.get()) is not None:
            ended = execution.run(self._load)
            self._idle.release()
            self._hand_in(ended)

    def _hand_in(self, ended: tasks.Ended) -> None:
        self._host.post(partial(self._end, ended))

    def _end(self, ended: tasks.Ended) -> None:
        if (execution := self._executions.pop(ended.token, None)) is not None:
            execution.session.end()
            self._on_threads.discard(ended.token)
            self._host.report(ended)
