"""The fence registry: only the holder of the newest token for a key may write."""

from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING

from msgspec import Struct

from perdure.actors import calls, tasks
from perdure.actors.actor import Actor, Mailbox
from perdure.actors.errors import CompletionRejected
from perdure.actors.execution import INTERRUPTED, Execution, Reported

if TYPE_CHECKING:
    from perdure.actors.engine import Engine


class Dispatch:
    """Launch whatever can be admitted, each step with a new token."""


class Revoke(Struct):
    execution: Execution
    token: int


class FenceRegistry:
    def __init__(self, tokens: Iterator[int]) -> None:
        self._tokens = tokens
        self._current: dict[Hashable, int] = {}

    def issue(self, key: Hashable) -> int:
        token = self._current[key] = next(self._tokens)
        return token

    def objection(self, key: Hashable, token: int | None) -> str | None:
        """Why `token` may not write, if it may not."""
        if token is None:
            return "missing_token"
        current = self._current.get(key)
        if current is None:
            return "no_current_generation"
        return None if token == current else "stale_generation"

    def revoke(self, key: Hashable, token: int | None) -> None:
        if token is None or self._current.get(key) == token:
            self._current.pop(key, None)


class FenceActor(Actor):
    """A step's key is its execution's mailbox and node, so no key of the host's can equal it."""

    def __init__(self, engine: "Engine", mailbox: Mailbox) -> None:
        super().__init__(mailbox)
        self._engine = engine
        self._registry = FenceRegistry(engine.tokens)

    def on_start(self) -> None:
        # The registry starts empty, so steps from before a crash must be dispatched again.
        self._engine.broker.fence_off(self._engine.broker.live.values(), kill=True)

    def on_receive(self, message: object) -> object:
        match message:
            case Reported():
                self._screen(message)
            case Dispatch():
                self._engine.admission.admit(self._launch)
            case Revoke(execution, token):
                self._registry.revoke((execution.owner, execution.node), token)
            case calls.IssueToken(key):
                return self._registry.issue(key)
            case calls.AcceptToken(key, token):
                if reason := self._registry.objection(key, token):
                    raise CompletionRejected(reason)
                self._registry.revoke(key, token)
            case calls.RevokeToken(key, token):
                self._registry.revoke(key, token)
        return None

    def _launch(self, execution: Execution) -> bool:
        key = (execution.owner, execution.node)
        token = self._registry.issue(key)
        if self._engine.broker.launch(execution, token):
            return True
        self._registry.revoke(key, token)
        return False

    def _screen(self, reported: Reported) -> None:
        execution, report = reported.execution, reported.report
        key = (execution.owner, execution.node)
        current = self._registry.objection(key, report.token) is None
        if isinstance(report, tasks.Ended):
            self._registry.revoke(key, report.token)
            if not current:  # its owner still has to learn that it is over
                reported = Reported(execution, tasks.Ended(report.token, INTERRUPTED))
        elif not current:
            if not isinstance(report, tasks.Asked):
                return
            if not isinstance(report.question, tasks.Lookup):
                self._engine.broker.refuse(execution, report)
                return
        self._engine.tell(execution.owner, reported)
