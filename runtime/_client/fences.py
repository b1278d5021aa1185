"""`system.fences`: the fence actor's tokens, for work that the host hands out itself."""

from typing import cast

from perdure._base import checks as check
from perdure._base.ops import Op, awaitable, blocking
from perdure._client.transport import Transport
from perdure.actors.protocol import commands
from perdure.storage.exports import public


class _FenceCalls:
    """The operations behind the blocking and the async fences."""

    def __init__(self, transport: Transport) -> None:
        self._port = transport

    def _issue(self, workflow_id: str, activity_id: str) -> Op[int]:
        """A token that supersedes any earlier one for this activity. Tokens never repeat."""
        return cast(int, (yield commands.IssueToken(_key(workflow_id, activity_id))))

    def _accept(self, workflow_id: str, activity_id: str, token: int | None) -> Op[None]:
        """Consume the current token, or raise `CompletionRejected`.

        Its `reason` is "missing_token", "no_current_generation" or "stale_generation".
        """
        token = None if token is None else check.integer("token", token)
        yield commands.AcceptToken(_key(workflow_id, activity_id), token)

    def _revoke(self, workflow_id: str, activity_id: str, token: int) -> Op[None]:
        """Withdraw `token`. A newer one is left alone."""
        yield commands.RevokeToken(_key(workflow_id, activity_id), check.integer("token", token))

    def _revoke_current(self, workflow_id: str, activity_id: str) -> Op[None]:
        """Withdraw whichever token is current."""
        yield commands.RevokeToken(_key(workflow_id, activity_id), None)


@public
class CompletionFences(_FenceCalls):
    """`system.fences`: tokens that let only the newest attempt at some work report its result.

    Perdure uses them for steps, and offers them for work that you hand out yourself: `issue` a
    token with each attempt, and `accept` it when the result comes back. They live in memory, so a
    restart revokes them all.
    """

    issue = blocking(_FenceCalls._issue)
    accept = blocking(_FenceCalls._accept)
    revoke = blocking(_FenceCalls._revoke)
    revoke_current = blocking(_FenceCalls._revoke_current)


class AsyncCompletionFences(_FenceCalls):
    """`CompletionFences`, with awaitable methods."""

    issue = awaitable(_FenceCalls._issue)
    accept = awaitable(_FenceCalls._accept)
    revoke = awaitable(_FenceCalls._revoke)
    revoke_current = awaitable(_FenceCalls._revoke_current)


def _key(workflow_id: str, activity_id: str) -> tuple[str, str]:
    return check.name("workflow_id", workflow_id), check.name("activity_id", activity_id)
