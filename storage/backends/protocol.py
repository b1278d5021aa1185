"""What a store needs of the place where its records live.

A backend may be across a network, so count each call as a round trip: read many keys with
`get_many`, and give a scan a `limit`. `tests/storage/backends/test_contract.py` holds every
backend to this protocol.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Protocol, TypeAlias

from perdure.storage.errors import StorageError

Batch: TypeAlias = Mapping[bytes, bytes | None]  # None deletes the key

# Keys lie in this range, whose end is excluded. Beyond it a backend may keep records of its own.
FIRST_KEY, END_OF_KEYS = b"\x00", b"\xff"
# A new store has the first format. This release reads every one up to the newest.
FIRST_FORMAT, NEWEST_FORMAT = 1, 2


class TablesInUse(StorageError):
    """Another user of the database holds a lock that a draft needs."""


class Draft(Protocol):
    """The receiving end of a copy: records that nobody can read until they are all there."""

    def commit(self, batch: Batch) -> None:
        """Add records, or change or delete some that were added."""

    def finish(self, format_version: int) -> None:
        """Make the records a store of at least that format, atomically and durably.

        After `TablesInUse`, the draft is as it was, and can be written and finished again.
        """

    def abandon(self) -> None:
        """Discard the records. It never raises, and may follow a `finish` that did."""


class Reader(Protocol):
    """An ordered map of bytes. One thread uses it at a time."""

    format_version: int  # says which kinds of record it may hold

    def get(self, key: bytes) -> bytes | None: ...

    def get_many(self, keys: Sequence[bytes]) -> list[bytes | None]:
        """What `get` gives for each of `keys`, in their order."""

    def scan(
        self, start: bytes, stop: bytes, *, reverse: bool = False, limit: int | None = None
    ) -> Iterator[tuple[bytes, bytes]]:
        """The first `limit` records with `start <= key < stop`, counted from the end if `reverse`.

        Values can be large and the caller may stop early, so a backend fetches a bounded amount
        at a time. The iterator must not be used after a write.
        """


class Backend(Reader, Protocol):
    """A map with atomic, durable batches. Any call may raise `LeaseLost`, if it has a lease."""

    def commit(self, batch: Batch) -> None:
        """Apply all of `batch` or none. After `StorageError` either may be true."""

    def upgrade_format(self, version: int) -> None:
        """Durably raise the format to at least `version`, which earlier releases then refuse.

        It is a write. After `StorageError` it may or may not have happened, so call it again.
        """

    def begin_rewrite(self) -> Draft:
        """An empty draft that, once finished, replaces all the records here. One at a time."""

    def spend_reserve(self) -> None:
        """Free the space that was held back for when writes find no room. It never raises."""

    def has_room(self) -> bool:
        """Try to take a spent reserve back, and say whether ordinary writes may go on.

        After False the reserve's room is still free. It counts as a write.
        """

    def close(self) -> None: ...
