"""Decides which ready step goes next.

Steps wait in lanes, one for each kind of room that an executor has. `max_concurrent`, queues and
gates are all a `Limit`: a step that meets a full one is parked there, and is not looked at again in
the meantime. Both keep the order of `Turns`.

A limit with room wakes one step at a time into each lane, and the next once that has gone. Until
all have, other accounts' steps park there too, or those that keep arriving could take every place.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from operator import attrgetter
from weakref import WeakValueDictionary

from perdure.actors.core.clock import Clock, Timers
from perdure.actors.dispatch.execution import Execution, Lane, Limit, Placeholder, Ready
from perdure.actors.dispatch.turns import Turns
from perdure.actors.protocol.code import KEY_QUEUE, QueueSpec
from perdure.storage.store import Store
from perdure.storage.table import Table, u64

LONG_LANE = 64  # a step that joins one of this length will not go at once
FEWEST_TO_SWEEP = 1024

_size = attrgetter("size")


class RateLimit(Limit):
    """A place is held from a step's launch until `per` seconds after it began."""

    def __init__(self, table: Table[float], prefix: bytes) -> None:
        super().__init__(0)
        self.table, self.prefix = table, prefix  # where its starts are stored
        self.per = 0.0


class Admission:
    """The committed steps that wait for their turn, and the limits that hold them back."""

    def __init__(self, store: Store, clock: Clock, timers: Timers) -> None:
        self._store = store
        self._clock = clock
        self._timers = timers
        self._tickets = tickets = itertools.count(1)
        self._lanes: defaultdict[Lane, Turns[Ready]] = defaultdict(lambda: Turns(tickets))
        # By kind, name and, for one that each account has for itself, space.
        self._limits: WeakValueDictionary[tuple[str, str, int | None], Limit]
        self._limits = WeakValueDictionary()
        self._spent_rates: dict[tuple[Table[float], bytes], None] = {}  # records to delete
        self._gates: dict[str | None, Limit] = {}
        self._until_sweep = FEWEST_TO_SWEEP
        self._last_order = self.first_order = int(clock.now() * 1e6) + 1  # of this opening
        self.queues: dict[str, QueueSpec] = {}  # by name, as code last described them
        self.due: Placeholder | None = None  # at which `admit` has stopped

    def has_steps(self) -> bool:
        return any(map(_size, self._lanes.values()))

    def has_step_ahead(self, lane: Lane, priority: float) -> bool:
        """Whether a step waits in `lane` that would go before a new one of this priority."""
        rotation = self._lanes[lane].rotation
        return bool(rotation) and -rotation[0][0] >= priority

    def must_wait(self, execution: Execution, arriving: int) -> bool:
        """Whether it is unlikely to go at once, with this many others about to be added."""
        ahead = self._lanes[execution.lane].size + arriving
        return ahead >= LONG_LANE or self._obstacle(execution) is not None

    def next_order(self, now: float) -> int:
        """The order of a step that becomes ready: the time in microseconds, but never repeated."""
        order = int(now * 1e6)
        self._last_order = order = order if order > self._last_order else self._last_order + 1
        return order

    def go_after(self, order: int) -> None:
        """Take note of an order from an earlier opening, whose clock may have been ahead."""
        self.first_order = max(self.first_order, order + 1)
        self._last_order = max(self._last_order, self.first_order)

    def add(self, ready: Ready) -> None:
        if ready.wanted:
            self._lanes[ready.lane].push(ready)

    def withdraw(self, ready: Ready) -> None:
        """It is dropped when it is next looked at or, if many like it gather, by a sweep."""
        ready.wanted = False
        self._until_sweep -= 1
        if self._until_sweep < 0:
            self._sweep()

    def admit(self, launch: Callable[[Execution], bool], *, may_load: bool) -> None:
        """Launch steps, best first, until `launch` has found every lane's executor full.

        If it `may_load`, it stops at a placeholder whose turn has come, and leaves that in `due`.
        """
        lanes = list(self._lanes.values())
        while True:
            lane = None
            for other in lanes:
                if other.size and (lane is None or other.goes_before(lane)):
                    lane = other
            if lane is None:
                return
            ready = lane.first
            if not ready.wanted:
                lane.pop(had_turn=False)
                self._pass_on(ready)
            elif (ready.limits or self._gates) and (obstacle := self._obstacle(ready)):
                lane.pop(had_turn=False)
                self._park(ready, obstacle)
            elif type(ready) is Execution and launch(ready):
                lane.pop(had_turn=True)
                for limit in ready.limits:
                    self._take(limit, ready)
            elif type(ready) is Placeholder and may_load:
                self.due = ready
                return
            else:
                lanes.remove(lane)

    def note_start(self, limits: Iterable[Limit], start_id: bytes) -> None:
        """Count a start against its queue's rate, in the commit that confirms that start."""
        for limit in limits:
            if isinstance(limit, RateLimit):
                for table, spent in self._spent_rates:
                    table.delete(spent)
                self._spent_rates.clear()
                key = limit.prefix + start_id
                limit.table.put(key, self._clock.now())
                self._free_later(limit, key, limit.per)

    def acquire(self, limits: Collection[Limit]) -> bool:
        """Take places for an activity, unless it would have to wait or to jump the line."""
        for limit in limits:
            if limit.used + len(limit.woken) >= limit.capacity or limit.parked:
                return False
        for limit in limits:
            limit.used += 1
        return True

    def release(self, limits: Iterable[Limit], *, began: bool) -> None:
        for limit in limits:
            if not (began and isinstance(limit, RateLimit)):
                self._free(limit)

    def limit(self, kind: str, name: str, capacity: int, space: int | None = None) -> Limit:
        """A limit on concurrency, shared by all who name it."""
        if (limit := self._limits.get((kind, name, space))) is None:
            limit = self._limits[kind, name, space] = Limit(capacity)
        return self._resized(limit, capacity)

    def queue_limits(self, queue: QueueSpec, space: int) -> tuple[Limit, ...]:
        """The limits that `queue` sets for the account with this space."""
        if not queue.name.startswith(KEY_QUEUE):  # those are countless, and all alike
            self.queues[queue.name] = queue
        limits, owner = [], space if queue.by_account else None
        if queue.concurrency is not None:
            limits.append(self.limit("queue", queue.name, queue.concurrency, owner))
        if queue.rate is not None:
            rate = self._limits.get(("rate", queue.name, owner))
            if not isinstance(rate, RateLimit):
                rate = self._restore_rate(queue, owner)
            rate.per = queue.per
            limits.append(self._resized(rate, queue.rate))
        return tuple(limits)

    def close_gate(self, account: str) -> bool:
        """True if it was open."""
        gate = Limit(0)
        return self._gates.setdefault(account, gate) is gate

    def is_gated(self, account: str | None) -> bool:
        return account in self._gates

    def closed_gates(self) -> list[str]:
        return [account for account in self._gates if account is not None]

    def open_gate(self, account: str) -> None:
        if (gate := self._gates.pop(account, None)) is not None:
            for parked in gate.parked.values():
                while parked.size:
                    self.add(parked.first)
                    parked.pop(had_turn=False)

    def _obstacle(self, ready: Ready) -> Limit | None:
        for limit in ready.limits:
            if limit.used >= limit.capacity:
                return limit
        if (gate := self._gates.get(ready.account)) is not None:
            return gate
        # Its turn at one limit holds for the earlier ones, or two could pass it back and forth.
        for limit in reversed(ready.limits):
            if (ahead := limit.woken.get(ready.lane)) is not None:
                if ahead.account == ready.account and ahead.priority <= ready.priority:
                    return None
            elif ready.lane in limit.parked:
                ahead = limit.parked[ready.lane].first
            if ahead is not None and ahead.priority >= ready.priority:
                return limit
        return None

    def _park(self, ready: Ready, limit: Limit) -> None:
        if ready.lane not in limit.parked:
            limit.parked[ready.lane] = Turns(self._tickets)
        limit.parked[ready.lane].push(ready)
        if limit.used >= limit.capacity:
            limit.woken.pop(ready.lane, None)  # the next place is for whichever is first by then
        elif ready.lane not in limit.woken:  # its room may wait for an executor that is busy
            self._wake_into(ready.lane, limit)
        self._pass_on(ready, but=limit)

    def _take(self, limit: Limit, ready: Ready) -> None:
        limit.used += 1
        if limit.woken and (woken := limit.woken.get(ready.lane)):
            if woken.account == ready.account:
                del limit.woken[ready.lane]
            self._wake(limit)

    def _pass_on(self, ready: Ready, but: Limit | None = None) -> None:
        """It has left its lane with no place, so a limit that woke it wakes another."""
        for limit in ready.limits:
            if limit is not but and limit.woken.get(ready.lane) is ready:
                del limit.woken[ready.lane]
                self._wake(limit)

    def _resized(self, limit: Limit, capacity: int) -> Limit:
        if limit.capacity != capacity:
            limit.capacity = capacity
            self._wake(limit)
        return limit

    def _free(self, limit: Limit) -> None:
        limit.used -= 1
        self._wake(limit)

    def _wake(self, limit: Limit) -> None:
        while limit.parked and limit.used + len(limit.woken) < limit.capacity:
            best = None
            for lane, parked in limit.parked.items():
                if lane not in limit.woken and (not best or parked.goes_before(limit.parked[best])):
                    best = lane
            if best is None:
                return
            self._wake_into(best, limit)

    def _wake_into(self, lane: Lane, limit: Limit) -> None:
        parked = limit.parked[lane]
        while parked.size and lane not in limit.woken:
            ready = parked.first
            parked.pop(had_turn=ready.wanted)
            if ready.wanted:
                limit.woken[lane] = ready
                self._lanes[lane].push(ready)
        if not parked.size:
            del limit.parked[lane]

    def _sweep(self) -> None:
        limits = [*self._limits.values(), *self._gates.values()]
        kept = {ready for limit in limits for ready in limit.woken.values()}  # to be passed on
        size = sum(lane.remove_unwanted(kept) for lane in self._lanes.values())
        for limit in limits:
            limit.parked = {
                lane: parked for lane, parked in limit.parked.items() if parked.remove_unwanted(())
            }
            size += 1 + sum(parked.size for parked in limit.parked.values())
        self._until_sweep = FEWEST_TO_SWEEP + size // 2

    def _restore_rate(self, queue: QueueSpec, space: int | None) -> RateLimit:
        table, prefix = self._store.rates, queue.name.encode() + b"\0"
        if space is not None:
            table, prefix = self._store.account_rates, u64(space) + prefix
        limit = RateLimit(table, prefix)
        for key, began_at in list(table.scan(prefix)):
            if (table, key) not in self._spent_rates:
                limit.used += 1
                self._free_later(limit, key, min(began_at - self._clock.now(), 0) + queue.per)
        # Only when whole, as a crash does not take this back.
        self._limits["rate", queue.name, space] = limit
        return limit

    def _free_later(self, limit: RateLimit, key: bytes, delay: float) -> None:
        def free() -> None:
            self._spent_rates[limit.table, key] = None
            self._free(limit)

        self._timers.call_later(delay, free)
