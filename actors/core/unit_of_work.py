"""All that has been decided since the last commit, and all that must wait for the next.

Writes, messages between actors, replies and other actions are staged here together. So `roll_back`
can take back all that one message did, and nothing is acted on before it is durable.
"""

from collections import deque
from collections.abc import Callable

from msgspec import Struct

from perdure.actors.core.actor import Outbox
from perdure.actors.core.replies import answer, refuse
from perdure.actors.protocol.calls import Reply
from perdure.storage.errors import StorageError
from perdure.storage.store import Store

Mark = tuple[int, int, int, int]


class _Answer(Struct, gc=False):
    """A reply that waits for the commit."""

    reply: Reply
    value: object


class UnitOfWork:
    """Any part may stage work here. Only the `Committer` says when it is committed."""

    def __init__(self, store: Store, flush_threshold: int) -> None:
        self._store = store
        self._flush_threshold = flush_threshold
        self._kept = 0  # a mark in the store's staged writes
        self._must_flush = False
        self.outbox: Outbox = deque()
        self.actions: list[Callable[[], object] | _Answer] = []
        self._committed_answers: deque[_Answer] = deque()
        self.buffered_updates = 0  # staged writes that need no commit of their own
        self.is_awaited = False  # a caller or a step waits for the commit
        self.has_replies = False
        self.may_spend_reserve = False  # it frees room, so it is the way out of a full disk
        self.failure: StorageError | None = None  # set while commits fail

    def mark(self) -> Mark:
        """How much is staged now, for `roll_back`."""
        return self._store.mark(), self.buffered_updates, len(self.actions), len(self.outbox)

    def roll_back(self, mark: Mark) -> None:
        """Take back all that was staged since `mark`."""
        writes, self.buffered_updates, actions, messages = mark
        self._store.roll_back(writes)
        del self.actions[actions:]
        while len(self.outbox) > messages:
            self.outbox.pop()

    def attempt(self, action: Callable[..., None], *arguments: object) -> Exception | None:
        """Run `action`. If it raises, take back all that it staged, and return the error."""
        mark = self.mark()
        try:
            action(*arguments)
        except Exception as error:
            self.roll_back(mark)
            return error
        return None

    def after_commit(self, action: Callable[[], object]) -> None:
        """Do something once all that is staged is durable. The commit may wait for more work."""
        self.actions.append(action)

    def after_prompt_commit(self, action: Callable[[], object]) -> None:
        """The same, for something that a caller or a step waits for: commit in this turn."""
        self.actions.append(action)
        self.is_awaited = True

    def reply(self, reply: Reply, value: object) -> None:
        """Answer a caller after a prompt commit. An exception as `value` is raised to it."""
        self.actions.append(_Answer(reply, value))
        self.is_awaited = self.has_replies = True

    def buffer_update(self) -> None:
        """Say that the last write was a status update, which may wait for a later commit."""
        self.buffered_updates += 1
        if self.buffered_updates >= self._flush_threshold:
            self._must_flush = True

    def flush(self) -> None:
        """Have the buffered status updates written without more delay."""
        self._must_flush |= self.buffered_updates > 0

    @property
    def needs_write(self) -> bool:
        return self._must_flush or self._store.mark() > self.buffered_updates

    def write(self) -> None:
        """Make the staged writes durable, or raise `StorageError` and keep them for another try."""
        try:
            self._store.commit()
        except StorageError as error:
            self.failure, self._must_flush = error, True
            raise
        self.failure, self._must_flush, self.buffered_updates, self._kept = None, False, 0, 0

    def act(self) -> None:
        """Do all that waited for the commit, which has been made. Callers wait for `answer`."""
        actions, self.actions = self.actions, []
        self.is_awaited = self.has_replies = self.may_spend_reserve = False
        for action in actions:
            if isinstance(action, _Answer):
                self._committed_answers.append(action)
            else:
                action()

    def answer(self) -> None:
        """Answer the callers whose commit has been made."""
        while self._committed_answers:
            due = self._committed_answers.popleft()
            answer(due.reply, due.value)

    def take_replies(self) -> list[Reply]:
        """The callers who wait for the commit. It will no longer answer them."""
        replies = [action.reply for action in self.actions if isinstance(action, _Answer)]
        self.actions = [action for action in self.actions if not isinstance(action, _Answer)]
        self.has_replies = False
        return replies

    def keep_writes(self) -> None:
        """Put the writes that are staged now beyond the reach of `drop`."""
        self._kept = self._store.mark()

    def drop(self) -> None:
        """Forget all that is staged, after it has failed to commit."""
        assert self.failure is not None
        refuse(self.take_replies(), self.failure)
        self._store.roll_back(self._kept)
        self.actions.clear()
        self.buffered_updates = 0
