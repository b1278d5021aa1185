"""The worker pool: which task goes to which worker.

A plain step has a worker to itself while it runs. Steps known to be short queue up in one, and are
taken back if the step ahead of them turns out slow. Async steps share a worker's event loop.
"""

import time
from abc import ABC, abstractmethod
from typing import Generic, TypeVar

from perdure._executors.durations import UNKNOWN, DurationEstimator
from perdure._executors.outage import StartOutage
from perdure._executors.protocol import ExecutorHost
from perdure._executors.reloads import ReloadDetector
from perdure._executors.services import HostServices
from perdure._executors.worker import Worker, WorkerContext
from perdure._worker.logs import LevelCache
from perdure.actors.protocol import tasks
from perdure.actors.protocol.code import Code

W = TypeVar("W", bound=Worker)

LOOP_PREFERRED, LOOP_FULL = 256, 1_000  # tasks in one worker
POLL_EXITS_EVERY = 0.002


class WorkerPool(ABC, Generic[W]):
    """A `TaskExecutor` over workers. A subclass says when they start, and how much they hold."""

    _most: int  # workers; stored pickles of executors have this name

    def open(self, host: ExecutorHost) -> None:
        self._host = host
        self._workers: list[W] = []  # oldest first
        self._durations, self._services = DurationEstimator(), HostServices()
        self._outage = outage = StartOutage(host)
        self._context = WorkerContext(
            host, self._durations, self._services.submit, outage.end, outage.fail, self._remove
        )
        self._code: dict[str, Code] = {}
        self._reloads, self._level_cache = ReloadDetector(), LevelCache()
        self._levels: dict[str, int] | None = None  # as read in this turn
        self._is_draining = False  # it takes nothing more in this turn

    def submit(self, task: tasks.Task) -> bool:
        if self._is_draining:
            return False
        code = self._host.code(task.workflow)
        if self._code.get(task.workflow) is not code:
            self._code[task.workflow] = code
            if self._reloads.any_since_last_check():
                for stale in self._workers:
                    stale.renew()
        seconds = self._durations.seconds.get(task.duration_key, UNKNOWN)
        depth = 1 if task.shares_loop else self._depth(seconds)
        worker = self._choose_parked(task) if task.resumes else None
        if worker is None and task.shares_loop:
            worker = self._choose_loop()
        elif worker is None:
            worker = self._choose_idle() if depth == 1 else self._choose_batch(depth)
        if worker is None:
            # If the other kind has every worker, its later tasks must not keep them all busy.
            self._is_draining = self._is_held_by_other_kind(task.shares_loop)
            return False
        if self._levels is None:
            self._levels = self._level_cache.read()
        worker.give(task, code, self._levels, depth > 1)
        return True

    def flush(self) -> None:
        self._is_draining, self._levels = False, None
        for worker in self._workers:
            if worker.orders.unsent or worker.notices.unsent:
                worker.flush()

    def notify(self, notice: tasks.Notice) -> None:
        for worker in self._workers:
            if notice.token in worker.tasks or (
                notice.token in worker.parked and type(notice) is tasks.Cancelled
            ):
                return worker.notify(notice)

    def kill(self, token: int) -> None:
        for worker in self._workers:
            if token in worker.tasks:
                return worker.kill(token)

    def recall(self) -> None:
        for worker in self._workers:
            if worker.tasks:
                worker.recall()

    def workers(self) -> dict[str, int]:
        return {worker.name: len(worker.tasks) for worker in self._workers if worker.name}

    def close(self) -> None:
        workers = exiting = self._dismiss_all()
        try:
            while exiting := [worker for worker in exiting if _is_exiting(worker)]:
                time.sleep(POLL_EXITS_EVERY)
        finally:
            self._workers.clear()
            for worker in workers:
                worker.close()
            self._services.close()

    @abstractmethod
    def _depth(self, seconds: float) -> int:
        """How many plain tasks of this estimated duration one worker may hold."""

    @abstractmethod
    def _choose_idle(self) -> W | None:
        """A worker with no task. If there is none, this is where the pool grows."""

    @abstractmethod
    def _choose_batch(self, depth: int) -> W | None:
        """A worker for a short task, which may queue behind others."""

    @abstractmethod
    def _is_held_by_other_kind(self, shares_loop: bool) -> bool:
        """Whether a task found no worker because all have tasks of the other kind."""

    def _most_loops(self) -> int:
        """Half of the pool at least is kept for plain steps."""
        return self._most // 2

    def _choose_loop(self) -> W | None:
        loops = [w for w in self._workers if w.shares_loop and w.tasks and w.in_service]
        if (emptiest := least_loaded(loops)) is None:
            return self._choose_idle()
        may_spread = len(emptiest.tasks) >= LOOP_PREFERRED and len(loops) < self._most_loops()
        if may_spread and (idle := self._choose_idle()):
            return idle
        return emptiest if len(emptiest.tasks) < LOOP_FULL else None

    def _choose_parked(self, task: tasks.Task) -> W | None:
        """The worker that keeps the function which `task` resumes, if it can begin that soon."""
        for worker in self._workers:
            if task.resumes in worker.parked and worker.in_service:
                fits = worker.shares_loop if task.shares_loop else worker.is_batching
                if not worker.tasks or (fits and len(worker.tasks) < LOOP_FULL):
                    return worker
        return None

    def _dismiss_all(self) -> list[W]:
        """Dismiss every worker, and give those that must be closed."""
        for worker in (workers := list(self._workers)):
            worker.dismiss()
        return workers

    def _remove(self, worker: W) -> None:
        self._workers.remove(worker)


def least_loaded(workers: list[W]) -> W | None:
    return min(workers, key=lambda worker: len(worker.tasks), default=None)


def _is_exiting(worker: Worker) -> bool:
    """Whether a dismissed worker is still there, and still has time."""
    deadline = worker.exit_deadline
    return deadline is not None and worker.poll() and not deadline.has_passed(closing=True)
