"""The thread that turns an engine, and serves its executors."""

import contextlib
import selectors
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager

from perdure._base.replies import Latch
from perdure._executors import leaving
from perdure._executors.guard import GuardedExecutor
from perdure._executors.protocol import TaskExecutor
from perdure._host.lock import employer, identity
from perdure._host.log_writer import LogWriter
from perdure._os.wakeup import Bell
from perdure.actors.core import logs
from perdure.actors.core.clock import SystemClock, Timer
from perdure.actors.engine import Engine
from perdure.actors.protocol.code import Code
from perdure.actors.protocol.errors import SystemClosed
from perdure.actors.protocol.options import Options
from perdure.actors.protocol.tasks import Report
from perdure.storage.backends.protocol import Backend
from perdure.storage.errors import PerdureError

LONGEST_SLEEP = 1.0  # the wall clock may jump, or the machine be suspended


class Dispatcher:
    """It is the executors' `ExecutorHost`. `ended` is called on its thread, as the last thing."""

    def __init__(
        self,
        backend: Backend,
        executors: Mapping[str, TaskExecutor],
        options: Options,
        lock: int,
        store_in_use: AbstractContextManager[object],
        ended: Callable[[], None],
    ) -> None:
        guards = {id(each): GuardedExecutor(name, each) for name, each in executors.items()}
        guarded = {name: guards[id(each)] for name, each in executors.items()}  # names may share
        self._bell = Bell()
        try:
            self.engine = Engine(backend, SystemClock(), guarded, options, self._bell.ring)
        except BaseException:
            self._bell.close()
            raise
        self.lock, self._identity = lock, identity(lock)
        self._store_in_use = store_in_use
        self.post = self.engine.post
        self._executors = list(guards.values())
        self._close_by: float | None = None
        self._ended = ended
        self._gone = Latch()
        self._log_writer = LogWriter()
        self._selector = selectors.DefaultSelector()
        self._selector.register(self._bell.descriptor, selectors.EVENT_READ, self._bell.silence)
        self._thread = threading.Thread(target=self._run, name="perdure-dispatcher", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def begin_closing(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        self._close_by = min(deadline, self._close_by or deadline)
        self.post(lambda: self.engine.begin_closing(timeout))

    def join(self) -> None:
        if threading.current_thread() is not self._thread:  # as in a user's executor
            self._gone.wait()  # Ctrl-C in a bare join would mark the thread as ended
            self._thread.join()
            self._log_writer.join()

    def release(self) -> None:
        self._selector.close()
        self._bell.close()

    def report(self, report: Report) -> None:
        self.engine.report(report)

    def code(self, workflow: str) -> Code:
        employer.set(self._identity)  # a step that runs in the host begins by asking for its code
        return self.engine.code[workflow]

    def call_later(self, delay: float, action: Callable[[], object]) -> Timer:
        return self.engine.timers.call_later(delay, action)

    def watch(self, descriptor: int, events: int, action: Callable[[], object]) -> None:
        with contextlib.suppress(KeyError):
            self._selector.unregister(descriptor)
        if events:
            self._selector.register(descriptor, events, action)

    def _run(self) -> None:
        failure = None
        logs.writer.set(self._log_writer.add)
        leaving.time_left.set(lambda: (self._close_by or 0.0) - time.monotonic())
        with contextlib.ExitStack() as stack:
            for last in (self._gone.open, self._log_writer.close, self._ended, self.release):
                stack.callback(last)
            stack.callback(lambda: self._close_engine(failure))
            try:
                for executor in self._executors:
                    executor.open(self)
                    stack.callback(executor.close)
                self._serve()
            except BaseException as error:
                logs.critical("the system has stopped", exc_info=error)
                stopped = SystemClosed(f"the system stopped on {error!r}; open the directory again")
                failure = error if isinstance(error, PerdureError) else stopped

    def _close_engine(self, failure: PerdureError | None) -> None:
        with self._store_in_use:
            self.engine.close(failure)

    def _serve(self) -> None:
        engine, select, watched = self.engine, self._selector.select, self._selector.get_map()
        bell, store_in_use = self._bell, self._store_in_use
        while True:
            with store_in_use:
                rest = engine.turn()
            if engine.may_close:
                return
            bell.is_heeded = True
            ready = select(0.0 if engine.has_work else min(rest, LONGEST_SLEEP))
            bell.is_heeded = False
            for key, _ in ready:
                if len(ready) == 1 or watched.get(key.fd) is key:  # another may have closed it
                    key.data()
