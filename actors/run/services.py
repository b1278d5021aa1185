"""What all run actors share: the parts of the engine that they may use."""

from collections import defaultdict
from collections.abc import Callable
from typing import Protocol

from msgspec import Struct

from perdure.actors.accounts import Accounts
from perdure.actors.core.clock import Clock
from perdure.actors.core.jobs import BackgroundJobs
from perdure.actors.core.unit_of_work import UnitOfWork
from perdure.actors.dispatch.tracker import TaskTracker
from perdure.actors.run.backlog import Backlog
from perdure.actors.run.catalog import Catalog
from perdure.actors.run.failure_log import FailureLog
from perdure.actors.run.messages import NewRun
from perdure.actors.run.retries import Retries
from perdure.actors.run.task_builder import TaskBuilder
from perdure.storage.schema.records import RunRecord
from perdure.storage.store import Store


class Peers(Protocol):
    """What a run may ask of the registry of runs, where each method is described."""

    new_nonce: Callable[[], bytes]

    def find(self, run_id: str) -> RunRecord | None: ...

    def tell(self, number: int, message: object) -> None: ...

    def read_ahead(self, number: int) -> bool: ...

    def load_for(self, number: int, waiter: int) -> bool: ...

    def wake_later(self, number: int) -> None: ...

    def will_wake(self, number: int) -> bool: ...

    def create(self, run: NewRun) -> RunRecord: ...

    def update(self, old: RunRecord, new: RunRecord) -> None: ...

    def touch(self, number: int, upkeep: float) -> None: ...

    def is_erased(self, record: RunRecord) -> bool: ...


class RunServices(Struct, frozen=True):
    """One object for all runs, so that a run's actor stays small."""

    store: Store
    committed: Store  # a view of what is durable, for what steps read
    clock: Clock
    work: UnitOfWork
    jobs: BackgroundJobs
    catalog: Catalog
    accounts: Accounts
    tracker: TaskTracker
    task_builder: TaskBuilder
    retries: Retries
    backlog: Backlog
    failure_log: FailureLog
    # Since the store was opened, by workflow: events by their class, and verdicts by their status.
    event_counts: defaultdict[tuple[str, object], int]
    runs_steps: bool  # False in a process that only answers calls
    survivors: tuple[str, ...]  # replicas; the name of a worker ends with that of its own
