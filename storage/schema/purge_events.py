"""The events of a purge job's log, which stays as its audit record."""

from typing import Any, TypeAlias

from msgspec import Struct

from perdure.storage.schema.events import Event
from perdure.storage.schema.values import ErrorInfo


class OrderRecord(Struct, frozen=True, array_like=True):
    account: str
    job_id: int
    reason: str
    principal: str
    expect_empty: bool
    details: Any
    compact: bool


class PurgeQueued(Event, tag=1):
    order: OrderRecord
    place: int  # its key in the queue
    needs_runner: bool
    needs_release: bool


class PurgeStarted(Event, tag=2):
    pass


class RunnerCalled(Event, tag=3):
    pass


class RunnerReturned(Event, tag=4):
    pass


class AccountErased(Event, tag=5):
    space: int
    runs: int


class AccountSwept(Event, tag=6):
    """The records are deleted, and compacted away if the order asked for that."""


class PurgeAborted(Event, tag=7):
    error: ErrorInfo


class HoldReleased(Event, tag=8):
    pass


class PurgeEnded(Event, tag=9):
    release_error: ErrorInfo | None


class RunnerInterrupted(Event, tag=10):
    """The system itself cut the last call short, so that call does not count."""


PurgeEvent: TypeAlias = (
    PurgeQueued
    | PurgeStarted
    | RunnerCalled
    | RunnerInterrupted
    | RunnerReturned
    | AccountErased
    | AccountSwept
    | PurgeAborted
    | HoldReleased
    | PurgeEnded
)
