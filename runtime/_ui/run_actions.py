"""The actions on one run."""

from hashlib import blake2b
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request

from perdure._client import inspection
from perdure._client.relatives import retries_of
from perdure._client.run import Run
from perdure._ui.action import Action, Outcome
from perdure._ui.site import Site
from perdure.actors.protocol.errors import Refusal
from perdure.actors.protocol.views import RunInfo
from perdure.storage.schema.events import DECIDED


class Pause(Action):
    """Pause a run."""

    run: str

    async def apply(self, site: Site, request: Request) -> Outcome:
        run, before = await _find(site, self.run)
        await run.aio.pause()
        if (status := (await _afterwards(run, before)).status) in DECIDED:
            return Outcome(f"Not paused: the run had already ended, as {status}")
        return Outcome("It was already paused" if before.is_paused else "Paused")


class Resume(Action):
    """Resume a paused or blocked run."""

    run: str

    async def apply(self, site: Site, request: Request) -> Outcome:
        run, before = await _find(site, self.run)
        await run.aio.resume()
        if before.closed_at is not None:
            return Outcome(f"Not resumed: the run had already ended, as {before.status}")
        if (after := await _afterwards(run, before)).status == "blocked":
            return Outcome(f"The run is still blocked: {after.reason}")
        was_held = before.status in ("paused", "blocked", *DECIDED)
        return Outcome("Resumed" if was_held else "It was neither paused nor blocked")


class Cancel(Action):
    """Cancel a run or, with `kill`, end the steps of one that has been cancelled."""

    run: str
    reason: str = ""
    kill: bool = False

    async def apply(self, site: Site, request: Request) -> Outcome:
        run, before = await _find(site, self.run)
        cancelled = await run.aio.cancel(self.reason, kill=self.kill)
        message = "Cancelled" if cancelled else "The run had already ended"
        if self.kill and before.closed_at is None:
            message += "; any steps in flight are being killed, but clean-up never is"
        return Outcome(message, {"cancelled": cancelled})


class Send(Action):
    """Send input to a run."""

    run: str
    name: str
    value: Any = None
    id: str | None = None
    step: str | None = None

    async def apply(self, site: Site, request: Request) -> Outcome:
        run = await site.client.aio.run(self.run)
        was_sent = None
        if self.id is not None:
            was_sent = await run_in_threadpool(inspection.was_sent, site.client, run, self.id)
        await run.aio.send(self.name, self.value, id=self.id, step=self.step)
        if was_sent:
            return Outcome("Nothing was sent: an earlier try had arrived", is_repeat=True)
        return Outcome("Input sent")


class Retry(Action):
    """Start a new run that redoes what a closed one did not complete.

    `latest_retry` is the newest retry that the caller knows of, or empty for none. If there is a
    newer one, that is the answer and nothing starts.
    """

    run: str
    from_step: str | None = None
    id: str | None = None
    latest_retry: str | None = None

    async def apply(self, site: Site, request: Request) -> Outcome:
        run, info = await _find(site, self.run)
        run_id = self.id
        if self.latest_retry is not None:
            retries = await run_in_threadpool(retries_of, site.client, run)
            if retries and (newest := retries[0].id) != self.latest_retry:
                message = f"Nothing was started: the run had already been retried, as {newest}"
                return Outcome(message, {"run": newest}, is_repeat=True)
            # Two requests that race get the same id, and so the same run.
            occasion = f"{run.id}\0{info.created_at}\0{self.latest_retry}".encode()
            run_id = run_id or blake2b(occasion, digest_size=16).hexdigest()
        retry = await run.aio.retry(self.from_step, id=run_id)
        return Outcome(f"Retried as {retry.id}", {"run": retry.id})


class RetryNow(Action):
    """End a run's backoffs."""

    run: str

    async def apply(self, site: Site, request: Request) -> Outcome:
        run, before = await _find(site, self.run)
        await run.aio.retry_now()
        if before.closed_at is not None:
            return Outcome(f"Nothing to try: the run had already ended, as {before.status}")
        if before.status in ("paused", "blocked"):
            return Outcome(f"Any backoff has ended, but the run is {before.status}")
        return Outcome("Any backoff has ended")


class CompleteStep(Action):
    """Settle a step, an item, an activity's call or a clean-up step with a value."""

    run: str
    step: str
    item: int | None = None
    value: Any = None

    async def apply(self, site: Site, request: Request) -> Outcome:
        run = await site.client.aio.run(self.run)
        await run.aio.complete_step(self.step, self.value, item=self.item)
        what = self.step if self.item is None else f"Item {self.item} of {self.step}"
        return Outcome(f"{what} is completed by hand")


async def _find(site: Site, run_id: str) -> tuple[Run[Any], RunInfo]:
    run = await site.client.aio.run(run_id)
    return run, await run.aio.info(steps=False)


async def _afterwards(run: Run[Any], before: RunInfo) -> RunInfo:
    try:
        return await run.aio.info(steps=False)
    except Refusal:  # it has expired or been locked since, which does not undo the change
        return before
