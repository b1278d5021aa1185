"""The pool of worker processes: which task goes to which worker, and when to start another.

A plain step has a worker to itself while it runs. Steps known to be tiny queue up in one, and are
taken back if the step ahead of them turns out slow. Async steps share a worker's event loop.
"""

import os

from perdure._base import checks as check
from perdure._executors.durations import Paces
from perdure._executors.leaving import await_exits
from perdure._executors.outage import StartOutage
from perdure._executors.pooled import Pool, PooledWorker
from perdure._executors.protocol import ExecutorHost
from perdure._executors.reloads import Reloads
from perdure._executors.services import Services
from perdure._worker.logs import Levels
from perdure.actors.protocol import tasks
from perdure.storage.exports import public

CORES = os.cpu_count() or 1
BATCH = 64
LOOP_PREFERRED, LOOP_FULL = 256, 1_000
PATROL_EVERY = 0.005
TIME_TO_EXIT = 0.5


@public
class ProcessExecutor:
    """Runs steps in up to `workers` processes, by default `min(32, cores + 4)`."""

    def __init__(self, workers: int | None = None) -> None:
        self._most = check.optional_count("workers", workers) or min(32, CORES + 4)

    @property
    def delay(self) -> str | None:
        if any(worker.ready and worker.in_service and not worker.tasks for worker in self._workers):
            return None
        if self._outage.reason is not None:
            return f"a worker cannot be started: {self._outage.reason}"
        return next((worker.stall for worker in self._workers if worker.stall), None)

    def open(self, host: ExecutorHost) -> None:
        self._host = host
        self._workers: list[PooledWorker] = []
        self._paces, self._services, self._reloads = Paces(), Services(), Reloads()
        self._levels = Levels()
        self._outage = StartOutage(host)
        self._patrolling = self._draining = False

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
        children = [worker.child for worker in self._workers]
        for worker in self._workers:
            if worker.ready and not worker.tasks:
                worker.child.dismiss(TIME_TO_EXIT)
            else:
                worker.child.kill()
        try:
            await_exits(children)
        finally:
            self._workers.clear()
            for child in children:
                child.close()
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
            starting += not (worker.ready or worker.is_late)
            if not worker.tasks and worker.in_service:
                if worker.ready:
                    return worker
                if not worker.is_late:
                    spare = worker
        may_start = len(self._workers) < self._most and not self._outage.is_resting
        if self._outage.reason is not None:
            # One at a time is tried, with no task, so that the steps wait where the reason shows.
            if may_start and not starting:
                self._new()
            return None
        # More starts than cores would only slow each other, and the demand may be gone by then.
        return self._new() if spare is None and may_start and starting < CORES else spare

    def _new(self) -> PooledWorker | None:
        pool = Pool(self._outage.end, self._outage.fail, self._workers.remove)
        try:
            worker = PooledWorker(self._host, self._paces, self._services, pool)
        except OSError as error:
            self._outage.fail(str(error))
            return None
        self._workers.append(worker)
        return worker

    def _patrol(self) -> None:
        """Take back the tasks stuck behind a slow step, a slow start or a frozen worker."""
        has_idle = any(worker.ready and not worker.tasks for worker in self._workers)
        unsettled = [worker.unstick(has_idle) for worker in self._workers if worker.tasks]
        self._patrolling = any(unsettled)
        if self._patrolling:
            self._host.call_later(PATROL_EVERY, self._patrol)

    def _holder_of(self, token: int) -> PooledWorker | None:
        return next((worker for worker in self._workers if token in worker.tasks), None)
