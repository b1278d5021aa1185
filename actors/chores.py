"""Long jobs on the dispatcher, cut into bounded steps so that no caller waits long behind one."""

from collections import deque
from collections.abc import Generator
from typing import TYPE_CHECKING, TypeAlias

from msgspec import Struct

from perdure.actors import logs
from perdure.actors.calls import Reply

if TYPE_CHECKING:
    from perdure.actors.engine import Engine

Steps: TypeAlias = Generator[None, None, None]  # it yields between steps


class Chore(Struct):
    steps: Steps
    reply: Reply | None
    done: bool = False


class Chores:
    """A step is taken only when nothing is staged, so each sees what the last one did."""

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._chores: deque[Chore] = deque()

    def add(self, steps: Steps, reply: Reply | None = None) -> None:
        self._chores.append(Chore(steps, reply))

    @property
    def may_step(self) -> bool:
        return bool(self._chores) and not self._engine.commits.pending

    def step(self) -> None:
        chore = self._chores.popleft()
        error = self._engine.supervisor.attempt(self._advance, chore)
        if error is None and not chore.done:
            self._chores.append(chore)
        elif chore.reply is not None:
            self._engine.commits.reply(chore.reply, error)
        elif error is not None:
            logs.error("housekeeping failed", exc_info=error)

    def take_replies(self) -> list[Reply]:
        """The chores go on, but their callers are no longer theirs to answer."""
        replies = [chore.reply for chore in self._chores if chore.reply is not None]
        for chore in self._chores:
            chore.reply = None
        return replies

    def abandon(self) -> None:
        while self._chores:
            self._chores.popleft().steps.close()

    @staticmethod
    def _advance(chore: Chore) -> None:
        chore.done = next(chore.steps, True) is True
