"""Decides when the unit of work commits, and what follows when that fails.

A commit is made at once when a caller waits, or when the executors have nothing left to run.
Otherwise commits are grouped. Status updates ride along, or go when their buffer is due.

A failed commit is tried again with backoff. One that frees room may spend the disk's reserve, and
from then until there is room again no other work is taken on.
"""

from collections.abc import Callable

from perdure.actors.core import logs
from perdure.actors.core.clock import Clock, Timers
from perdure.actors.core.replies import refuse
from perdure.actors.core.unit_of_work import UnitOfWork
from perdure.actors.protocol import commands
from perdure.actors.protocol.calls import Call
from perdure.storage.errors import StorageError
from perdure.storage.store import Store

# A group stays open for a few commits' worth of time, so that a slow disk is not the bottleneck.
GROUP_SHORTEST, GROUP_LONGEST, GROUP_COMMITS = 0.004, 0.025, 6
# A caller who writes in a loop is back this soon, and its next commit can take the outcomes along.
WRITER_RETURNS_IN = 0.001
BACKOFF_FIRST, BACKOFF_LONGEST = 0.01, 1.0
# Staged work up to this size goes along when the reserve is spent. More would use it up.
MOST_BYTES_ON_RESERVE = 2**17
LOOK_FOR_ROOM_EVERY = 1.0
NEVER = float("inf")


class Committer:
    """`stalled` is called whenever the engine must stop taking on work."""

    def __init__(
        self,
        work: UnitOfWork,
        store: Store,
        clock: Clock,
        timers: Timers,
        flush_interval: float,
        stalled: Callable[[], None],
    ) -> None:
        self._work, self._store, self._clock, self._timers = work, store, clock, timers
        self._flush_interval = flush_interval
        self._stalled = stalled
        self.commits = self.failures = 0
        self._shortage: StorageError | None = None  # set while the reserve is spent
        self._last_call_wrote = False  # a second write, with no read between, looks like a loop
        self._writer_due = 0.0
        self._group_until = self._flush_at = self._retry_at = NEVER
        self._group_length = GROUP_SHORTEST
        self._backoff = BACKOFF_FIRST

    @property
    def refusal(self) -> StorageError | None:
        """Why no new work is taken on, unless it frees room."""
        return self._work.failure or self._shortage

    def refusal_of(self, command: Call[object]) -> StorageError | None:
        """Why the disk cannot take this command now, if it cannot."""
        if (refusal := self.refusal) is None or isinstance(command, commands.FreesRoom):
            return None
        if isinstance(command, commands.CopyStore):  # compaction makes room, but needs commits
            return self._work.failure if command.destination is None else None
        return refusal

    @property
    def is_too_large_for_reserve(self) -> bool:
        """Whether the work that fails to commit would use up the reserve, were that spent."""
        return self._work.failure is not None and self._store.staged_size() > MOST_BYTES_ON_RESERVE

    @property
    def expects_writer(self) -> bool:
        """Whether a caller seems to be writing in a loop."""
        return self._writer_due > self._clock.monotonic()

    def expect_no_writer(self) -> None:
        """A caller has read something, so it is not writing in a loop."""
        self._last_call_wrote, self._writer_due = False, 0.0

    def delay(self, executors_are_fed: Callable[[], bool]) -> float:
        """How long until `commit` is due."""
        work, now = self._work, self._clock.monotonic()
        if work.failure is not None:
            return 0.0 if work.has_replies else self._retry_at - now
        if work.buffered_updates and self._flush_at == NEVER:
            self._flush_at = now + self._flush_interval
        if work.is_awaited or self._flush_at <= now:
            return 0.0
        if not (work.actions or work.needs_write):
            return self._flush_at - now
        if not executors_are_fed():
            return self._writer_due - now
        if self._group_until == NEVER:
            self._group_until = now + self._group_length
        return self._group_until - now

    def commit(self) -> StorageError | None:
        """Write what is staged, and then act on it. The result is the error, if that failed."""
        work, began = self._work, self._clock.monotonic()
        if work.needs_write or self._flush_at <= began:
            was_failing = work.failure is not None
            try:
                self._write()
            except StorageError as error:
                self._back_off(error, was_failing)
                return error
            took = self._clock.monotonic() - began
            self._group_length = min(max(GROUP_COMMITS * took, GROUP_SHORTEST), GROUP_LONGEST)
            self.commits += 1
            self._flush_at, self._backoff = NEVER, BACKOFF_FIRST
        self._group_until = NEVER
        if work.has_replies:
            if self._last_call_wrote:
                self._writer_due = self._clock.monotonic() + WRITER_RETURNS_IN
            self._last_call_wrote = True
        work.act()
        return None

    def _write(self) -> None:
        try:
            self._work.write()
        except StorageError as error:
            if not self._work.may_spend_reserve or self._shortage is not None:
                raise
            self._store.backend.spend_reserve()
            self._shortage = StorageError(f"{error}; until then, cancel, delete and purge work")
            self._stalled()
            self._timers.call_later(0.0, self._look_for_room)
            self._work.write()

    def _look_for_room(self) -> None:
        if self._store.backend.has_room():
            self._shortage = None
        else:
            self._timers.call_later(LOOK_FOR_ROOM_EVERY, self._look_for_room)

    def _back_off(self, error: StorageError, was_failing: bool) -> None:
        if not was_failing:
            logs.error("nothing is dispatched until a commit succeeds: %s", error)
            self._stalled()
        self.failures += 1
        self._retry_at = self._clock.monotonic() + self._backoff
        self._backoff = min(2 * self._backoff, BACKOFF_LONGEST)
        refuse(self._work.take_replies(), error)
