"""The queues in which steps that have conflicted on a KV key take turns at it.

Such a queue has one place, and is waited for like any other. From when a step with that place
begins, it has the key's *turn*: whoever else reads and writes the key conflicts, so that it does
not. A turn lapses after a while, so that a step which hangs holds up no other.
"""

from functools import partial
from hashlib import blake2b

from msgspec import Struct

from perdure.actors.core.clock import Timer, Timers
from perdure.actors.dispatch.admission import Admission
from perdure.actors.dispatch.execution import Execution, Limit
from perdure.actors.protocol.code import KEY_QUEUE, key_queue

# A turn lasts twice as long as the last execution that conflicted took, within these bounds.
SHORTEST_TURN, LONGEST_TURN = 1.0, 60.0
LENGTHS_KEPT = 1024


def queue_name(key: bytes) -> str:
    """A digest, since the name is stored with the runs of the backlog."""
    return KEY_QUEUE + blake2b(key, digest_size=12).hexdigest()


class KeyTurn(Struct):
    """Who has the place in a key's queue."""

    execution: Execution
    call: str | None  # the key of an activity's call, if the turn is for that alone
    limits: tuple[Limit, ...]
    lapse: Timer

    def is_for(self, execution: Execution, call: str | None) -> bool:
        return self.execution is execution and self.call in (None, call)


class KeyQueues:
    """`turns` has those that are under way, by the account's space and the queue's name."""

    def __init__(self, admission: Admission, timers: Timers) -> None:
        self._admission, self._timers = admission, timers
        self.turns: dict[tuple[int, str], KeyTurn] = {}
        self._lengths: dict[tuple[int, str], float] = {}

    def note_conflict(self, execution: Execution, queue: str, seconds: float) -> None:
        """An execution that has run for `seconds` has conflicted on this queue's key."""
        execution.contested = queue
        self._lengths.pop((execution.space, queue), None)
        self._lengths[execution.space, queue] = min(max(2 * seconds, SHORTEST_TURN), LONGEST_TURN)
        if len(self._lengths) > LENGTHS_KEPT:
            del self._lengths[next(iter(self._lengths))]

    def begin_reserved(self, execution: Execution) -> None:
        """An execution has begun. If it had waited in a key's queue, its place becomes a turn."""
        if (queue := execution.reserved_in) is not None and queue.startswith(KEY_QUEUE):
            limits, execution.reserved, execution.contested = execution.reserved, (), queue
            execution.limits = tuple(each for each in execution.limits if each not in limits)
            self._begin(execution, execution.reserved_for, queue, limits)

    def acquire(self, execution: Execution, call: str, queue: str) -> bool:
        """Whether an activity's call has the turn, or can have it without waiting."""
        if (turn := self.turns.get((execution.space, queue))) is not None:
            return turn.is_for(execution, call)
        limits = self._admission.queue_limits(key_queue(queue), execution.space)
        if is_free := self._admission.acquire(limits):
            self._begin(execution, call, queue, limits)
        return is_free

    def end_turns(self, execution: Execution, call: str | None = None) -> None:
        """End the turn of one of an execution's calls or, with no `call`, all of its turns."""
        for place, turn in list(self.turns.items()):
            if turn.execution is execution and call in (None, turn.call):
                self._end(place)

    def _begin(
        self, execution: Execution, call: str | None, queue: str, limits: tuple[Limit, ...]
    ) -> None:
        place = execution.space, queue
        length = self._lengths.get(place, SHORTEST_TURN)
        lapse = self._timers.call_later(length, partial(self._end, place))
        self.turns[place] = KeyTurn(execution, call, limits, lapse)

    def _end(self, place: tuple[int, str]) -> None:
        turn = self.turns.pop(place)
        turn.lapse.cancel()
        self._admission.release(turn.limits, began=True)
