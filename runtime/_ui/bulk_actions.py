"""Acting on all the runs that match, in two requests, so that a person is asked in between."""

from collections import Counter
from typing import Annotated, Literal

from msgspec import Meta
from starlette.datastructures import QueryParams
from starlette.requests import Request

from perdure._base import checks as check
from perdure._client import bulk
from perdure._ui.action import Action, Outcome
from perdure._ui.search import FILTERS, filters_in, listing_for
from perdure._ui.site import Site
from perdure._ui.wording import counted
from perdure.actors.protocol.calls import RunRef
from perdure.storage.schema.events import RunStatus

Verb = Literal["pause", "resume", "cancel", "retry"]


class Select(Action):
    """Find the runs that an action would apply to. `filters` is the query of the list of runs."""

    action: Verb
    filters: str
    kill: bool = False

    async def apply(self, site: Site, request: Request) -> Outcome:
        query = QueryParams(self.filters)
        if unknown := set(query) - {*FILTERS, "tag"}:  # ignoring it would choose too many
            raise ValueError(f"there is no filter {min(unknown)!r}")
        for name, value in query.multi_items():
            if not value:
                raise ValueError(f"the filter {name!r} is empty; give it a value or leave it out")
            if name != "tag" and len(query.getlist(name)) > 1:
                raise ValueError(f"the filter {name!r} is given more than once")
        if not any((filters := filters_in(query)).values()):
            raise ValueError("give at least one filter")
        action = _action(self.action, kill=self.kill)
        _, runs, skipped, _ = await bulk.select(site.client, action, [listing_for(filters)])
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in skipped.items())
        message = f"{counted(len(runs), 'run')} to {self.action}"
        return Outcome(
            f"{message}; skipping {reasons}" if skipped else message,
            {"runs": [[run.number, run.id] for run in runs], "skipped": dict(skipped)},
        )


class Apply(Action):
    """Act on runs that `select` gave, unless they have changed since."""

    action: Verb
    runs: list[tuple[Annotated[int, Meta(ge=0, lt=2**63 - 1)], str]]
    status: RunStatus | None = None
    reason: str = ""
    kill: bool = False

    async def apply(self, site: Site, request: Request) -> Outcome:
        action = _action(self.action, check.text("reason", self.reason), kill=self.kill)
        runs = [RunRef(number, check.name("id", run_id)) for number, run_id in self.runs]
        selection = bulk.Selection(action, runs, Counter(), {self.status})
        done, refused, changed = {}, {}, 0
        async for run_id, result, refusal in bulk.apply(site.client, selection):
            if refusal is not None:
                refused[run_id] = str(refusal)
            elif result is None:
                changed += 1
            else:
                done[run_id] = {"run": result.id, "status": result.status}
        answer: dict[str, object] = {"done": done, "refused": refused, "changed": changed}
        return Outcome(f"Done for {counted(len(done), 'run')}", answer)


def _action(verb: Verb, reason: str = "", *, kill: bool) -> bulk.Action:
    if verb == "cancel":
        return bulk.Cancel(reason, kill)
    return {"pause": bulk.Pause(), "resume": bulk.Resume(), "retry": bulk.Retry()}[verb]
