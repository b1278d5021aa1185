"""The worker agent: the far end of a remote worker, which runs its tasks in a worker process.

So a step is run, batched and killed by the same code as on the host's machine, and whatever it
does to its process, the agent goes on answering.
"""

import os
from collections.abc import Callable

from msgspec.msgpack import Decoder

from perdure._base.pending import PendingRequests
from perdure._executors.durations import BRIEF
from perdure._executors.local.worker import LocalWorker
from perdure._executors.processes import ProcessExecutor
from perdure._executors.remote import wire as remote
from perdure._os.poller import Poller
from perdure._worker import wire
from perdure.actors.core.clock import SystemClock, Timers
from perdure.actors.protocol import tasks
from perdure.actors.protocol.code import Code
from perdure.storage.schema.values import storable

LONGEST_SLEEP = 60.0

Done = Callable[[wire.Served], object]


class WorkerAgent(ProcessExecutor):
    """A pool with one worker in service, which is its own `ExecutorHost` and has one thread.

    It owns `descriptors`, which lead from and to the real host.
    """

    _stall_check_interval = 2 * BRIEF  # a step that two checks find running is not brief

    def __init__(self, name: str, descriptors: tuple[int, int]) -> None:
        super().__init__(1)
        self.lock = os.open(os.devnull, os.O_RDONLY)  # the owner's lock cannot reach this far
        self._poller, self._timers = Poller(), Timers(SystemClock())
        self.watch, self.call_later = self._poller.watch, self._timers.call_later
        self._stream: remote.Stream[remote.ToAgent] = remote.Stream(
            self.watch, descriptors, Decoder(remote.ToAgent), self._receive, self._disconnect
        )
        self._hello: remote.Hello | None = remote.Hello(name, remote.DIALECT)  # until it is sent
        self._host_levels: dict[str, int] = {}
        self._relayed: PendingRequests[tuple[int, Done]] = PendingRequests()
        self._is_leaving = self._is_exporting = False
        self.open(self)
        self._context = self._context._replace(
            serve=self._relay_request, on_ready=self._greet, on_start_failure=self._report_failure
        )

    def serve(self) -> None:
        """Return once the host has hung up or fallen silent, and every step here has been ended."""
        try:
            self._current_worker()
            while self._stream.reader.is_open and (self._workers or not self._is_leaving):
                self.flush()
                if self._is_leaving:
                    self._report_exports()
                self._stream.writer.flush()
                self._poller.poll(min(self._timers.delay(), LONGEST_SLEEP))
                self._timers.fire()
        except OSError as error:  # no process or descriptor is to be had
            self._report_failure(str(error))
        finally:
            self._stream.writer.flush()
            self.close()
            self._stream.close()
            self._poller.close()

    def report(self, report: tasks.Report) -> None:
        self._stream.writer.put(report)

    def post(self, action: Callable[[], object]) -> None:
        action()

    def code(self, workflow: str) -> Code:
        return self._code[workflow]

    def _receive(self, message: remote.ToAgent) -> None:
        match message:
            case remote.Run():
                self._run(message.task, message.brief)
            case tasks.Answer() | tasks.Cancelled():
                self.notify(message)
            case wire.Served() if relayed := self._relayed.pop(message.request):
                message.request, done = relayed
                done(message)
            case wire.Load():
                self._code[message.workflow] = Code(message.workflow, {}, message.shipment)
            case wire.SetLevels():
                self._host_levels = message.levels
            case remote.Kill():
                self.kill(message.token)
            case remote.Recall():
                self.recall()
            case remote.Renew() | remote.Leave():
                self._is_leaving |= isinstance(message, remote.Leave)
                for worker in self._workers:
                    worker.renew()
            case remote.Welcome():
                self._send_heartbeats(message.silence_timeout / remote.HEARTBEATS)

    def _run(self, task: tasks.Task, is_short: bool) -> None:
        worker = self._current_worker()
        if worker.tasks and not (task.shares_loop or worker.is_batching):
            # The step ahead of it has turned out slow, which the host did not know yet.
            self.report(tasks.Ended(task.token, tasks.Recalled()))
        else:
            worker.give(task, self.code(task.workflow), self._host_levels, is_short)

    def _current_worker(self) -> LocalWorker:
        """The newest worker. Any other is on its way out."""
        if self._workers and self._workers[-1].in_service:
            return self._workers[-1]
        return self._start_worker()

    def _relay_request(self, request: wire.ServiceRequest, done: Done) -> None:
        """Pass a worker's request on to the host, under a number that no other worker has used."""
        request.request = self._relayed.add((request.request, done))
        self._stream.writer.put(request)

    def _greet(self) -> None:
        if self._hello is not None:
            self._stream.writer.put(self._hello)
            self._hello = None

    def _report_failure(self, reason: str) -> None:
        self._stream.writer.put(remote.NotStarting(storable(reason)))

    def _report_exports(self) -> None:
        deadlines = [worker.exit_deadline for worker in self._workers]
        if self._is_exporting != any(each and each.is_exporting for each in deadlines):
            self._is_exporting = not self._is_exporting
            self._stream.writer.put(wire.Exporting(self._is_exporting))

    def _remove(self, worker: LocalWorker) -> None:
        super()._remove(worker)
        if self._hello is not None:  # it never started; the host tries again, with a new agent
            self._is_leaving = True

    def _send_heartbeats(self, interval: float) -> None:
        if self._stream.heartbeat():
            self.call_later(interval, lambda: self._send_heartbeats(interval))
        else:
            self._stream.close()

    def _disconnect(self, error: Exception | None) -> None:
        self._stream.close()
