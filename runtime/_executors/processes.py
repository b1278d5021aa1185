"""The pool of worker processes on this machine: when it starts another, and how it batches."""

import contextlib
import os
import time
from types import NoneType

from perdure._base import checks as check
from perdure._executors.durations import TINY
from perdure._executors.local.launch import Launch, inheritance
from perdure._executors.local.worker import LocalWorker
from perdure._executors.pool import WorkerPool
from perdure._executors.protocol import ExecutorHost
from perdure.storage.exports import public

CORES = os.cpu_count() or 1
BATCH = 64
# Tiny steps are bound by the processor, and the dispatcher needs a core too.
MOST_BATCHING = max(CORES - 1, 1)
# Starting a worker takes four times as long, and takes the processor from those that are at work.
TIME_TO_FREE_UP = 0.025
WAIT_AGAIN_AFTER = 0.04  # until then it grows at once, so that no step waits in vain for long
EARLY_WORKER_WAITS = 1.0  # for its first task


@public
class ProcessExecutor(WorkerPool[LocalWorker]):
    """Runs steps in up to `workers` processes, by default `min(32, cores + 4)`."""

    _stall_check_interval = 0.005
    _early_launch: Launch | None = None  # until `open`
    _early_worker: LocalWorker | None = None  # from then, until a task needs a worker

    def __init__(self, workers: int | None = None) -> None:
        self._most = check.optional_count("workers", workers) or min(32, CORES + 4)

    @property
    def delay(self) -> str | None:
        if self._has_idle():
            return None
        if self._outage.reason is not None:
            return f"a worker cannot be started: {self._outage.reason}"
        return next((worker.slow_load for worker in self._workers if worker.slow_load), None)

    def open(self, host: ExecutorHost) -> None:
        super().open(host)
        self._is_checking_stalls = False
        self._began_waiting = float("-inf")
        if (launch := self._early_launch) is not None:
            self._early_launch, self._early_worker = None, self._add_worker(launch)
            self._early_worker.name = None  # so that it is not listed while no step has needed it
            host.call_later(EARLY_WORKER_WAITS, self._dismiss_early_worker)

    def _launch_early(self, lock: int) -> None:
        """Have a worker start while the store is being opened. `open` takes it over."""
        self._early_inheritance = inheritance()
        with contextlib.suppress(OSError):  # it is reported once a step needs a worker
            self._early_launch = Launch(lock)

    def _abandon_early_launch(self) -> None:
        """For a store that has failed to open."""
        if (launch := self._early_launch) is not None:
            self._early_launch = None
            launch.abandon()

    def _dismiss_early_worker(self) -> None:
        worker, self._early_worker = self._early_worker, None
        if worker is not None and worker.in_service:
            worker.renew()

    def _depth(self, seconds: float) -> int:
        return BATCH if seconds < TINY else 1

    def _most_loops(self) -> int:
        return min(CORES, super()._most_loops())

    def _is_held_by_other_kind(self, shares_loop: bool) -> bool:
        others = [worker for worker in self._workers if worker.shares_loop != shares_loop]
        return len(others) == self._most

    def _choose_batch(self, depth: int) -> LocalWorker | None:
        full = 0
        for worker in self._workers:
            if worker.is_batching and worker.tasks and worker.in_service:
                if len(worker.tasks) < depth:
                    return worker
                full += 1
        return self._choose_idle() if full < MOST_BATCHING else None

    def _choose_idle(self) -> LocalWorker | None:
        if self._early_worker is not None and inheritance() != self._early_inheritance:
            self._dismiss_early_worker()
        if (early := self._early_worker) is not None:
            self._early_worker, early.name = None, early.process_name
        starting, spare = 0, None
        for worker in self._workers:
            starting += not (worker.is_ready or worker.is_late)
            if not worker.tasks and worker.in_service:
                if worker.is_ready:
                    return worker
                if not worker.is_late:
                    spare = worker
        may_start = len(self._workers) < self._most and not self._outage.is_backing_off
        if self._outage.reason is not None:
            # One at a time is tried, with no task, so that the steps wait where the reason shows.
            if may_start and not starting:
                self._try_to_start()
            return None
        # More starts than cores would only slow each other, and the demand may be gone by then.
        if spare is None and may_start and starting < CORES and not self._waits_for_busy_worker():
            return self._try_to_start()
        return spare

    def _waits_for_busy_worker(self) -> bool:
        """Whether to put off growing, since a worker has a task that may be tiny."""
        now, estimates = time.monotonic(), self._durations.seconds
        if now - self._began_waiting > WAIT_AGAIN_AFTER and any(
            estimates.get(next(iter(worker.tasks.values())).duration_key, 0.0) < TINY
            for worker in self._workers
            if worker.is_ready and worker.in_service
        ):
            self._began_waiting = now
            self._host.call_later(TIME_TO_FREE_UP, NoneType)  # which brings on a turn
        return now - self._began_waiting < TIME_TO_FREE_UP

    def _try_to_start(self) -> LocalWorker | None:
        try:
            return self._start_worker()
        except OSError as error:
            self._outage.fail(str(error))
            return None

    def _start_worker(self) -> LocalWorker:
        return self._add_worker(Launch(self._host.lock))

    def _add_worker(self, launch: Launch) -> LocalWorker:
        self._workers.append(worker := LocalWorker(self._context, launch, self._watch_for_stalls))
        return worker

    def _has_idle(self) -> bool:
        return any(w.is_ready and w.in_service and not w.tasks for w in self._workers)

    def _watch_for_stalls(self) -> None:
        if not self._is_checking_stalls:
            self._is_checking_stalls = True
            self._host.call_later(self._stall_check_interval, self._check_stalls)

    def _check_stalls(self) -> None:
        """Take back the tasks stuck behind a slow step, a slow start or a frozen worker."""
        self._is_checking_stalls, has_idle = False, self._has_idle()
        for worker in self._workers:
            if worker.tasks and worker.check_stall(has_idle):
                self._watch_for_stalls()
