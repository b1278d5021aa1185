"""The pool of remote workers: when it asks for more, how it batches, and when it lets one go.

A task is accepted only for a worker that is ready, so while none is, steps wait where they cost
nothing and hold no place in any queue.
"""

import os
import socket
import time
from abc import abstractmethod

from perdure._base import checks as check
from perdure._base.checks import Duration
from perdure._executors.durations import BRIEF, TINY
from perdure._executors.pool import WorkerPool, least_loaded
from perdure._executors.protocol import ExecutorHost
from perdure._executors.remote import wire
from perdure._executors.remote.agent import WorkerAgent
from perdure._executors.remote.worker import TIME_TO_EXIT, RemoteWorker
from perdure.storage.descriptors import occupy_standard_streams
from perdure.storage.exports import public

DEEPEST = 256  # tasks queued in one worker
TIME_TO_RETURN = 0.5  # for `run_worker`, after its worker has exited


@public
class RemoteExecutor(WorkerPool[RemoteWorker]):
    """Runs steps in up to `workers` workers elsewhere. A subclass says how, in `run_worker`.

    A worker is let go after `idle_timeout` with nothing to do. After `silence_timeout` with no word
    from the other, the host counts a worker's steps as lost, and the worker ends them.
    """

    def __init__(
        self, *, workers: int = 64, idle_timeout: Duration = 60, silence_timeout: Duration = 30
    ) -> None:
        self._most = check.integer("workers", workers, 1)
        self._idle_timeout = _positive("idle_timeout", idle_timeout)
        self._silence_timeout = _positive("silence_timeout", silence_timeout)

    @abstractmethod
    def run_worker(self, connection: socket.socket) -> None:
        """Have `serve` run somewhere, joined to `connection`, and return when it has ended.

        Each call has a thread of its own. What it raises is shown as the reason for a delay or a
        loss. The host hangs up when it has no more use for the worker.
        """

    @staticmethod
    def serve() -> None:
        """Be a worker, for the host at the other end of standard input and output."""
        occupy_standard_streams()
        descriptors = os.dup(0), os.dup(1)
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)  # what steps print must not get among the messages
        WorkerAgent(f"{socket.gethostname()} pid {os.getpid()}", descriptors).serve()

    @property
    def delay(self) -> str | None:
        if any(worker.in_service for worker in self._workers):
            return None
        if any(worker.name for worker in self._workers):
            return "its executor's workers do not answer"
        if self._outage.reason is None:
            return self._start_delay()
        return f"{self._start_delay()}; the last try failed: {self._outage.reason}"

    def open(self, host: ExecutorHost) -> None:
        super().open(host)
        self._leaving: list[RemoteWorker] = []  # let go or lost, but `run_worker` has not returned
        self._lacked_worker = False  # some task has, since the last heartbeat
        self._is_heartbeat_due = False

    def close(self) -> None:
        deadline = time.monotonic() + TIME_TO_EXIT
        super().close()
        deadline = max(deadline, time.monotonic() + TIME_TO_RETURN)
        for worker in self._leaving:
            worker.thread.join(max(deadline - time.monotonic(), 0))

    def _start_delay(self) -> str:
        """What a worker that has not started yet is waiting for."""
        return "its executor is starting a worker"

    def _depth(self, seconds: float) -> int:
        """Enough to keep a worker busy for a round trip to the host."""
        return DEEPEST if seconds < TINY else 1 + int(BRIEF / seconds)

    def _is_held_by_other_kind(self, shares_loop: bool) -> bool:
        return all(worker.shares_loop != shares_loop for worker in self._workers if worker.tasks)

    def _choose_batch(self, depth: int) -> RemoteWorker | None:
        batching = [w for w in self._workers if w.is_batching and w.tasks and w.in_service]
        emptiest = least_loaded(batching)
        # Tiny steps are bound by the host, so more workers would not get through them sooner.
        if (emptiest is None or depth < DEEPEST) and (idle := self._choose_idle()):
            return idle
        return emptiest if emptiest is not None and len(emptiest.tasks) < depth else None

    def _choose_idle(self) -> RemoteWorker | None:
        """The oldest idle worker, so that the others may be let go. If none is, ask for more."""
        for worker in self._workers:
            if not worker.tasks and worker.in_service:
                return worker
        self._lacked_worker = True
        # How many steps wait is not known here, so the pool grows by half until none does.
        started = sum(worker.name is not None for worker in self._workers)
        wanted = min(started + max(started // 2, 1), self._most)
        while not self._outage.is_backing_off and len(self._workers) < wanted:
            self._start_worker()
        return None

    def _start_worker(self) -> None:
        try:
            self._workers.append(
                RemoteWorker(self._context, self.run_worker, self._silence_timeout)
            )
        except (OSError, RuntimeError) as error:  # out of descriptors or threads
            self._outage.fail(str(error))
        self._schedule_heartbeat()

    def _schedule_heartbeat(self) -> None:
        if self._workers and not self._is_heartbeat_due:
            self._is_heartbeat_due = True
            self._host.call_later(self._silence_timeout / wire.HEARTBEATS, self._heartbeat)

    def _heartbeat(self) -> None:
        """Send heartbeats, let idle workers go, and notice when none has ever answered."""
        now, lacked_worker, self._lacked_worker = time.monotonic(), self._lacked_worker, False
        for worker in list(self._workers):
            if worker.tasks or lacked_worker:
                worker.needed_at = now
            if now - worker.needed_at > self._idle_timeout:
                self._let_go(worker)
            elif worker.name:
                worker.heartbeat()
            elif now - worker.requested_at > self._silence_timeout and self._is_unexplained():
                self._outage.fail(f"no worker has answered in {self._silence_timeout:g} s")
        self._is_heartbeat_due = False
        self._schedule_heartbeat()

    def _is_unexplained(self) -> bool:
        """Whether there is no worker at all, and no failure that says why."""
        return self._outage.reason is None and not any(worker.name for worker in self._workers)

    def _dismiss_all(self) -> list[RemoteWorker]:
        for worker in list(self._workers):
            self._let_go(worker)
        return self._leaving

    def _let_go(self, worker: RemoteWorker) -> None:
        self._remove(worker)
        worker.dismiss()

    def _remove(self, worker: RemoteWorker) -> None:
        super()._remove(worker)
        self._leaving = [each for each in self._leaving if not each.has_finished] + [worker]


def _positive(what: str, value: Duration) -> float:
    if (seconds := check.duration(what, value)) == 0:
        raise ValueError(f"{what} must be more than 0")
    return seconds
