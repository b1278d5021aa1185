"""The fence registry: only the holder of the newest token for a key may write."""

from collections.abc import Hashable, Iterator

from perdure.actors.core.actor import Actor, Mailbox
from perdure.actors.dispatch.admission import Admission
from perdure.actors.dispatch.execution import (
    INTERRUPTED,
    Dispatch,
    Execution,
    Reported,
    Reports,
    Revoke,
)
from perdure.actors.dispatch.tracker import TaskTracker
from perdure.actors.protocol import commands, tasks
from perdure.actors.protocol.errors import CompletionRejected


class FenceRegistry:
    """The current token of each key. `tokens` never repeats, even across openings."""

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

    def revoke(self, key: Hashable, token: int | None) -> bool:
        """True if `token` was the current one. None stands for whichever is."""
        if token is not None and self._current.get(key) != token:
            return False
        return self._current.pop(key, None) is not None


class FenceActor(Actor):
    """Gives each launch a token, and passes on only the reports that bear the current one.

    A step's key is its owner's reference and its node, so no key of the host's can equal it.
    """

    def __init__(
        self, mailbox: Mailbox, tokens: Iterator[int], admission: Admission, tracker: TaskTracker
    ) -> None:
        super().__init__(mailbox)
        self._registry = FenceRegistry(tokens)
        self._admission = admission
        self._tracker = tracker

    def on_start(self) -> None:
        # The registry starts empty, so steps from before a crash must be dispatched again.
        self._tracker.fence_off(self._tracker.live(), kill=True)

    def on_receive(self, message: object) -> object:
        match message:
            case Reports():
                for reported in message.each:
                    self._screen(reported)
            case Dispatch() if message.only is None:
                self._admission.admit(self._launch, may_load=message.may_load)
            case Dispatch(only):
                self._admission.admit(
                    lambda each: each.owner is only and self._launch(each), may_load=False
                )
            case Revoke(execution, token):
                self._registry.revoke((execution.owner, execution.node), token)
            case commands.IssueToken(key):
                return self._registry.issue(key)
            case commands.AcceptToken(key, token):
                if reason := self._registry.objection(key, token):
                    raise CompletionRejected(reason)
                self._registry.revoke(key, token)
            case commands.RevokeToken(key, token):
                self._registry.revoke(key, token)
        return None

    def _launch(self, execution: Execution) -> bool:
        key = (execution.owner, execution.node)
        token = self._registry.issue(key)
        if self._tracker.launch(execution, token):
            return True
        self._registry.revoke(key, token)
        return False

    def _screen(self, reported: Reported) -> None:
        execution, report = reported.execution, reported.report
        key = (execution.owner, execution.node)
        if type(report) is tasks.Ended:
            if not self._registry.revoke(key, report.token):  # its owner must learn that it is over
                reported = Reported(execution, tasks.Ended(report.token, INTERRUPTED))
        elif self._registry.objection(key, report.token) is not None:
            if not isinstance(report, tasks.Asked):
                return
            if not isinstance(report.question, tasks.Lookup):
                self._tracker.refuse(execution, report)
                return
        execution.owner.tell(reported)
