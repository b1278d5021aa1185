"""The parts of the engine that the purge actor may use."""

from msgspec import Struct

from perdure.actors.accounts import Accounts
from perdure.actors.core.clock import Clock, Timers
from perdure.actors.core.jobs import BackgroundJobs
from perdure.actors.core.unit_of_work import UnitOfWork
from perdure.actors.core.waiters import Waiters
from perdure.actors.dispatch.tracker import TaskTracker
from perdure.actors.maintenance.copying import Copier
from perdure.actors.maintenance.garbage_collector import GarbageCollector
from perdure.actors.run.catalog import Catalog
from perdure.actors.run.registry import RunRegistry
from perdure.storage.store import Store


class PurgeMeter:
    """What the queue remembers from the store's opening on, through crashes of its actor."""

    def __init__(self) -> None:
        self.stopped = False
        self.runner_calls = 0
        self.last_runner_token = 0  # so that each call is counted once
        self.in_flight: set[int] = set()
        self.peak_in_flight = 0


class PurgeServices(Struct, frozen=True):
    """The purge actor is given the same object each time that it is rebuilt."""

    store: Store
    clock: Clock
    timers: Timers
    work: UnitOfWork
    jobs: BackgroundJobs
    waiters: Waiters
    catalog: Catalog
    accounts: Accounts
    tracker: TaskTracker
    runs: RunRegistry
    collector: GarbageCollector
    copier: Copier
    meter: PurgeMeter
    timeout: float  # for each hook, and for the account's steps to end
