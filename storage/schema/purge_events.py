"""The events of a purge job's log, which stays as its audit record."""

from typing import Any, TypeAlias

from msgspec import Struct

from perdure.storage.schema.events import Event
from perdure.storage.schema.values import ErrorInfo


class OrderRecord(Struct, frozen=True, array_like=True):
    """The stored form of a `PurgeOrder`."""

    account: str
    job_id: int
    reason: str
    principal: str
    expect_empty: bool
    details: Any
    compact: bool


class PurgeQueued(Event, tag=1):
    """The job was queued and its account locked.

    `needs_runner` and `needs_release` say whether it must wait for a host that has `purge_runner`
    and `gate_release`.
    """

    order: OrderRecord
    place: int  # its key in the queue
    needs_runner: bool
    needs_release: bool


class PurgeStarted(Event, tag=2):
    """The job reached the head of the queue."""


class RunnerCalled(Event, tag=3):
    """The host's `purge_runner` is about to be called."""


class RunnerReturned(Event, tag=4):
    """The host's `purge_runner` returned without an error."""


class AccountErased(Event, tag=5):
    """The account's data, all stored under the number `space`, became unreachable."""

    space: int
    runs: int


class AccountSwept(Event, tag=6):
    """The records were deleted, and compacted away if the order asked for that."""


class PurgeAborted(Event, tag=7):
    """The job failed. Its hold on the gate is still to be released."""

    error: ErrorInfo


class HoldReleased(Event, tag=8):
    """The job's hold on the account's gate was released."""


class PurgeEnded(Event, tag=9):
    """The job is over. `release_error` is why the host's `gate_release` failed, if it did."""

    release_error: ErrorInfo | None


class RunnerInterrupted(Event, tag=10):
    """The system itself interrupted `purge_runner`, so that call does not count."""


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
