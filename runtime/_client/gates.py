"""`system.gates`: locking and unlocking accounts."""

from typing import cast

from perdure._base import checks as check
from perdure._base.ops import Op, awaitable, blocking
from perdure._client.ids import new_call_id
from perdure._client.transport import Transport
from perdure.actors.protocol import commands, queries


class _GateCalls:
    """The operations behind `Gates` and `AsyncGates`."""

    def __init__(self, transport: Transport) -> None:
        self._port = transport

    def _holders(self, account: str) -> Op[dict[str, str]]:
        """Who holds the account's gate, each with its note."""
        return cast(dict[str, str], (yield queries.ReadHolders(check.name("account", account))))

    def _held(self) -> Op[dict[str, dict[str, str]]]:
        """Every locked account, with its holders."""
        return cast(dict[str, dict[str, str]], (yield queries.ListGates()))

    def _take(self, account: str, holder: str, note: str = "") -> Op[None]:
        """Lock the account until `holder` releases it. No step of its runs starts meanwhile."""
        account, holder = check.name("account", account), check.name("holder", holder)
        yield commands.TakeGate(account, holder, check.text("note", note))

    def _release(self, account: str, holder: str) -> Op[bool]:
        """True if `holder` had a hold, which is now gone. A purge's cannot be released."""
        account, holder = check.name("account", account), check.name("holder", holder)
        return cast(bool, (yield commands.ReleaseGate(account, holder, new_call_id())))


class Gates(_GateCalls):
    """The accounts' gates. An account is locked while its gate has at least one holder."""

    holders = blocking(_GateCalls._holders)
    held = blocking(_GateCalls._held)
    take = blocking(_GateCalls._take)
    release = blocking(_GateCalls._release)


class AsyncGates(_GateCalls):
    """`Gates`, with awaitable methods."""

    holders = awaitable(_GateCalls._holders)
    held = awaitable(_GateCalls._held)
    take = awaitable(_GateCalls._take)
    release = awaitable(_GateCalls._release)
