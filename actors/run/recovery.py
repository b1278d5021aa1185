"""Finds, in batches, the stored runs that must be woken when a store opens or code arrives."""

from collections.abc import Callable, Collection
from itertools import islice

from perdure.actors.core.actor import WAKE
from perdure.actors.core.jobs import Batches
from perdure.actors.run.messages import Refresh
from perdure.actors.run.registry import RunRegistry
from perdure.storage import run_index
from perdure.storage.errors import CorruptStore
from perdure.storage.schema.events import DECIDED, RunStatus
from perdure.storage.store import Store
from perdure.storage.table import u64

RUNS_PER_BATCH = 256


class Recovery:
    """Its methods give background jobs."""

    def __init__(self, store: Store, runs: RunRegistry) -> None:
        self._store, self._runs = store, runs

    def revive_active(self) -> Batches:
        """Load every run that had work to do. Those that only wait stay on disk."""
        return self._tell(WAKE, list(RunStatus), True, lambda number: True)

    def refresh_blocked(self, workflows: Collection[str]) -> Batches:
        """Give the blocked runs of these workflows another chance."""

        def is_meant(number: int) -> bool:
            try:
                return self._store.runs.require(u64(number)).workflow in workflows
            except CorruptStore:  # which must not hold back the others
                return False

        yield from self._tell(Refresh(), [RunStatus.BLOCKED], False, is_meant)
        yield from self._tell(Refresh(), DECIDED, True, is_meant)  # their clean-up may be blocked

    def _tell(
        self,
        message: object,
        statuses: Collection[RunStatus],
        only_active: bool,
        is_meant: Callable[[int], bool],
    ) -> Batches:
        before = None
        while True:
            found = run_index.numbers_with_status(
                self._store, statuses, before=before, only_active=only_active
            )
            numbers = list(islice(found, RUNS_PER_BATCH))
            for number in filter(is_meant, numbers):
                while not self._runs.read_ahead(number):
                    yield
                self._runs.tell(number, message)
            if len(numbers) < RUNS_PER_BATCH:
                return
            before = numbers[-1]
            yield
