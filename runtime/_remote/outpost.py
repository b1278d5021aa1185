"""The far end of a remote worker: it stands in for the host, to an ordinary worker process.

So a step is run, batched, killed and blamed by the same code as on the host's machine, and whatever
it does to its process, the outpost goes on answering.
"""

import contextlib
import itertools
import os
import selectors
from collections.abc import Callable

from msgspec.msgpack import Decoder

from perdure._executors.pace import Paces
from perdure._executors.pooled import PooledWorker
from perdure._executors.services import Services
from perdure._remote import wire as remote
from perdure._remote.pace import BRIEF
from perdure._worker import wire
from perdure.actors import tasks
from perdure.actors.catalog import Code
from perdure.actors.clock import SystemClock, Timers

PATROL_EVERY = 2 * BRIEF  # a step that two patrols find running is not brief
TIME_TO_EXIT = 0.5


class Outpost:
    """An `ExecutorHost` with one thread. It owns `descriptors`, which lead from and to the host."""

    def __init__(self, name: str, descriptors: tuple[int, int]) -> None:
        self.lock = os.open(os.devnull, os.O_RDONLY)  # the owner's lock cannot reach this far
        self._selector = selectors.DefaultSelector()
        self._timers = Timers(SystemClock())
        self.call_later = self._timers.call_later
        self._stream: remote.Stream[remote.ToOutpost] = remote.Stream(
            self, descriptors, Decoder(remote.ToOutpost), self._receive, self._hang_up
        )
        self._stream.put(remote.Hello(name, remote.DIALECT))
        self._services = RelayedServices(self._stream.put)
        self._paces = Paces()
        self._code: dict[str, Code] = {}
        self._levels: dict[str, int] = {}
        self._workers: list[PooledWorker] = []  # all but one are on their way out
        self._patrolling = False

    def serve(self) -> None:
        """Return once the host has hung up or fallen silent, and every step here has been ended."""
        try:
            self._worker()
            while self._stream.is_open:
                self._turn()
        finally:
            for worker in self._workers:
                worker.child.orders.close()  # an idle worker then exits, and runs its exit handlers
                worker.child.close(0.0 if worker.tasks else TIME_TO_EXIT)
            self._stream.close()

    def report(self, report: tasks.Report) -> None:
        self._stream.put(report)

    def post(self, action: Callable[[], object]) -> None:
        action()

    def code(self, workflow: str) -> Code:
        return self._code[workflow]

    def watch(self, descriptor: int, events: int, action: Callable[[], object]) -> None:
        with contextlib.suppress(KeyError):
            self._selector.unregister(descriptor)
        if events:
            self._selector.register(descriptor, events, action)

    def _turn(self) -> None:
        for worker in self._workers:
            worker.child.flush()
        self._stream.flush()
        for key, _ in self._selector.select(min(self._timers.delay(), 60.0)):
            if self._selector.get_map().get(key.fd) is key:  # another may have closed it
                key.data()
        self._timers.fire()

    def _receive(self, message: remote.ToOutpost) -> None:
        match message:
            case remote.Run():
                self._run(message.task, message.brief)
            case tasks.Answer() | tasks.Cancelled():
                for worker in self._holders_of(message.token):
                    worker.child.notices.put(message)
            case wire.Served():
                self._services.deliver(message)
            case wire.Load():
                self._code[message.workflow] = Code(message.workflow, {}, message.shipment)
            case wire.SetLevels():
                self._levels = message.levels
            case remote.Kill():
                for worker in self._holders_of(message.token):
                    worker.kill(message.token)
            case remote.Recall():
                for worker in self._workers:
                    worker.recall()
            case remote.Renew():
                for worker in self._workers:
                    worker.retire()
            case remote.Welcome():
                self._beat(message.silence_timeout / remote.BEATS)

    def _run(self, task: tasks.Task, brief: bool) -> None:
        worker = self._worker()
        if worker.tasks and not (task.shares_loop or worker.takes_more):
            # The step ahead of it has turned out slow, which the host did not know yet.
            self.report(tasks.Ended(task.token, tasks.Recalled()))
            return
        worker.give(task, self.code(task.workflow), tiny=brief, levels=self._levels)
        if not self._patrolling:
            self._patrolling = True
            self.call_later(PATROL_EVERY, self._patrol)

    def _worker(self) -> PooledWorker:
        if not (self._workers and self._workers[-1].in_service):
            new = PooledWorker(self, self._paces, self._services, self._workers.remove)
            self._workers.append(new)
        return self._workers[-1]

    def _holders_of(self, token: int) -> list[PooledWorker]:
        return [worker for worker in self._workers if token in worker.tasks]

    def _patrol(self) -> None:
        unsettled = [worker.unstick(False) for worker in self._workers if worker.tasks]
        self._patrolling = any(unsettled)
        if self._patrolling:
            self.call_later(PATROL_EVERY, self._patrol)

    def _beat(self, interval: float) -> None:
        if self._stream.beat():
            self.call_later(interval, lambda: self._beat(interval))
        else:
            self._stream.close()

    def _hang_up(self, fault: str | None) -> None:
        self._stream.close()


class RelayedServices(Services):
    """Passes a worker's requests on to the host, under numbers that no other worker has used."""

    def __init__(self, send: Callable[[tasks.Message], None]) -> None:
        super().__init__()
        self._send = send
        self._numbers = itertools.count()
        self._awaited: dict[int, tuple[int, Callable[[wire.Served], object]]] = {}

    def submit(self, request: wire.Log | wire.Fetch, done: Callable[[wire.Served], object]) -> None:
        number = next(self._numbers)
        self._awaited[number], request.request = (request.request, done), number
        self._send(request)

    def deliver(self, served: wire.Served) -> None:
        served.request, done = self._awaited.pop(served.request)
        done(served)
