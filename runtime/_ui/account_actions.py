"""The actions on accounts."""

import inspect
from itertools import count

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from perdure._base import checks as check
from perdure._client import inspection
from perdure._ui.action import Action, Outcome
from perdure._ui.site import Site

OPERATOR = "dashboard"  # the holder of its gates, and the principal of its purges


class Lock(Action):
    """Take a hold on an account's gate. With `separate`, it replaces no note of its holder's."""

    account: str
    note: str = ""
    holder: str = OPERATOR
    separate: bool = False

    async def apply(self, site: Site, request: Request) -> Outcome:
        gates, holder = site.client.aio.gates, self.holder
        async with site.one_at_a_time:
            holders = await gates.holders(self.account)
            if self.separate:
                ours = (n for name, n in holders.items() if name.partition("#")[0] == holder)
                if any(self.note in ("", note) for note in ours):
                    return Outcome(f"{self.account} was already locked", is_repeat=True)
                names = (holder if place == 1 else f"{holder}#{place}" for place in count(1))
                holder = next(name for name in names if name not in holders)
            await gates.take(self.account, holder, self.note)
        if holders.keys() - {holder}:
            return Outcome(f"{self.account} was already locked, and has one more hold")
        return Outcome(f"{self.account} is locked")


class Release(Action):
    """Release a hold on an account's gate."""

    account: str
    holder: str = OPERATOR

    async def apply(self, site: Site, request: Request) -> Outcome:
        gates = site.client.aio.gates
        released = await gates.release(self.account, self.holder)
        message = "Hold released" if released else "There was no such hold to release"
        if holders := await gates.holders(self.account):
            message += f"; {self.account} is still locked by {', '.join(holders)}"
        return Outcome(message, {"released": released})


class Purge(Action):
    """Queue the purge of an account. `confirm` must repeat its name."""

    account: str
    confirm: str
    reason: str = ""
    compact: bool = False
    by: str = ""

    async def apply(self, site: Site, request: Request) -> Outcome:
        if self.confirm != self.account:
            raise ValueError("the two names differ; type the account's name again to confirm")
        client, principal = site.client, await self._principal(site, request)
        held = await run_in_threadpool(inspection.holdings, client, self.account)
        earlier = await client.aio.purges.status(self.account)
        job = await client.aio.purge(
            self.account, reason=self.reason, principal=principal, compact=self.compact
        )
        message = f"Purge {job.id} {'was already' if job == earlier else 'is'} queued"
        if held is not None and inspection.is_empty(held):
            message += ", though the account holds nothing"
        if not (await client.aio.stats()).hosted:
            message += ". No host is running; the list of purges says what that means for it"
        site.purge_watch.begin()
        return Outcome(message, {"job": job.id}, is_repeat=job == earlier)

    async def _principal(self, site: Site, request: Request) -> str:
        if site.principal is None:
            return f"{self.by} (as typed in the {OPERATOR})" if self.by else OPERATOR
        name = await run_in_threadpool(site.principal, request)
        name = await name if inspect.isawaitable(name) else name
        if not isinstance(name, str):
            raise ValueError(f"principal must give a name, not {type(name).__name__}")
        return check.text("the principal", name)
