"""The pool of remote workers: which task goes to which, when to ask for more, and when to let go.

Brief steps queue up in a worker, which gives them back if the one ahead turns out slow.
A task is accepted only for a worker that is ready, so while none is, steps wait where they cost
nothing and hold no place in any queue.
"""

import os
import socket
import time
from abc import ABC, abstractmethod

from perdure._base import checks as check
from perdure._base.checks import Duration
from perdure._executors.leaving import await_exits
from perdure._executors.outage import StartOutage
from perdure._executors.protocol import ExecutorHost
from perdure._executors.reloads import Reloads
from perdure._executors.remote import wire
from perdure._executors.remote.agent import Outpost
from perdure._executors.remote.durations import DEEPEST, RemotePaces
from perdure._executors.remote.worker import TIME_TO_EXIT, Pool, RemoteWorker
from perdure._executors.services import Services
from perdure._worker.logs import Levels
from perdure.actors.core import logs
from perdure.actors.protocol import tasks
from perdure.storage.descriptors import occupy_standard_streams
from perdure.storage.exports import public

LOOP_PREFERRED, LOOP_FULL = 256, 1_000
TIME_TO_RETURN = 0.5  # for `run_worker`, after its worker has exited


@public
class RemoteExecutor(ABC):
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
        Outpost(f"{socket.gethostname()} pid {os.getpid()}", descriptors).serve()

    @property
    def delay(self) -> str | None:
        if any(worker.in_service for worker in self._workers):
            return None
        if any(worker.name for worker in self._workers):
            return "its executor's workers do not answer"
        if self._outage.reason is None:
            return self._awaiting()
        return f"{self._awaiting()}; the last try failed: {self._outage.reason}"

    def open(self, host: ExecutorHost) -> None:
        self._host = host
        self._outage = outage = StartOutage(host)
        paces, silence_timeout = RemotePaces(), self._silence_timeout
        self._pool = Pool(
            host, paces, Services(), outage, silence_timeout, self.run_worker, self._bury
        )
        self._workers: list[RemoteWorker] = []
        self._leaving: list[RemoteWorker] = []  # let go or lost, but `run_worker` has not returned
        self._levels, self._reloads = Levels(), Reloads()
        self._is_short = False  # a task has found no worker since the last beat
        self._beating = self._draining = False

    def submit(self, task: tasks.Task) -> bool:
        if self._draining:
            return False
        code = self._host.code(task.workflow)
        if self._reloads.came_before(code):
            for stale in self._workers:
                if stale.name:
                    stale.stream.put(wire.Renew())
        depth = 1 if task.shares_loop else self._pool.paces.depth(task)
        worker = self._choose_loop() if task.shares_loop else self._choose(depth)
        if worker is None:
            # If the other kind has every worker, its later tasks must not keep them all busy.
            busy = [each for each in self._workers if each.tasks]
            self._draining = all(each.shares_loop != task.shares_loop for each in busy)
            return False
        worker.give(task, code, brief=depth > 1, levels=self._levels.read())
        return True

    def flush(self) -> None:
        self._draining = False
        for worker in self._workers:
            worker.stream.flush()

    def notify(self, notice: tasks.Notice) -> None:
        if worker := self._holder_of(notice.token):
            worker.stream.put(notice)

    def kill(self, token: int) -> None:
        if worker := self._holder_of(token):
            worker.kill(token)

    def recall(self) -> None:
        for worker in self._workers:
            worker.recall()

    def workers(self) -> dict[str, int]:
        return {worker.name: len(worker.tasks) for worker in self._workers if worker.name}

    def close(self) -> None:
        deadline = time.monotonic() + TIME_TO_EXIT
        for worker in list(self._workers):
            self._let_go(worker)
        leaving = list(self._leaving)
        try:
            await_exits(leaving)
        finally:
            for worker in leaving:
                worker.stream.close()
        deadline = max(deadline, time.monotonic() + TIME_TO_RETURN)
        for worker in leaving:
            worker.thread.join(max(deadline - time.monotonic(), 0))
        self._pool.services.close()

    def _awaiting(self) -> str:
        """What a worker that has not started yet is waiting for."""
        return "its executor is starting a worker"

    def _choose(self, depth: int) -> RemoteWorker | None:
        if depth == 1:
            return self._idle()
        queuing = (w for w in self._workers if w.takes_more and w.tasks and w.in_service)
        emptiest = min(queuing, key=lambda worker: len(worker.tasks), default=None)
        # Tiny steps are bound by the host, so more workers would not get through them sooner.
        if (emptiest is None or depth < DEEPEST) and (idle := self._idle()):
            return idle
        return emptiest if emptiest is not None and len(emptiest.tasks) < depth else None

    def _choose_loop(self) -> RemoteWorker | None:
        loops = [w for w in self._workers if w.shares_loop and w.tasks and w.in_service]
        emptiest = min(loops, key=lambda worker: len(worker.tasks), default=None)
        if emptiest is None:
            return self._idle()
        # Half of the pool at least is kept for plain steps.
        may_spread = len(emptiest.tasks) >= LOOP_PREFERRED and len(loops) < self._most // 2
        if may_spread and (idle := self._idle()):
            return idle
        return emptiest if len(emptiest.tasks) < LOOP_FULL else None

    def _idle(self) -> RemoteWorker | None:
        """The oldest idle worker, so that the others may be let go. If none is, ask for more."""
        for worker in self._workers:
            if not worker.tasks and worker.in_service:
                return worker
        self._is_short = True
        # How many steps wait is not known here, so the pool grows by half until none does.
        started = sum(worker.name is not None for worker in self._workers)
        wanted = min(started + max(started // 2, 1), self._most)
        while not self._outage.is_resting and len(self._workers) < wanted:
            self._start_worker()
        return None

    def _start_worker(self) -> None:
        try:
            self._workers.append(RemoteWorker(self._pool))
        except (OSError, RuntimeError) as error:  # out of descriptors or threads
            self._outage.fail(str(error))
        self._keep_beating()

    def _keep_beating(self) -> None:
        if self._workers and not self._beating:
            self._beating = True
            self._host.call_later(self._silence_timeout / wire.BEATS, self._beat)

    def _beat(self) -> None:
        now, was_short, self._is_short = time.monotonic(), self._is_short, False
        for worker in list(self._workers):
            if worker.tasks or was_short:
                worker.needed_at = now
            if now - worker.needed_at > self._idle_timeout:
                self._let_go(worker)
            elif worker.name:
                worker.beat()
            elif now - worker.asked_for_at > self._silence_timeout and self._is_unexplained():
                self._outage.fail(f"no worker has answered in {self._silence_timeout:g} s")
        self._beating = False
        self._keep_beating()

    def _is_unexplained(self) -> bool:
        """Whether there is no worker at all, and no failure that says why."""
        return self._outage.reason is None and not any(worker.name for worker in self._workers)

    def _let_go(self, worker: RemoteWorker) -> None:
        self._workers.remove(worker)
        self._leaving.append(worker)
        worker.dismiss()

    def _bury(self, worker: RemoteWorker, reason: str) -> None:
        if worker in self._workers:  # else it was let go
            self._workers.remove(worker)
            self._leaving.append(worker)
            if worker.name is None or worker.start_failure is not None:
                self._outage.fail(reason)
            else:
                logs.warning("worker %s was lost: %s", worker.name, reason)
        self._leaving = [w for w in self._leaving if w.stream.is_open or w.thread.is_alive()]

    def _holder_of(self, token: int) -> RemoteWorker | None:
        return next((worker for worker in self._workers if token in worker.tasks), None)


def _positive(what: str, value: Duration) -> float:
    if (seconds := check.duration(what, value)) == 0:
        raise ValueError(f"{what} must be more than 0")
    return seconds
