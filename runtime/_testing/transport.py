"""The transport on which a call itself turns the engine, runs the steps and moves the clock.

A call that changes something is only applied. A read first lets the steps run that are ready.
A wait goes on from there, and whenever nothing is ready it skips to the next timer.
"""

import asyncio
import math
import time
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeAlias

from perdure._client.transport import Transport
from perdure._step.current import current_task
from perdure._testing.clock import SkippingClock
from perdure._testing.deadlock import EndlessWait, obstacle
from perdure._testing.host import SimulatedHost
from perdure.actors.protocol import calls, commands, queries
from perdure.actors.protocol.options import Options

# Yields how much real time the caller should leave to other threads and tasks.
Pauses: TypeAlias = Iterator[float]

POLL = 0.002
ROUNDING = 0.0004  # stored timers are due a little late, yet `advance` must reach them
LOOP_CYCLES = 3  # that an async test's other tasks get before the clock skips
# Real seconds: how long async steps may run before the clock starts to follow real time, and how
# long an async test's other tasks get to end a wait that is otherwise endless.
PATIENCE = 1.0
# Steps take no time, but a loop that never rests must not keep timeouts from coming.
STEPS_PER_SECOND = 10_000
# A wait with no timeout is given up after this many skips: few if only another run's step could
# end it, and many if the run has timers of its own.
MOST_IDLE_SKIPS, MOST_SKIPS = 500, 100_000


class SimulatedTransport(Transport):
    """Carries a test's calls to an engine, which it turns on the test's own thread."""

    longest_wait = math.inf

    def __init__(
        self, clock: SkippingClock, options: Options, registrations: Iterable[commands.Register]
    ) -> None:
        self._clock = clock
        self._host = SimulatedHost(clock, options)
        self._engine = self._host.engine
        self._calls = 0
        opened: Future[Any] = Future()
        self._engine.open(registrations, opened)
        self._block(self._until(opened.done))

    def monotonic(self) -> float:
        return self._clock.monotonic()

    def submit(self, call: calls.Call[Any], reply: calls.Reply) -> None:
        self._calls += 1
        self._engine.call(call, reply)
        self._host.turn()

    def perform(self, call: calls.Call[Any], /) -> Any:
        reply: Future[Any] = Future()
        self._block(self._perform(call, reply, grace=0.0))
        return reply.result()

    async def perform_async(self, call: calls.Call[Any], /) -> Any:
        reply: Future[Any] = Future()
        for pause in self._perform(call, reply, grace=PATIENCE):
            await asyncio.sleep(pause)
        return reply.result()

    def advance(self, seconds: float) -> None:
        self.perform(commands.Flush())  # which is refused once the system is closed
        until = self._clock.now() + seconds
        latest = until + ROUNDING
        self._block(self._until(lambda: self._clock.now() >= latest, latest))
        self._block(self._settle())
        self._clock.set(until)

    def close(self, timeout: float) -> None:
        if self._engine.ended is None:
            self._host.post(lambda: self._engine.begin_closing(0.0))
            self._block(self._until(lambda: self._engine.may_close))
            self._host.close()

    def _block(self, pauses: Pauses) -> None:
        for pause in pauses:
            if pause:
                self._host.wakeup.wait(pause)

    def _perform(self, call: calls.Call[Any], reply: "Future[Any]", grace: float) -> Pauses:
        if isinstance(call, queries.Query) and current_task.get() is None:
            yield from self._settle()
        self.submit(call, reply)
        if getattr(call, "timeout", None) == math.inf:
            yield from self._until_answered(call, reply, grace)
        else:
            yield from self._until(reply.done)

    def _settle(self) -> Pauses:
        """Run the steps that are ready, and those that they make ready, while no time passes."""
        for _ in range(STEPS_PER_SECOND):
            self._host.turn()
            while self._host.has_async_steps and self._host.quiet_for < PATIENCE:
                if not self._host.run_plain_step():
                    yield POLL
                self._host.turn()
            if not self._host.run_plain_step():
                return

    def _until(self, done: Callable[[], bool], latest: float = math.inf) -> Pauses:
        while True:
            rest = yield from self._work(done, latest)
            if done():
                return
            self._clock.skip(rest)

    def _until_answered(self, wait: calls.Call[Any], reply: "Future[Any]", grace: float) -> Pauses:
        idle_skips, give_up_at = 0, None
        for _ in range(MOST_SKIPS):
            rest = yield from self._work(reply.done, math.inf)
            if reply.done():
                return
            reason = (
                obstacle(self._host.committed, wait) if not self._host.has_async_steps else None
            )
            idle_skips = 0 if reason is None else idle_skips + 1
            if rest < math.inf and idle_skips < MOST_IDLE_SKIPS:
                self._clock.skip(rest)
                continue
            give_up_at = give_up_at or time.monotonic() + grace
            if time.monotonic() >= give_up_at:
                raise EndlessWait(f"nothing can end this wait: {reason or 'no timer is left'}")
            yield POLL
        raise EndlessWait(
            f"this wait has not ended after {MOST_SKIPS} timers; if the run never ends, "
            "use system.advance(...) or give the wait a timeout"
        )

    def _work(self, done: Callable[[], bool], latest: float) -> Generator[float, None, float]:
        """Run steps until `done`, or until the clock must move. The result is how far."""
        host, steps = self._host, 0
        while True:
            rest = min(host.turn(), latest - self._clock.now())
            if done():
                return 0.0
            if steps == STEPS_PER_SECOND:
                return min(rest, 1.0)
            if host.run_plain_step():
                steps += 1
            elif host.has_async_steps:
                began = time.monotonic()
                yield POLL
                if host.quiet_for >= PATIENCE:
                    return min(rest, time.monotonic() - began)
            else:
                before = self._calls, self._clock.now()
                for _ in range(LOOP_CYCLES):
                    yield 0.0
                if (self._calls, self._clock.now()) == before and not done():
                    return rest
