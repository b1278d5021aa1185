"""Decides when to commit, and holds back everything that must wait for the commit.

A commit is made at once when a caller waits or the executors have nothing left to run.
Otherwise commits are grouped. Status updates ride along, or go when their buffer is due.

On a full disk, a commit that frees room may spend the disk's reserve. From then until there is
room again, nothing else is taken on.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

from perdure.actors import logs
from perdure.actors.calls import Reply, answer
from perdure.storage.errors import StorageError

if TYPE_CHECKING:
    from perdure.actors.engine import Engine

# A group stays open for a few commits' worth of time, so that a slow disk is not the bottleneck.
GROUP_SHORTEST, GROUP_LONGEST, GROUP_COMMITS = 0.004, 0.025, 4
# A caller who writes in a loop is back this soon, and its next commit can take the outcomes along.
WRITER_RETURNS_IN = 0.001
BACKOFF_FIRST, BACKOFF_LONGEST = 0.01, 1.0
# Staged work up to this size goes along when the reserve is spent. More would use it up.
MOST_BYTES_ON_RESERVE = 2**17
LOOK_FOR_ROOM_EVERY = 1.0
NEVER = float("inf")


class Answering:
    """A reply that waits for the commit. An exception as its value is raised to the caller."""

    __slots__ = ("reply", "value")

    def __init__(self, reply: Reply, value: object) -> None:
        self.reply = reply
        self.value = value

    def __call__(self) -> None:
        answer(self.reply, self.value)


class Commits:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self.actions: list[Callable[[], object]] = []
        self.events_staged = False  # actors hold events that must be durable
        self.buffered_updates = 0
        self.failure: StorageError | None = None  # set while commits fail
        self._shortage: StorageError | None = None  # set while the reserve is spent
        self._claims_reserve = False
        self._kept = 0  # a mark in the store's staged writes
        self.count = self.failures = 0
        self._urgent = self._has_writer = False
        self._last_call_wrote = False  # a second write, with no read between, looks like a loop
        self._writer_due = 0.0
        self._group_until = self._flush_at = self._retry_at = NEVER
        self._group_length = GROUP_SHORTEST
        self._backoff = BACKOFF_FIRST

    def afterwards(self, action: Callable[[], object]) -> None:
        """Do something that a caller or a step waits for, once all that is staged is durable."""
        self.actions.append(action)
        self._urgent = True

    def once_committed(self, action: Callable[[], object]) -> None:
        """Do something after the next commit, which it does not hasten."""
        self.actions.append(action)

    def reply(self, reply: Reply, value: object) -> None:
        self.afterwards(Answering(reply, value))
        self._has_writer = True

    def expect_no_writer(self) -> None:
        self._last_call_wrote, self._writer_due = False, 0.0

    def buffer_update(self) -> None:
        self.buffered_updates += 1
        options = self._engine.options
        if self.buffered_updates >= options.flush_threshold:
            self.events_staged = True
        elif self.buffered_updates == 1:
            self._flush_at = self._engine.clock.monotonic() + options.flush_interval

    def flush(self) -> None:
        self.events_staged |= self.buffered_updates > 0

    @property
    def pending(self) -> bool:
        return self.events_staged or self._engine.store.dirty

    @property
    def refusal(self) -> StorageError | None:
        """Why no new work is taken on, unless it frees room."""
        return self.failure or self._shortage

    def claim_reserve(self) -> None:
        """Let the next commit spend the disk's reserve, should it fail without."""
        if self.failure is not None and not self._claims_reserve:
            self._retry_at = -NEVER
        self._claims_reserve = True

    def is_too_large_for_reserve(self) -> bool:
        if self.failure is None:
            return False
        self._engine.runs.persist()
        return self._engine.store.staged_size() > MOST_BYTES_ON_RESERVE

    def keep_staged(self) -> None:
        """Put what is staged now beyond the reach of `drop_staged`."""
        self._kept = self._engine.store.mark()

    def drop_staged(self) -> None:
        assert self.failure is not None
        self.fail_replies(self.failure)
        self._engine.store.roll_back(self._kept)
        self.actions.clear()
        self.events_staged = True  # only a commit that succeeds ends the failure

    def delay(self) -> float:
        """How long until `commit` is due."""
        now = self._engine.clock.monotonic()
        if self.failure is not None:
            return self._retry_at - now
        if self._urgent or self._flush_at <= now:
            return 0.0
        if not (self.pending or self._engine.broker.uncommitted or self._engine.runs.may_retire):
            return self._flush_at - now
        if not self._engine.broker.has_enough_to_do():
            return self._writer_due - now
        if self._group_until == NEVER:
            self._group_until = now + self._group_length
        return self._group_until - now

    def commit(self) -> None:
        engine = self._engine
        began = engine.clock.monotonic()
        if self.pending or self._flush_at <= began:
            engine.closed_runs.clear()
            engine.runs.persist()
            try:
                self._write()
            except StorageError as error:
                self._back_off(error)
                return
            took = engine.clock.monotonic() - began
            self._group_length = min(max(GROUP_COMMITS * took, GROUP_SHORTEST), GROUP_LONGEST)
            self.count += 1
            self.events_staged, self.buffered_updates, self._flush_at = False, 0, NEVER
            self.failure, self._backoff, self._kept = None, BACKOFF_FIRST, 0
        self._urgent, self._claims_reserve, self._group_until = False, False, NEVER
        if self._has_writer:
            if self._last_call_wrote:
                self._writer_due = engine.clock.monotonic() + WRITER_RETURNS_IN
            self._has_writer, self._last_call_wrote = False, True
        engine.runs.retire_idle()
        engine.broker.admit_committed()
        actions, self.actions = self.actions, []
        for action in actions:
            action()
        engine.waiters.check_touched()

    def fail_replies(self, error: Exception) -> None:
        """Tell the waiting callers that their calls are not known to have happened."""
        replies = [action.reply for action in self.actions if isinstance(action, Answering)]
        self.actions = [action for action in self.actions if not isinstance(action, Answering)]
        for reply in replies + self._engine.chores.take_replies():
            answer(reply, type(error)(*error.args))

    def _write(self) -> None:
        store = self._engine.store
        try:
            store.commit()
        except StorageError as error:
            if not self._claims_reserve or self._shortage is not None:
                raise
            store.backend.spend_reserve()
            self._shortage = StorageError(f"{error}; until then, cancel, delete and purge work")
            self._engine.broker.recall()
            self._engine.timers.call_later(0.0, self._look_for_room)
            store.commit()

    def _look_for_room(self) -> None:
        if self._engine.store.backend.has_room():
            self._shortage = None
        else:
            self._engine.timers.call_later(LOOK_FOR_ROOM_EVERY, self._look_for_room)

    def _back_off(self, error: StorageError) -> None:
        engine = self._engine
        if self.failure is None:
            logs.error("nothing is dispatched until a commit succeeds: %s", error)
            engine.broker.recall()
        self.failure = error
        self.failures += 1
        self._retry_at = engine.clock.monotonic() + self._backoff
        self._backoff = min(2 * self._backoff, BACKOFF_LONGEST)
        self.fail_replies(error)
