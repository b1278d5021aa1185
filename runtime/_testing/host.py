"""An engine on a store in memory, with the executors that run its steps in this process."""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from typing import Any

from msgspec.structs import replace

from perdure._define.graph import Function
from perdure._executors.threads import ThreadExecutor
from perdure._testing.clock import SkippingClock
from perdure._testing.inline import InlineExecutor
from perdure._worker.shipping import Packer
from perdure.actors.core.clock import Timer
from perdure.actors.engine import Engine
from perdure.actors.protocol import commands, tasks
from perdure.actors.protocol.code import Code
from perdure.actors.protocol.executor import Executor
from perdure.actors.protocol.options import Options
from perdure.storage.backends.memory import MemoryBackend
from perdure.storage.store import Store

PLAIN, ASYNC = "plain", "async"


class LocalPacker(Packer):
    """Whichever executor a step names, it goes to the one for its kind of function."""

    def pack(self, workflow: str, functions: Mapping[str, Function], **options: Any) -> Code:
        code = super().pack(workflow, functions, **options)
        code.functions = {
            key: replace(spec, executor=ASYNC if spec.is_async else PLAIN)
            for key, spec in code.functions.items()
        }
        return code


class SimulatedHost:
    """It is the executors' `ExecutorHost`. Whichever thread needs an answer turns the engine."""

    lock = -1  # no descriptor: it has no directory to lock, nor a process to pass one to

    def __init__(self, clock: SkippingClock, options: Options) -> None:
        self.wakeup = threading.Event()  # set whenever the engine is given something to do
        self._plain = InlineExecutor(self, self._report_and_answer)
        self._async = ThreadExecutor()
        executors: dict[str, Executor] = {PLAIN: self._plain, ASYNC: self._async}
        backend = MemoryBackend()
        self.committed = Store(backend)
        self.engine = Engine(backend, clock, executors, options, self.wakeup.set)
        self._async.open(self)
        self._turning = threading.RLock()
        self._last_end = time.monotonic()

    def turn(self) -> float:
        """Do all that the engine can do now. The result is how long until a timer is due."""
        with self._turning:
            self.wakeup.clear()
            if not self.has_async_steps:
                self._last_end = time.monotonic()
            while self.engine.ended is None:
                rest = self.engine.turn()
                if self.engine.has_uncommitted:  # the clock stands still, so no group would end
                    self.engine.call(commands.Flush(), Future())
                elif rest > 0:
                    return rest
            return 0.0

    def run_plain_step(self) -> bool:
        """Run the plain step whose turn it is, if one is ready."""
        with self._turning:
            execution = self._plain.take(self.turn)
        if execution is not None:
            self._plain.run(execution)
        return execution is not None

    @property
    def has_async_steps(self) -> bool:
        return any(self._async.workers().values())

    @property
    def quiet_for(self) -> float:
        """The real time for which async steps have run without one of them ending."""
        return time.monotonic() - self._last_end

    def close(self) -> None:
        with self._turning:
            if self.engine.ended is None:
                self._plain.parking.close()
                self._async.close()
                self.engine.close()

    def report(self, report: tasks.Report) -> None:
        if isinstance(report, tasks.Ended):
            self._last_end = time.monotonic()
        self.engine.report(report)

    def post(self, action: Callable[[], object]) -> None:
        self.engine.post(action)

    def code(self, workflow: str) -> Code:
        return self.engine.code[workflow]

    def call_later(self, delay: float, action: Callable[[], object]) -> Timer:
        return self.engine.timers.call_later(delay, action)

    def watch(self, descriptor: int, events: int, action: Callable[[], object]) -> None:
        raise TypeError("a simulated system has no worker processes to watch")

    def _report_and_answer(self, report: tasks.Report) -> None:
        self.engine.report(report)
        if isinstance(report, tasks.Asked):
            self.turn()
