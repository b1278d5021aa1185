"""Runs the concurrent branches of an async step or workflow function against its journal.

Everything is decided when the step's own tasks are *at rest*: none of them is ready to run.

- A function is given one answer at each rest, in the order in which they were recorded. So its
  branches interleave, and its races end, in the same way on every replay.
- The step suspends only when all that is left is durable waits, so a branch that waits does not
  cut short an activity in another.
"""

import asyncio
import contextlib
import contextvars
from collections import deque
from collections.abc import Callable
from typing import Any, cast

from perdure._step import loop_watch
from perdure._step.matching import Wanted
from perdure._step.replica import Replica
from perdure._step.session import Interrupted
from perdure.actors.protocol import tasks
from perdure.actors.protocol.code import QueueSpec
from perdure.actors.protocol.journal_keys import PATCH, parts_of

MOST_SPINS = 100  # a branch that polls with `sleep(0)` is never at rest, and must not starve others
ASK_QUEUE_EVERY = 0.1
# A graph's step does its own I/O, so a branch may yet come and claim an entry.
TIME_TO_CLAIM = 5.0


class Branches:
    """The waiting calls of one step. `park` may keep a suspended function, and then says True."""

    park: Callable[[tasks.Suspended], bool] | None = None
    main: "asyncio.Task[Any] | None" = None  # a function's own task

    def __init__(self, replica: Replica, loop: asyncio.AbstractEventLoop) -> None:
        self._replica, self.loop = replica, loop
        self._outside = contextvars.Context()  # so that its own callbacks are not counted
        self._blocked: dict[str, asyncio.Future[object]] = {}  # until their entries change
        self._turns: dict[str, asyncio.Future[object]] = {}  # until their answers' turn
        self._early: dict[str, asyncio.Future[object]] = {}  # until the replay has caught up
        self._unmatched: list[tuple[Wanted, asyncio.Future[str], float]] = []
        self._queued: dict[asyncio.Future[None], QueueSpec | None] = {}
        self._callers: dict[str, asyncio.Task[Any] | None] = {}
        self._changed: deque[str] = deque(replica.entries)
        self._answers: deque[tuple[str, int]] = deque()
        self._timers: dict[object, asyncio.TimerHandle] = {}
        self._threads = 0
        self._callbacks = self._counted = self._spins = 0
        self._is_checking = self._has_alarm = self._is_unwinding = False
        self._drained: asyncio.Future[None] | None = None
        loop_watch.watch(loop)
        replica.on_change = self._changed.append
        self.go_on()

    # What a call awaits.

    async def entry_changed(self, key: str) -> bool:
        """True if it has not, but is a cancelled call that must be opened again."""
        return bool(await self._wait(self._blocked, key))

    async def turn(self, key: str) -> None:
        await self._wait(self._turns, key)

    async def caught_up(self, key: str) -> None:
        await self._wait(self._early, key)

    async def match(self, wanted: Wanted) -> str:
        """The key of a call that has to wait until other branches have claimed their entries."""
        unmatched = wanted, self.loop.create_future(), self.loop.time()
        self._unmatched.append(unmatched)
        self.check()
        try:
            return cast(str, await unmatched[1])
        finally:
            self._unmatched.remove(unmatched)

    async def room_in(self, queue: QueueSpec | None) -> None:
        """Until it is worth asking again to begin an activity."""
        self._queued[future := self.loop.create_future()] = queue
        self.check()
        try:
            await future
        finally:
            del self._queued[future]

    def began(self, key: str) -> None:
        self._callers[key] = asyncio.current_task()

    def ended(self, key: str) -> None:
        self._callers.pop(key, None)
        if self._drained is not None and not self._callers:
            _resolve(self._drained, None)
        self.check()

    def try_queue(self, queue: QueueSpec | None) -> None:
        """Have the call that has waited longest for `queue` ask again."""
        waiting = (future for future, its in self._queued.items() if its == queue)
        any(_resolve(future, None) for future in waiting)

    # What the step's runner calls.

    def go_on(self) -> None:
        """An execution begins, perhaps of a function that was parked."""
        self._replica.session.on_changes = self._check_from_any_thread
        for queue in set(self._queued.values()):
            self.try_queue(queue)
        self.check()

    async def cancel_calls(self) -> None:
        """Cancel the branches that a function has left in a call, and wait for those calls."""
        if self._callers:
            self._drained = self.loop.create_future()
            for caller in filter(None, list(self._callers.values())):
                caller.cancel()
            await self._drained

    def unwind(self) -> None:
        """End every wait. A function's tasks are cancelled, which leaves no error to be logged."""
        was_unwinding, self._is_unwinding = self._is_unwinding, True
        waits: list[asyncio.Future[Any]] = [future for _, future, _ in self._unmatched]
        waits += [*self._blocked.values(), *self._turns.values(), *self._queued]
        waits += self._early.values()
        for future in waits:
            if self.main is not None or self._replica.session.over:
                future.cancel()
            elif not future.done():
                future.set_exception(Interrupted())
        if self.main is not None and not was_unwinding:
            self.main.cancel()

    def close(self) -> None:
        """A graph's step has ended, so the waits that it has left behind would never end."""
        if not self.loop.is_closed():
            self.unwind()

    # As a `loop_watch.Watcher`.

    def count_callback(self) -> None:
        self._callbacks += 1
        self.check()

    def count_timer(self, schedule: Callable[..., Any], callback: Callable[..., Any]) -> Any:
        """A function stays awake for `asyncio.sleep`. A graph's step suspends in spite of it."""

        def fire(*arguments: object) -> None:
            self._timers.pop(fire, None)
            self.check()
            callback(*arguments)

        if not self._replica.replayed:
            return schedule(callback)
        handle = self._timers[fire] = schedule(fire)
        return handle

    def count_thread(self, job: "asyncio.Future[Any]") -> None:
        def ended(_: object) -> None:
            self._threads -= 1

        self._threads += 1
        job.add_done_callback(ended)

    # Deciding.

    def check(self) -> None:
        """Look at the step once it is at rest."""
        if not self._is_checking:
            self._is_checking, self._counted = True, self._callbacks
            self.loop.call_soon(self._look, context=self._outside)

    def _check_from_any_thread(self) -> None:
        with contextlib.suppress(RuntimeError):  # its loop is closed
            self.loop.call_soon_threadsafe(self.check, context=self._outside)

    def _look(self) -> None:
        """Callbacks run in order, so if none was added since this one, none is left to run."""
        self._is_checking = False
        is_at_rest = self._counted == self._callbacks
        self._spins = 0 if is_at_rest else self._spins + 1
        replica = self._replica
        if not is_at_rest:
            self.check()
            if self._spins % MOST_SPINS:
                return
        if replica.session.over:
            return
        if replica.session.cut_short_as is not None:
            return self.unwind()
        replica.take_in_changes()
        if self._wake_blocked() or self._give_answer() or self._match_new_calls():
            return
        if replica.busy or (replica.replayed and (self._is_in_other_waits() or not is_at_rest)):
            self._stay_awake()
        elif not (self._settle_mismatch() or self._reopen()) and (self._blocked or self._queued):
            self._suspend()

    def _wake_blocked(self) -> bool:
        woke, entries = False, self._replica.entries
        changed = {self._changed.popleft() for _ in range(len(self._changed))}
        for key in sorted(changed, key=lambda key: entries[key].order):  # each by its last change
            entry = entries[key]
            if self._replica.replayed and entry.is_answered and not entry.cancelled:
                self._answers.append((key, entry.order))
            if key in self._blocked:
                woke |= _resolve(self._blocked[key], None)
        return woke

    def _give_answer(self) -> bool:
        replica, answers = self._replica, self._answers
        while answers:
            key, order = answers[0]
            is_stale = replica.entries[key].order != order or parts_of(key)[0] == PATCH
            if not is_stale and (key not in replica.claimed or key in replica.pending):
                if key not in self._turns or not _resolve(self._turns[key], None):
                    return False
                answers.popleft()
                return True
            answers.popleft()
        return False

    def _match_new_calls(self) -> bool:
        replica, matched = self._replica, False
        for wanted, future, _ in self._unmatched:
            if not future.done() and replica.matcher.is_new(wanted):
                matched = _resolve(future, replica.claim(wanted, None))
        if self._early and not replica.is_behind:
            for early in self._early.values():
                matched |= _resolve(early, None)
        return matched

    def _is_in_other_waits(self) -> bool:
        while self._timers and self._timers[oldest := next(iter(self._timers))].cancelled():
            del self._timers[oldest]
        return bool(self._timers or self._threads)

    def _stay_awake(self) -> None:
        if self._blocked and not self._replica.follows:
            self._replica.follows = True
            self._replica.session.tell(tasks.Follow(self._replica.seen))
        if self._queued:
            self._check_later(ASK_QUEUE_EVERY)

    def _check_later(self, delay: float) -> None:
        def ring() -> None:
            self._has_alarm = False
            if not self._replica.session.over:
                self.go_on()

        if not self._has_alarm:
            self._has_alarm = True
            self.loop.call_later(delay, ring, context=self._outside)

    def _settle_mismatch(self) -> bool:
        """Nothing more will be claimed by itself. True if something should have been."""
        replica = self._replica
        if self._unmatched:
            if not replica.replayed and self.loop.time() < self._unmatched[0][2] + TIME_TO_CLAIM:
                self._check_later(ASK_QUEUE_EVERY)
                return True
            found = []
            for wanted, future, _ in self._unmatched:
                found.append(replica.matcher.settle(wanted))
                if isinstance(key := found[-1], str):
                    return _resolve(future, replica.claim(wanted, key))
            mismatch = cast(tasks.Missing, found[0])
        elif replica.is_behind and self._callers:  # with no call open, it awaits something else
            mismatch = replica.matcher.mismatch("now waits without making that call")
        else:
            return False
        replica.session.cut_short(mismatch)
        self.unwind()
        return True

    def _reopen(self) -> bool:
        """A call that an earlier execution cancelled is still awaited by this one."""
        entries = self._replica.entries
        cancelled = [key for key in self._blocked if key in entries and entries[key].cancelled]
        for key in cancelled:
            _resolve(self._blocked[key], True)
        return bool(cancelled)

    def _suspend(self) -> None:
        queue = next(iter(self._queued.values()), None)
        outcome = tasks.Suspended(self._replica.seen, None, bool(self._queued), queue)
        if self.park is None or not self.park(outcome):
            self._replica.session.cut_short(outcome)
            self.unwind()

    async def _wait(self, waits: dict[str, asyncio.Future[object]], key: str) -> object:
        waits[key] = future = self.loop.create_future()
        self.check()
        try:
            return await future
        finally:
            del waits[key]


def _resolve(future: asyncio.Future[Any], result: object) -> bool:
    if is_waiting := not future.done():
        future.set_result(result)
    return is_waiting
