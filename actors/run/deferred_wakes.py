"""Wakes, in later turns, the runs whose news for other runs did not fit into one."""

from collections.abc import Callable
from itertools import islice

from perdure.actors.core.jobs import BackgroundJobs, Batches
from perdure.storage.errors import CorruptStore
from perdure.storage.store import Store
from perdure.storage.table import u64

WOKEN_PER_BATCH = 50


class DeferredWakes:
    """It is only in memory. A run that waits here is active, so a restart wakes it too."""

    def __init__(
        self,
        store: Store,
        jobs: BackgroundJobs,
        read_ahead: Callable[[int], bool],
        wake: Callable[[int], None],
    ) -> None:
        self._store, self._jobs, self._read_ahead, self._wake = store, jobs, read_ahead, wake
        self.waiting: dict[int, dict[int, None]] = {}  # by the run that must be loaded first
        self._has_job = False

    def add(self, waiter: int, once_loaded: int) -> None:
        self.waiting.setdefault(once_loaded, {})[waiter] = None
        if not self._has_job:
            self._has_job = True
            self._jobs.add(self._wake_all())

    def has_any_under(self, root: int) -> bool:
        """Whether this run waits, or one that it has called, however indirectly."""
        return any(
            root in waiters or self._is_under(number, root)
            for number, waiters in self.waiting.items()
        )

    def until_none_under(self, root: int) -> Batches:
        while self.has_any_under(root):
            yield

    def _is_under(self, number: int, root: int) -> bool:
        while number > root:  # a caller is older than its children
            try:
                record = self._store.runs.get(u64(number))
            except CorruptStore:  # which must not fail the cancel of another run
                return False
            number = 0 if record is None else record.caller or 0
        return number == root

    def _wake_all(self) -> Batches:
        try:
            while self.waiting:
                waiters = self.waiting.pop(number := next(iter(self.waiting)))
                if self._read_ahead(number):
                    for waiter in list(islice(waiters, WOKEN_PER_BATCH)):
                        del waiters[waiter]
                        self._wake(waiter)
                if waiters:
                    self.waiting[number] = waiters  # behind the others
                yield
        finally:
            self._has_job = False
