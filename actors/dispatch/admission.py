"""Decides which ready step goes next.

Steps wait in lanes, one for each kind of room that an executor has, by priority and then by age.
`max_concurrent`, queues and gates are all a `Limit`: a step that meets a full one is parked there
until it has room, so it is not looked at again in the meantime.
"""

import heapq
import itertools
import sys
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable
from operator import itemgetter
from weakref import WeakValueDictionary

from perdure.actors.core.clock import Clock, Timers
from perdure.actors.dispatch.execution import Execution, Lane, Limit, Place
from perdure.actors.protocol.code import QueueSpec
from perdure.storage.store import Store


class RateLimit(Limit):
    """A place is held from a step's launch until `per` seconds after it began."""

    def __init__(self, queue: QueueSpec) -> None:
        super().__init__(0)
        self.prefix = queue.name.encode() + b"\0"
        self.per = queue.per


class Admission:
    """The committed steps that wait for their turn, and the limits that hold them back."""

    def __init__(self, store: Store, clock: Clock, timers: Timers) -> None:
        self._store = store
        self._clock = clock
        self._timers = timers
        self._lanes: defaultdict[Lane, list[Place]] = defaultdict(list)
        self._limits: WeakValueDictionary[tuple[str, str], Limit] = WeakValueDictionary()
        self._rates: dict[str, RateLimit] = {}
        self._spent_rates: deque[bytes] = deque()
        self._gates: dict[str | None, Limit] = {}
        self._order = itertools.count(1)

    @property
    def has_steps(self) -> bool:
        return any(self._lanes.values())

    def has_step_ahead(self, lane: Lane, priority: float) -> bool:
        """Whether a step waits in `lane` that would go before a new one of this priority."""
        waiting = self._lanes[lane]
        return bool(waiting) and -waiting[0][0] >= priority

    def add(self, execution: Execution) -> None:
        execution.order = execution.order or next(self._order)
        self._queue((-execution.priority, execution.order, execution))

    def admit(self, launch: Callable[[Execution], bool]) -> None:
        """Launch steps, best first, until `launch` has found every lane's executor full."""
        full: set[int] = set()
        while lanes := [lane for lane in self._lanes.values() if lane and id(lane) not in full]:
            lane = lanes[0] if len(lanes) == 1 else min(lanes, key=itemgetter(0))
            execution = lane[0][2]
            obstacle = self._obstacle(execution)
            if obstacle is not None or not execution.wanted:
                place = heapq.heappop(lane)
                if obstacle is not None and execution.wanted:
                    heapq.heappush(obstacle.parked, place)
                for limit in execution.limits:  # it may have been the one woken for their room
                    self._unpark(limit)
            elif launch(execution):
                heapq.heappop(lane)
                for limit in execution.limits:
                    limit.used += 1
            else:
                full.add(id(lane))

    def note_start(self, limits: Iterable[Limit], start_id: bytes) -> None:
        """Count a start against its queue's rate, in the commit that confirms that start."""
        for limit in limits:
            if isinstance(limit, RateLimit):
                while self._spent_rates:
                    self._store.rates.delete(self._spent_rates.popleft())
                key = limit.prefix + start_id
                self._store.rates.put(key, self._clock.now())
                self._free_later(limit, key, limit.per)

    def acquire(self, limits: Collection[Limit]) -> bool:
        """Take places for an activity, unless it would have to wait or to jump the line."""
        if any(limit.used >= limit.capacity or limit.parked for limit in limits):
            return False
        for limit in limits:
            limit.used += 1
        return True

    def release(self, limits: Iterable[Limit], *, began: bool) -> None:
        for limit in limits:
            if not (began and isinstance(limit, RateLimit)):
                self._free(limit)

    def limit(self, kind: str, name: str, capacity: int) -> Limit:
        """A limit on concurrency, shared by all who name it."""
        return self._resized(self._limits.setdefault((kind, name), Limit(capacity)), capacity)

    def queue_limits(self, queue: QueueSpec) -> tuple[Limit, ...]:
        limits = []
        if queue.concurrency is not None:
            limits.append(self.limit("queue", queue.name, queue.concurrency))
        if queue.rate is not None:
            rate = self._rates.get(queue.name) or self._restore_rate(queue)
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
        if account in self._gates:
            self._resized(self._gates.pop(account), sys.maxsize)

    def _obstacle(self, execution: Execution) -> Limit | None:
        for limit in execution.limits:
            if limit.used >= limit.capacity:
                return limit
        return self._gates.get(execution.task.account)

    def _queue(self, place: Place) -> None:
        heapq.heappush(self._lanes[place[2].lane], place)

    def _resized(self, limit: Limit, capacity: int) -> Limit:
        if limit.capacity != capacity:
            limit.capacity = capacity
            self._unpark(limit)
        return limit

    def _free(self, limit: Limit) -> None:
        limit.used -= 1
        self._unpark(limit)

    def _unpark(self, limit: Limit) -> None:
        room = limit.capacity - limit.used
        while room > 0 and limit.parked:
            place = heapq.heappop(limit.parked)
            if place[2].wanted:
                self._queue(place)
                room -= 1

    def _restore_rate(self, queue: QueueSpec) -> RateLimit:
        limit = RateLimit(queue)
        for key, began_at in list(self._store.rates.scan(limit.prefix)):
            limit.used += 1
            self._free_later(limit, key, min(began_at - self._clock.now(), 0) + queue.per)
        self._rates[queue.name] = limit  # only when whole, as a crash does not take this back
        return limit

    def _free_later(self, limit: RateLimit, key: bytes, delay: float) -> None:
        def free() -> None:
            self._spent_rates.append(key)
            self._free(limit)

        self._timers.call_later(delay, free)
