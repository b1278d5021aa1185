"""The events of a purge job's log, which stays as its audit record."""

from typing import Any, TypeAlias

from msgspec import Struct

from perdure.storage.schema.events import Event
from perdure.storage.schema.values import ErrorInfo


class OrderRecord(Struct, frozen=True, array_like=True):
    """What a caller asked of a purge."""

    account: str
    job_id: int
    reason: str
    principal: str
    expect_empty: bool
    details: Any
    compact: bool


class PurgeQueued(Event, tag=1):
    """The job has joined the queue. This is the first event of its log."""

    order: OrderRecord
    place: int  # its key in the queue
    needs_runner: bool
    needs_release: bool


class PurgeStarted(Event, tag=2):
    """The job has reached the head of the queue."""


class RunnerCalled(Event, tag=3):
    """The user's runner hook is about to be called."""


class RunnerReturned(Event, tag=4):
    """The runner hook has returned without an error."""


class AccountErased(Event, tag=5):
    """The account has a new, empty space. What `space` holds is unreachable."""

    space: int
    runs: int


class AccountSwept(Event, tag=6):
    """The records are deleted, and compacted away if the order asked for that."""


class PurgeAborted(Event, tag=7):
    """The job has failed."""

    error: ErrorInfo


class HoldReleased(Event, tag=8):
    """The job no longer holds the account's gate."""


class PurgeEnded(Event, tag=9):
    """The job is over. `release_error` is set if the release hook failed."""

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
