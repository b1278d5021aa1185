"""The thread that turns an engine, and serves its executors."""

import contextlib
import logging
import selectors
import socket
import threading
from collections.abc import Callable, Iterable, Mapping

from perdure._executors.protocol import TaskExecutor
from perdure.actors import calls
from perdure.actors.catalog import Code
from perdure.actors.clock import SystemClock, Timer
from perdure.actors.engine import Engine, Options
from perdure.actors.errors import SystemClosed
from perdure.actors.tasks import Report
from perdure.storage.backend import Backend
from perdure.storage.errors import PerdureError

logger = logging.getLogger("perdure")

LONGEST_SLEEP = 1.0  # the wall clock may jump, or the machine be suspended


class Dispatcher:
    """It is the executors' `ExecutorHost`. `ended` is called on its thread, as the last thing."""

    def __init__(
        self,
        backend: Backend,
        executors: Mapping[str, TaskExecutor],
        options: Options,
        ended: Callable[[], None],
    ) -> None:
        self.engine = Engine(backend, SystemClock(), executors, options, self._wake)
        self.post = self.engine.post
        self._executors = list({id(executor): executor for executor in executors.values()}.values())
        self._ended = ended
        self._sleeping = False
        self._selector = selectors.DefaultSelector()
        self._bell, self._ear = socket.socketpair()
        self._bell.setblocking(False)
        self._selector.register(self._ear, selectors.EVENT_READ, lambda: self._ear.recv(4096))
        self._thread = threading.Thread(target=self._run, name="perdure-dispatcher", daemon=True)

    def start(self, registrations: Iterable[calls.Register], recovered: calls.Reply) -> None:
        self.engine.open(registrations, recovered)
        self._thread.start()

    def close(self, timeout: float) -> None:
        self.post(lambda: self.engine.begin_closing(timeout))
        self._thread.join()

    def report(self, report: Report) -> None:
        self.engine.report(report)

    def code(self, workflow: str) -> Code:
        return self.engine.catalog.code[workflow]

    def call_later(self, delay: float, action: Callable[[], object]) -> Timer:
        return self.engine.timers.call_later(delay, action)

    def watch(self, descriptor: int, events: int, action: Callable[[], object]) -> None:
        with contextlib.suppress(KeyError):
            self._selector.unregister(descriptor)
        if events:
            self._selector.register(descriptor, events, action)

    def _wake(self) -> None:
        if self._sleeping:
            self._sleeping = False
            with contextlib.suppress(OSError):  # it is ringing already, or the system has closed
                self._bell.send(b"\0")

    def _run(self) -> None:
        failure = None
        with contextlib.ExitStack() as stack:
            stack.callback(self._ended)
            for resource in (self._selector, self._bell, self._ear):
                stack.callback(resource.close)
            stack.callback(lambda: self.engine.close(failure))
            try:
                for executor in self._executors:
                    executor.open(self)
                    stack.callback(executor.close)
                self._serve()
            except BaseException as error:
                logger.critical("the system has stopped", exc_info=error)
                stopped = SystemClosed(f"the system stopped on {error!r}; open the directory again")
                failure = error if isinstance(error, PerdureError) else stopped

    def _serve(self) -> None:
        engine, select, watched = self.engine, self._selector.select, self._selector.get_map()
        while True:
            rest = engine.turn()
            if engine.may_close:
                return
            self._sleeping = True  # before looking for work, so that none can slip in unheard
            ready = select(0.0 if engine.has_work else min(rest, LONGEST_SLEEP))
            self._sleeping = False
            for key, _ in ready:
                if len(ready) == 1 or watched.get(key.fd) is key:  # another may have closed it
                    key.data()
