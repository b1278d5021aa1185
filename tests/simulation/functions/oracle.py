"""The plain interpreter: what a program comes to, with no engine, no replay and no concurrency.

Where the world has a choice (a time, an input, a winner), it takes the one that was first seen.
"""

import contextlib

from tests.simulation.functions.programs import ATTEMPTS, Declined, mix
from tests.simulation.violation import require


class Oracle:
    def __init__(self, record):
        self._record = record
        self.emitted, self.tags = [], set()

    def outcome(self, program, place, value):
        """The result, or the error."""
        try:
            for round in range(program.rounds):
                value = self._block(program.body, (*place, round), value)
        except Declined as error:
            return error
        return value

    def _block(self, block, place, value):
        for position, statement in enumerate(block):
            here = (*place, position)
            news = getattr(self, "_" + type(statement).__name__.lower())(statement, here, value)
            value = mix(value, here, news)
        return value

    def _seen(self, place):
        require(place in self._record.seen, "result", "the run never got past {}", place)
        return self._record.seen[place]

    def _committed(self, place, argument):
        result = self._record.committed.get(place)
        is_its_own = result is not None and result.argument == argument
        require(is_its_own, "result", "{} was given {}, but recorded {}", place, argument, result)
        return result

    def _activity(self, call, place, value):
        if call.fails >= ATTEMPTS:
            raise Declined(place)
        return self._committed(place, None if call.is_bare else value)

    def _once(self, once, place, value):
        if once.fails:
            raise Declined(place)
        return self._committed(place, value)

    def _now(self, now, place, value):
        return self._seen(place)

    def _sleep(self, sleep, place, value):
        return self._seen(place)

    def _wait(self, wait, place, value):
        return self._seen(place)

    def _spin(self, spin, place, value):
        return None

    def _emit(self, emit, place, value):
        self.emitted.append((place, value))

    def _tag(self, tag, place, value):
        self.tags.add(("at", str(mix(0, place))))

    def _spawn(self, spawn, place, value):
        require(place in self._record.runs, "result", "no run was spawned at {}", place)
        return self._record.runs[place].record.id

    def _child(self, child, place, value):
        outcome = Oracle(self._record).outcome(child.program, place, value)
        if isinstance(outcome, Declined):
            raise Declined(place)
        return outcome

    def _raise(self, statement, place, value):
        raise Declined(place)

    def _try(self, statement, place, value):
        try:
            return self._block(statement.body, place, value)
        except Declined as error:
            return error.args

    def _loop(self, loop, place, value):
        for turn in range(loop.turns):
            value = self._block(loop.body, (*place, turn), value)
        return value

    def _if(self, choice, place, value):
        return self._block(choice.arms[value % 2], (*place, value % 2), value)

    def _patch(self, patch, place, value):
        arm = self._record.arms[place]
        return self._block(patch.arms[arm], (*place, arm), value)

    def _fork(self, fork, place, value):
        if (failed := self._seen(place)) is not None:
            self._block(fork.branches[failed], (*place, failed), value)
            require(False, "result", "branch {} at {} should not have failed", failed, place)
        return [self._block(each, (*place, n), value) for n, each in enumerate(fork.branches)]

    def _race(self, race, place, value):
        winner = self._seen(place)[0]
        results = [self._block(race.branches[winner], (*place, winner), value)]
        results.append(self._block(race.then, (*place, "then"), results[0]))
        for number, branch in enumerate(race.branches if race.losers == "join" else ()):
            with contextlib.suppress(Declined):
                results.append(self._block(branch, (*place, number), value))
        return results
