"""Long jobs on the dispatcher, cut into bounded steps so that no caller waits long behind one."""

from collections import deque
from collections.abc import Generator
from typing import TYPE_CHECKING, TypeAlias

from msgspec import Struct

from perdure.actors import logs
from perdure.actors.calls import Reply, answer

if TYPE_CHECKING:
    from perdure.actors.engine import Engine

Steps: TypeAlias = Generator[None, None, None]  # it yields between steps


class Chore(Struct, eq=False):
    steps: Steps
    reply: Reply | None
    needs_commits: bool
    done: bool = False


class Chores:
    """A step is taken only when nothing is staged, so each sees what the last one did.

    A chore that does not need commits goes on while they fail, too.
    """

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._chores: deque[Chore] = deque()

    def add(self, steps: Steps, reply: Reply | None = None, *, needs_commits: bool = True) -> None:
        self._chores.append(Chore(steps, reply, needs_commits))

    @property
    def may_step(self) -> bool:
        return bool(self._chores) and self._next() is not None

    def step(self) -> None:
        if (chore := self._next()) is None:
            return
        self._chores.remove(chore)
        error = self._engine.supervisor.attempt(self._advance, chore)
        if error is None and not chore.done:
            self._chores.append(chore)
        elif chore.reply is not None and not chore.needs_commits:
            answer(chore.reply, error)
        elif chore.reply is not None:
            self._engine.commits.reply(chore.reply, error)
        elif error is not None:
            logs.error("housekeeping failed", exc_info=error)

    def take_replies(self) -> list[Reply]:
        """The callers of the chores that need commits. Those go on, but answer nobody."""
        replies = []
        for chore in self._chores:
            if chore.needs_commits and chore.reply is not None:
                replies.append(chore.reply)
                chore.reply = None
        return replies

    def abandon(self) -> list[Reply]:
        """End every chore, and give the callers that still wait."""
        replies = [chore.reply for chore in self._chores if chore.reply is not None]
        while self._chores:
            self._chores.popleft().steps.close()
        return replies

    def _next(self) -> Chore | None:
        commits = self._engine.commits
        if commits.failure is not None:
            return next((chore for chore in self._chores if not chore.needs_commits), None)
        return None if commits.pending else self._chores[0]

    @staticmethod
    def _advance(chore: Chore) -> None:
        chore.done = next(chore.steps, True) is True
