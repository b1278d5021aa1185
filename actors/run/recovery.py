"""Finds, in batches, the stored runs that must be woken when a store opens or code arrives."""

from collections.abc import Callable, Collection
from functools import partial
from itertools import islice

from perdure.actors.core.actor import WAKE
from perdure.actors.core.jobs import Batches
from perdure.actors.core.unit_of_work import UnitOfWork
from perdure.actors.run.messages import Refresh
from perdure.actors.run.registry import RunRegistry
from perdure.storage import run_index
from perdure.storage.schema.events import DECIDED, RunStatus
from perdure.storage.store import Store
from perdure.storage.table import u64

RUNS_PER_BATCH = 256


class Recovery:
    """Its methods give background jobs."""

    def __init__(self, store: Store, work: UnitOfWork, runs: RunRegistry) -> None:
        self._store, self._work, self._runs = store, work, runs

    def revive_active(self) -> Batches:
        """Load every run that had work to do. Those that only wait stay on disk."""
        return self._visit(list(RunStatus), True, lambda number: self._runs.tell(number, WAKE))

    def refresh_blocked(self, workflows: Collection[str]) -> Batches:
        """Give the blocked runs of these workflows another chance."""

        def refresh(number: int) -> None:
            if self._store.runs.require(u64(number)).workflow in workflows:
                self._runs.tell(number, Refresh())

        try_refresh = partial(self._work.attempt, refresh)  # damage must not hold back the others
        yield from self._visit([RunStatus.BLOCKED], False, try_refresh)
        yield from self._visit(DECIDED, True, try_refresh)  # their clean-up may be blocked

    def _visit(
        self, statuses: Collection[RunStatus], only_active: bool, visit: Callable[[int], object]
    ) -> Batches:
        before = None
        while True:
            found = run_index.numbers_with_status(
                self._store, statuses, before=before, only_active=only_active
            )
            numbers = list(islice(found, RUNS_PER_BATCH))
            for number in numbers:
                visit(number)
            if len(numbers) < RUNS_PER_BATCH:
                return
            before = numbers[-1]
            yield
