"""The thread that turns an engine, and serves its executors."""

import contextlib
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial

from perdure._base.replies import Latch
from perdure._executors import exits
from perdure._executors.guard import GuardedExecutor
from perdure._executors.protocol import TaskExecutor
from perdure._host.log_writer import LogWriter
from perdure._os.lock_marks import identity, thread_mark
from perdure._os.poller import Poller
from perdure.actors.core import logs
from perdure.actors.core.clock import SystemClock, Timer
from perdure.actors.engine import Engine
from perdure.actors.protocol.code import Code
from perdure.actors.protocol.errors import SystemClosed
from perdure.actors.protocol.options import Options
from perdure.storage.backends.protocol import Backend
from perdure.storage.errors import PerdureError

LONGEST_SLEEP = 1.0  # the wall clock may jump, or the machine be suspended


class Dispatcher:
    """Alternates between a turn of the engine and a poll of descriptors, on a thread of its own.

    It is the executors' `ExecutorHost`. `ended` is called on its thread, as the last thing.
    """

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
        self._poller = Poller()
        try:
            self.engine = Engine(backend, SystemClock(), guarded, options, self._poller.wake)
        except BaseException:
            self._poller.close()
            raise
        self.lock, self._identity = lock, identity(lock)
        self._store_in_use = store_in_use
        self.post, self.report = self.engine.post, self.engine.report
        self.watch = self._poller.watch
        self._code = self.engine.code
        self._executors = list(guards.values())
        self._close_by: float | None = None
        self._ended = ended
        self._gone = Latch()
        self._log_writer = LogWriter()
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
        self._poller.close()

    def code(self, workflow: str) -> Code:
        # A step that runs in the host begins by asking for its code.
        thread_mark.set(self._identity)
        return self._code[workflow]

    def call_later(self, delay: float, action: Callable[[], object]) -> Timer:
        return self.engine.timers.call_later(delay, action)

    def _run(self) -> None:
        failure = None
        logs.writer.set(self._log_writer.add)
        exits.time_left.set(lambda: (self._close_by or 0.0) - time.monotonic())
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
        engine, poll, store_in_use = self.engine, self._poller.poll, self._store_in_use
        has_work = partial(getattr, engine, "has_work")
        while True:
            with store_in_use:
                idle_for = engine.turn()
            if engine.may_close:
                return
            poll(min(idle_for, LONGEST_SLEEP), has_work)
