"""The thread that turns an engine, and serves its executors."""

import contextlib
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import partial
from typing import Protocol

from perdure._base.replies import Latch
from perdure._executors import exits
from perdure._executors.protocol import ExecutorHost
from perdure._host.log_writer import LogWriter
from perdure._os.lock_marks import identity, thread_mark
from perdure._os.poller import SpinningPoller
from perdure.actors.core import logs
from perdure.actors.core.clock import SystemClock, Timer
from perdure.actors.engine import Engine
from perdure.actors.protocol.code import Code
from perdure.actors.protocol.errors import SystemClosed
from perdure.actors.protocol.executor import Executor
from perdure.actors.protocol.options import Options
from perdure.storage.backends.protocol import Backend
from perdure.storage.errors import LeaseLost, PerdureError

LONGEST_SLEEP = 1.0  # the wall clock may jump, or the machine be suspended


class Executors(Protocol):
    """Where a dispatcher's tasks go. None of it may raise."""

    @property
    def by_name(self) -> Mapping[str, Executor]: ...

    def open(self, host: ExecutorHost) -> None: ...

    def close(self) -> None: ...


class Dispatcher:
    """Alternates between a turn of the engine and a poll of descriptors, on a thread of its own.

    It is the executors' `ExecutorHost`. `ended` is called on its thread, as the last thing.
    """

    def __init__(
        self,
        backend: Backend,
        executors: Executors,
        options: Options,
        lock: int,
        store_in_use: AbstractContextManager[object],
        ended: Callable[[], None],
    ) -> None:
        self._poller, by_name = SpinningPoller(), executors.by_name
        try:
            self.engine = Engine(backend, SystemClock(), by_name, options, self._poller.wake)
        except BaseException:
            self._poller.close()
            raise
        self.lock, self._identity = lock, identity(lock)
        self._store_in_use = store_in_use
        self.post, self.report = self.engine.post, self.engine.report
        self.watch = self._poller.watch
        self._code = self.engine.code
        self._executors = executors
        self.failure: PerdureError | None = None  # why it stopped, unless it lost its lease
        self.has_lost_lease = False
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

    @property
    def is_here(self) -> bool:
        """Whether the caller is on its thread, as a user's executor is."""
        return threading.current_thread() is self._thread

    def join(self) -> None:
        if not self.is_here:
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
        logs.writer.set(self._log_writer.add)
        exits.time_left.set(lambda: (self._close_by or 0.0) - time.monotonic())
        with contextlib.ExitStack() as stack:
            for last in (self._gone.open, self._log_writer.close, self._ended, self.release):
                stack.callback(last)
            stack.callback(self._close_engine)
            try:
                stack.callback(self._executors.close)
                self._executors.open(self)
                self._serve()
            except LeaseLost as error:
                logs.warning("this system is no longer the owner: %s", error)
                self.has_lost_lease = True
            except BaseException as error:
                logs.critical("the system has stopped", exc_info=error)
                stopped = SystemClosed(f"the system stopped on {error!r}; open the store again")
                self.failure = error if isinstance(error, PerdureError) else stopped

    def _close_engine(self) -> None:
        deposed = SystemClosed("this system is no longer the owner")
        with self._store_in_use, contextlib.suppress(LeaseLost):
            self.engine.close(deposed if self.has_lost_lease else self.failure)

    def _serve(self) -> None:
        engine, poller, store_in_use = self.engine, self._poller, self._store_in_use
        has_work = partial(getattr, engine, "has_work")
        while True:
            with store_in_use:
                idle_for = engine.turn()
            if engine.may_close:
                return
            poller.may_spin = engine.expects_report
            poller.poll(min(idle_for, LONGEST_SLEEP), has_work)
