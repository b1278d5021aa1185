"""An owner's lease as its own clock judges it, and the statements that it makes under it."""

import time

from perdure.storage.backends.postgres.address import PostgresStore
from perdure.storage.backends.postgres.connection import (
    Connection,
    DatabaseError,
    Parameter,
    Rows,
    within,
)
from perdure.storage.backends.protocol import TablesInUse
from perdure.storage.errors import CorruptStore, LeaseLost, PerdureError, StorageError

FENCED, COMMIT_MISSING, LOCKED = "PD001", "PD002", "55P03"
LASTING_STATES = ("42", "XX")  # a missing privilege or object, and damaged data
LONGEST_LOCK_WAIT = 5.0  # the sum of the timeouts of one of the schema's functions
FIRST_BACKOFF, LONGEST_BACKOFF = 0.005, 0.1
SLOWEST_LINK = 5e6  # bytes a second


class Lease:
    """It is counted from before its renewal was sent, so it ends here before it does elsewhere.

    Once it has ended, it stays so. Any thread may use it.
    """

    def __init__(self, epoch: int, seconds: float, asked_at: float) -> None:
        self.epoch, self.seconds = epoch, seconds
        self._ends_at = asked_at + seconds
        self._has_ended, self._why = False, "its lease has run out"
        self.last_batch = 0  # the newest that is known to have committed
        self.damage: PerdureError | None = None  # why no system here may claim the store again

    def left(self) -> float:
        if (left := self.until_expiry()) <= 0:
            self._has_ended = True
        return 0.0 if self._has_ended else left

    def until_expiry(self) -> float:
        """As `left`, had it not been ended early."""
        return self._ends_at - time.monotonic()

    def renew(self, asked_at: float) -> None:
        if self.left():
            self._ends_at = asked_at + self.seconds

    def end(self, why: str | None = None) -> None:
        self._why, self._has_ended = why or self._why, True

    def require(self) -> None:
        if not self.left():
            raise LeaseLost(self._why)


def missing_commit(store: PostgresStore, detail: object) -> CorruptStore:
    return CorruptStore(
        f"{store} has lost commits that it had acknowledged ({detail}), as after a restore or a "
        "failover without synchronous replication; check what was lost, and open it again"
    )


class OwnerSession:
    """Repeats a call until it is answered, and raises `LeaseLost` when it may no longer.

    So an outage that is shorter than the lease is only a delay. One thread uses it.
    """

    def __init__(self, store: PostgresStore, lease: Lease) -> None:
        self._store, self._lease = store, lease
        self._connection = Connection(store)
        self.close = self._connection.close

    def read(self, function: str, *arguments: Parameter) -> Rows:
        """The engine takes any error from a read for damage, so a refusal ends the lease too."""
        try:
            return self._call(function, arguments, 0.0)
        except DatabaseError as error:
            if error.sqlstate.startswith(LASTING_STATES):  # so a new term would only fail again
                self._lease.damage = StorageError(*error.args)
            raise self._give_up(error) from None

    def write(self, function: str, *arguments: Parameter, size: int = 0) -> None:
        """Pass the epoch and `arguments`. `StorageError` means that nothing was written."""
        try:
            self._call(function, (self._lease.epoch, *arguments), size / SLOWEST_LINK)
        except DatabaseError as error:
            raise StorageError(*error.args) from None

    def write_or_resign(self, function: str, *arguments: Parameter) -> None:
        """For a write that no commit may overtake."""
        self.read(function, self._lease.epoch, *arguments)

    def write_with_locks(self, function: str, *arguments: Parameter, size: int = 0) -> None:
        """For a write that locks tables. It raises `TablesInUse` if they are not to be had."""
        seconds = LONGEST_LOCK_WAIT + size / SLOWEST_LINK
        try:
            self._call(function, (self._lease.epoch, *arguments), seconds)
        except DatabaseError as error:
            raise (TablesInUse if error.sqlstate == LOCKED else StorageError)(*error.args) from None

    def _call(self, function: str, arguments: tuple[Parameter, ...], seconds: float) -> Rows:
        """`seconds` is how much longer than a plain statement it may take."""
        lease, backoff, is_in_doubt = self._lease, FIRST_BACKOFF, False
        patience, may_fail_for = lease.seconds / 2 + seconds, within(lease.seconds)

        def time_left() -> float:
            return min(left(), lease.left())

        lease.require()
        while True:
            left = within(patience)
            try:
                return self._connection.call(function, *arguments, time_left=time_left)
            except DatabaseError as error:
                if left() <= 0:  # it may only be slow
                    patience, may_fail_for = 2 * patience, within(lease.seconds)
                if error.sqlstate == COMMIT_MISSING:
                    lease.damage = missing_commit(self._store, str(error).rpartition(": ")[2])
                is_final = error.sqlstate in (FENCED, COMMIT_MISSING) or not lease.left()
                # Heartbeats may renew the lease while this connection is refused for ever.
                is_final = is_final or (error.may_pass and may_fail_for() <= 0)
                # After a try that may have landed, other writes must not go under its number.
                if is_final or (is_in_doubt and not error.may_pass):
                    raise self._give_up(error) from None
                if not error.may_pass:
                    raise
            is_in_doubt = True
            time.sleep(backoff)
            backoff = min(2 * backoff, LONGEST_BACKOFF)

    def _give_up(self, error: Exception) -> LeaseLost:
        self._lease.end(str(error))
        return LeaseLost(str(error))
