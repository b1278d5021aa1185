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

from perdure._executors.durations import Paces
from perdure._executors.leaving import await_exits
from perdure._executors.pooled import TIME_TO_EXIT, Pool, PooledWorker
from perdure._executors.remote import wire as remote
from perdure._executors.remote.durations import BRIEF
from perdure._executors.services import Services
from perdure._worker import wire
from perdure.actors.core.clock import SystemClock, Timers
from perdure.actors.protocol import tasks
from perdure.actors.protocol.code import Code
from perdure.storage.schema.values import storable

PATROL_EVERY = 2 * BRIEF  # a step that two patrols find running is not brief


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
        self._hello: remote.Hello | None = remote.Hello(name, remote.DIALECT)  # until it is sent
        self._services = RelayedServices(self._stream.put)
        self._paces = Paces()
        self._code: dict[str, Code] = {}
        self._levels: dict[str, int] = {}
        self._workers: list[PooledWorker] = []  # all but one are on their way out
        self._patrolling = False
        self._is_leaving = self._is_exporting = False

    def serve(self) -> None:
        """Return once the host has hung up or fallen silent, and every step here has been ended."""
        try:
            self._worker()
            while self._stream.is_open and (self._workers or not self._is_leaving):
                self._turn()
        except OSError as error:  # no process or descriptor is to be had
            self._not_starting(str(error))
        finally:
            self._stream.flush()
            children = [worker.child for worker in self._workers]
            for worker in self._workers:
                if worker.ready and not worker.tasks:
                    worker.child.dismiss(TIME_TO_EXIT)
            await_exits(children)
            for child in children:
                child.close()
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
        if self._is_leaving:
            self._tell_of_exports()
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
            case remote.Renew() | remote.Leave():
                self._is_leaving |= isinstance(message, remote.Leave)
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
            pool = Pool(self._greet, self._not_starting, self._bury)
            self._workers.append(PooledWorker(self, self._paces, self._services, pool))
        return self._workers[-1]

    def _greet(self) -> None:
        if self._hello is not None:
            self._stream.put(self._hello)
            self._hello = None

    def _not_starting(self, reason: str) -> None:
        self._stream.put(remote.NotStarting(storable(reason)))

    def _bury(self, worker: PooledWorker) -> None:
        self._workers.remove(worker)
        if self._hello is not None:  # the host tries again, with a new outpost
            self._is_leaving = True

    def _tell_of_exports(self) -> None:
        notices = [worker.child.notice for worker in self._workers]
        if self._is_exporting != any(notice and notice.is_exporting for notice in notices):
            self._is_exporting = not self._is_exporting
            self._stream.put(wire.Exporting(self._is_exporting))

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
