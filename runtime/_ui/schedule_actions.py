"""The actions on schedules."""

from hashlib import blake2b

from starlette.requests import Request

from perdure._base import checks as check
from perdure._client.ids import new_call_id
from perdure._ui.action import Action, Outcome
from perdure._ui.site import Site
from perdure.actors.protocol import commands


class Unschedule(Action):
    """Remove a schedule."""

    schedule: str

    async def apply(self, site: Site, request: Request) -> Outcome:
        await site.client.aio.unschedule(self.schedule)
        return Outcome(f"There is no schedule {self.schedule} any more")


class PauseSchedule(Action):
    """Start no run at a schedule's ticks."""

    schedule: str

    async def apply(self, site: Site, request: Request) -> Outcome:
        await site.client.aio.pause_schedule(self.schedule)
        return Outcome(f"{self.schedule} is paused")


class ResumeSchedule(Action):
    """Let a paused schedule go on from its next tick."""

    schedule: str

    async def apply(self, site: Site, request: Request) -> Outcome:
        await site.client.aio.resume_schedule(self.schedule)
        return Outcome(f"{self.schedule} goes on from its next tick")


class TriggerSchedule(Action):
    """Start a run of a schedule now. A second request with the same `id` gives the same run."""

    schedule: str
    id: str | None = None

    async def apply(self, site: Site, request: Request) -> Outcome:
        call_id = new_call_id()
        if self.id is not None:
            call_id = blake2b(check.name("id", self.id).encode(), digest_size=12).digest()
        trigger = commands.TriggerSchedule(check.name("schedule", self.schedule), call_id)
        known = {each.last_run for each in await site.client.aio.schedules()}
        record = await site.client._port.perform_async(trigger)
        if record.id in known:
            message = f"Nothing was started: an earlier try had started {record.id}"
            return Outcome(message, {"run": record.id}, is_repeat=True)
        return Outcome(f"Started {record.id}", {"run": record.id})
