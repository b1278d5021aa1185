"""The system that a test opens."""

import time
from collections.abc import Callable, Iterable, Mapping
from datetime import UTC, datetime
from typing import Any

from msgspec.structs import replace

from perdure._base import checks as check
from perdure._base.checks import Duration
from perdure._client.client import Client
from perdure._define.functions import Bindable
from perdure._define.purge_order import PurgeOrder
from perdure._define.workflow import Workflow
from perdure._host.setup import Setup, optional_hook
from perdure._step.program import AroundStep
from perdure._testing.clock import SkippingClock
from perdure._testing.host import LocalPacker
from perdure._testing.transport import SimulatedTransport
from perdure.actors.protocol.options import Options


class SimulatedSystem(Client):
    """The real engine on a store in memory, with every step run in this process.

    Its clock starts at `now`, which needs a time zone, or else at the real time. It skips ahead
    whenever a call waits and only timers are left. The other options are those of `ActorSystem`,
    and it has every call of a `Client` but `backup`.
    """

    def __init__(
        self,
        workflows: Iterable[Workflow[Any, Any] | Bindable] = (),
        *,
        now: datetime | None = None,
        around_step: AroundStep | None = None,
        retention: Duration | Mapping[str, Duration | None] | None = None,
        purge_runner: Callable[[PurgeOrder], object] | None = None,
        gate_release: Callable[[str, int], object] | None = None,
        on_failure: Workflow[Any, Any] | Bindable | None = None,
    ) -> None:
        now = None if now is None else check.aware_time("now", now)
        options = Options(flush_interval=0.0, retention=check.retention(retention))
        around_step = optional_hook("around_step", around_step, "ctx")
        packer = LocalPacker(lambda executor: True, None, around_step)
        setup = Setup(packer, workflows, purge_runner, gate_release, on_failure)
        options = replace(options, on_failure=setup.on_failure)
        self._clock = SkippingClock(round(time.time()) if now is None else now.timestamp())
        self._transport = SimulatedTransport(self._clock, options, setup.registrations)
        super().__init__(self._transport, setup.registry, setup.hooks)

    @property
    def now(self) -> datetime:
        """The simulated time, in UTC and to the millisecond."""
        return datetime.fromtimestamp(round(self._clock.now(), 3), UTC)

    def advance(self, duration: Duration) -> None:
        """Let `duration` pass. Each timer fires at its own time, and what it wakes runs."""
        self._transport.advance(check.duration("duration", duration))
