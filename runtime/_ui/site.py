"""What the pages and actions of one dashboard share."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeAlias

from starlette.requests import Request

from perdure._client.client import Client
from perdure._client.run import Run
from perdure._ui.cache import Cache
from perdure._ui.purge_watch import PurgeWatch
from perdure._ui.run_copy import RunCopy
from perdure._ui.scan import Scan
from perdure.actors.protocol import queries
from perdure.actors.run.machine.plan import Plan

Principal: TypeAlias = Callable[[Request], object]


class Site:
    def __init__(self, client: Client, principal: Principal | None) -> None:
        self.client, self.principal = client, principal
        self.scans = Cache[Scan[Any]](32)
        self._copies, self._plans = Cache[RunCopy](8), Cache[Plan](64)
        self.one_at_a_time = asyncio.Lock()  # for actions that look before they change something
        self.purge_watch = PurgeWatch(client)

    def copy_of(self, run: Run[Any], *, keep: bool = True) -> RunCopy:
        """With `keep`, the next call for this run gives the same copy, to bring up to date."""

        def make() -> RunCopy:
            return RunCopy(self.client._port, run._ref, self._plan)

        return self._copies.get(run, make) if keep else self._copies.peek(run) or make()

    def expire(self) -> None:
        for cache in (self.scans, self._copies, self._plans):
            cache.expire()

    def _plan(self, digest: bytes) -> Plan:
        def make() -> Plan:
            return Plan(self.client._port.perform(queries.ReadGraph(digest)).unpack())

        return self._plans.get(digest, make)
