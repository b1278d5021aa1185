"""The workflow functions that wait inside workers, so that they need not be replayed."""

import zlib
from collections.abc import Callable, Mapping

from msgspec import Struct

from perdure.actors.dispatch.execution import Execution
from perdure.actors.protocol import tasks
from perdure.actors.protocol.executor import Executor
from perdure.storage.table import u64

MOST_PARKED = 256


class Parked(Struct):
    """One parked function. It is known by the token of the task that left it."""

    executor: str
    token: int
    workflow: str
    account: str | None
    seen: int  # the last change to its journal that it knows
    is_sound: bool = False  # its run has taken in all that it said


class ParkedFunctions:
    """A bounded cache, by run. Dropping one unwinds it in its worker, and costs only a replay."""

    def __init__(self, executors: Mapping[str, Executor]) -> None:
        self._executors = executors
        self.by_run: dict[int, Parked] = {}

    def add(self, execution: Execution, seen: int) -> None:
        task = execution.task
        self.drop(task.run_number)
        if len(self.by_run) >= MOST_PARKED:
            # Not the oldest: runs that take turns would each be dropped just before their next.
            self.drop(list(self.by_run)[zlib.crc32(u64(task.token)) % len(self.by_run)])
        parked = Parked(execution.executor, task.token, task.workflow, task.account, seen)
        self.by_run[task.run_number] = parked

    def drop(self, run: int) -> None:
        if (parked := self.by_run.pop(run, None)) is not None:
            self._executors[parked.executor].notify(tasks.Cancelled(parked.token))

    def drop_where(self, is_stale: Callable[[Parked], bool]) -> None:
        for run in [run for run, parked in self.by_run.items() if is_stale(parked)]:
            self.drop(run)
