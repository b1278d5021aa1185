"""The pool of worker processes: which task goes to which worker, and when to start another.

A plain step has a worker to itself while it runs. Steps known to be tiny queue up in one, and are
taken back if the step ahead of them turns out slow. Async steps share a worker's event loop.
"""

import os
import time

from perdure import _checks as check
from perdure._executors.pace import Paces
from perdure._executors.pooled import PooledWorker
from perdure._executors.protocol import ExecutorHost
from perdure._executors.reloads import Reloads
from perdure._executors.services import Services
from perdure._worker.logs import Levels
from perdure.actors import logs, tasks

CORES = os.cpu_count() or 1
BATCH = 64
LOOP_PREFERRED, LOOP_FULL = 256, 1_000
PATROL_EVERY = 0.005
TIME_TO_EXIT = 0.5
REST_AFTER_FAILED_START = 0.5


class ProcessExecutor:
    """Runs steps in up to `workers` processes, by default `min(32, cores + 4)`."""

    def __init__(self, workers: int | None = None) -> None:
        self._most = check.optional_count("workers", workers) or min(32, CORES + 4)

    def open(self, host: ExecutorHost) -> None:
        self._host = host
        self._workers: list[PooledWorker] = []
        self._paces, self._services, self._reloads = Paces(), Services(), Reloads()
        self._levels = Levels()
        self._patrolling = self._start_failed = False
        self._may_start = True
        self._draining = False

    def submit(self, task: tasks.Task) -> bool:
        if self._draining:
            return False
        code = self._host.code(task.workflow)
        if self._reloads.came_before(code):
            for stale in self._workers:
                stale.retire()
        tiny = not task.shares_loop and self._paces.is_tiny(task)
        worker = self._choose_loop() if task.shares_loop else self._choose(tiny)
        if worker is None:
            # If the other kind has every worker, its later tasks must not keep them all busy.
            others = sum(each.shares_loop != task.shares_loop for each in self._workers)
            self._draining = others == self._most
            return False
        levels = self._levels.latest if tiny and worker.tasks else self._levels.read()
        worker.give(task, code, tiny=tiny, levels=levels)
        if not self._patrolling:
            self._patrolling = True
            self._host.call_later(PATROL_EVERY, self._patrol)
        return True

    def flush(self) -> None:
        self._draining = False
        for worker in self._workers:
            child = worker.child
            if child.orders.unsent or child.notices.unsent:  # a ticket always has its order
                child.flush()

    def notify(self, notice: tasks.Notice) -> None:
        if worker := self._holder_of(notice.token):
            worker.child.notices.put(notice)

    def kill(self, token: int) -> None:
        if worker := self._holder_of(token):
            worker.kill(token)

    def recall(self) -> None:
        for worker in self._workers:
            if worker.tasks:
                worker.recall()

    def workers(self) -> dict[str, int]:
        return {f"pid {worker.child.pid}": len(worker.tasks) for worker in self._workers}

    def close(self) -> None:
        deadline = time.monotonic() + TIME_TO_EXIT
        for worker in self._workers:
            worker.child.orders.close()  # an idle worker then exits, and runs its exit handlers
        while self._workers:
            worker = self._workers.pop()
            has_worked = worker.ready and not worker.tasks
            worker.child.close(deadline - time.monotonic() if has_worked else 0.0)
        self._services.close()

    def _choose(self, tiny: bool) -> PooledWorker | None:
        if not tiny:
            return self._idle_or_new()
        batching = 0
        for worker in self._workers:
            if worker.takes_more and worker.tasks and not worker.child.killed:
                if len(worker.tasks) < BATCH:
                    return worker
                batching += 1
        # Tiny steps are bound by the processor, and the dispatcher needs a core too.
        return self._idle_or_new() if batching < max(CORES - 1, 1) else None

    def _choose_loop(self) -> PooledWorker | None:
        loops = [w for w in self._workers if w.shares_loop and w.tasks and w.in_service]
        emptiest = min(loops, key=lambda worker: len(worker.tasks), default=None)
        if emptiest is None:
            return self._idle_or_new()
        # Half of the pool at least is kept for plain steps.
        may_spread = len(loops) < min(CORES, self._most // 2)
        if len(emptiest.tasks) >= LOOP_PREFERRED and may_spread:
            return self._idle_or_new() or (emptiest if len(emptiest.tasks) < LOOP_FULL else None)
        return emptiest if len(emptiest.tasks) < LOOP_FULL else None

    def _idle_or_new(self) -> PooledWorker | None:
        starting, spare = 0, None
        for worker in self._workers:
            starting += not worker.ready
            if not worker.tasks and worker.in_service:
                if worker.ready:
                    return worker
                spare = worker
        # More starts than cores would only slow each other, and the demand may be gone by then.
        if spare is None and len(self._workers) < self._most and starting < CORES:
            return self._new() if self._may_start else None
        return spare

    def _new(self) -> PooledWorker | None:
        try:
            worker = PooledWorker(self._host, self._paces, self._services, self._workers.remove)
        except OSError as error:  # out of processes, memory or descriptors: no step's fault
            if not self._start_failed:
                logs.error("a worker cannot be started, so steps may have to wait: %s", error)
            self._start_failed, self._may_start = True, False
            self._host.call_later(REST_AFTER_FAILED_START, self._allow_starts)
            return None
        self._start_failed = False
        self._workers.append(worker)
        return worker

    def _allow_starts(self) -> None:
        self._may_start = True

    def _patrol(self) -> None:
        """Take back the tasks stuck behind a slow step, a slow start or a frozen worker."""
        has_idle = any(worker.ready and not worker.tasks for worker in self._workers)
        unsettled = [worker.unstick(has_idle) for worker in self._workers if worker.tasks]
        self._patrolling = any(unsettled)
        if self._patrolling:
            self._host.call_later(PATROL_EVERY, self._patrol)

    def _holder_of(self, token: int) -> PooledWorker | None:
        return next((worker for worker in self._workers if token in worker.tasks), None)
