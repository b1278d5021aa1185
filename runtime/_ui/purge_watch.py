"""Carries purges through while no host runs.

The dashboard's own process then does their work, but only while a call keeps the store open.
"""

import asyncio
import contextlib

from starlette.concurrency import run_in_threadpool

from perdure._client import inspection
from perdure._client.client import Client
from perdure.storage.errors import PerdureError

LOOK_EVERY = 1.0


class PurgeWatch:
    """Waits for the newest purge to end, for as long as it can do so without a host."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._task: asyncio.Task[None] | None = None

    def begin(self) -> None:
        if self._task is not None:
            self._task.cancel()
        self._task = asyncio.create_task(self._watch())

    async def _watch(self) -> None:
        client = self._client
        with contextlib.suppress(PerdureError):  # the list of purges shows how it went
            job = await anext(client.aio.purges.jobs(), None)
            while job is not None and not (await client.aio.stats()).hosted:
                obstacle = await run_in_threadpool(inspection.purge_obstacle, client, job.id)
                if obstacle is None or obstacle.needs_host:
                    return
                with contextlib.suppress(TimeoutError):
                    await job.aio.result(LOOK_EVERY)
