"""What the code in a worker tells of itself, and what must hold at the moment that it does.

A failure is kept for the schedule to raise, since the runner would take it for the step's own.
"""

import contextlib

from tests.simulation import probe
from tests.simulation.violation import Violation


class Witness:
    """One worker's way into the `Record`. Once that worker is dead, it says nothing."""

    def __init__(self, record, worker):
        self._record, self._worker = record, worker

    def fail(self, rule, problem):
        if not self._worker.is_dead:
            self._record.failures.append(Violation(rule, f"{self._worker.job}: {problem}"))

    def see(self, place, answer):
        if self._note("saw", place, answer) and not self._is_doomed:
            if (first := self._record.seen.setdefault(place, answer)) != answer:
                self.fail("replay", f"at {place} it saw {answer}, but earlier {first}")
            self._record.seen_by.setdefault(place, self._worker.job.trail)
        return answer

    def took(self, place, input):
        if input is None or self._is_doomed or not self._note("took", place, input):
            return
        if (first := self._record.taken.setdefault(input, place)) != place:
            self.fail("input", f"{input} went to {first}, and to {place} too")

    def chose(self, place, arm, is_asked):
        """Code without the patch leaves no trace of its choice, until its arm has an answer."""
        record = self._record
        if self._note("patched" if arm else "not patched", place) and not self._is_doomed:
            record.arms[place] = arm
            if arm and (*place, 0, 0) in record.seen:
                self.fail("upgrade", f"the patch at {place} is on, though the run had passed it")
            if is_asked:
                self.see((*place, "patch"), arm)

    def mistake_at(self, place):
        if (mistake := self._record.mistakes.get(place)) and self._note("mistake", mistake, place):
            self._worker.job.mistakes.add(mistake)
        return mistake

    def calling(self, place):
        if not self._worker.is_dead:
            self._record.called.setdefault(place, next(self._record.serials))

    def memo(self, place):
        if not self._note("memo", place):
            return 0
        if place in self._record.committed or place in self._record.seen:
            self.fail("G2", f"{place} runs again, though its answer is recorded")
        return next(self._record.serials)

    @contextlib.contextmanager
    def attempt(self, call, argument, context):
        record, serial = self._record, self.memo(call.place)
        if self._note(f"attempt of {call.name}", call.place, context.idempotency_key):
            if call.name == "stray" or (argument or 0) < 0:
                self.fail("upgrade", f"a bad release got to run {call}")
            self._check_key(call.place, context)
            record.began.setdefault(call.place, (serial, call, argument, self._worker.job.trail))
            if call.name == "narrow" and any(not each.is_dead for each in record.in_queue):
                self.fail("limit", f"{call} is over its queue's concurrency")
        is_queued = call.name == "narrow" and not self._worker.is_dead
        record.in_queue += [self._worker] * is_queued
        try:
            yield serial
        finally:
            if is_queued:
                record.in_queue.remove(self._worker)

    def undoing(self, call, argument, result, context):
        record, place = self._record, call.place
        if not self._note("undo", place, result):
            return
        self._check_key((*place, "undo"), context)
        record.undone.setdefault(self._worker.job.trail, {})[place] = None
        if place not in record.called:
            self.fail("undo", f"{place} is undone, but was never called")
        if place in record.began and record.began[place][1:3] != (call, argument):
            self.fail("undo", f"{place} is undone with other arguments")
        if result != record.committed.get(place):
            self.fail("undo", f"{place} is undone with {result}, which is not its result")

    def _check_key(self, place, context):
        record, key = self._record, context.idempotency_key
        source = self._worker.job.trail, probe.journal_key_of(context)
        if record.keys.setdefault(place, (key, source))[0] != key:
            self.fail("key", f"the key of {place} has changed")
        if others := [p for p, (its, _) in record.keys.items() if its == key and p != place]:
            self.fail("key", f"{place} shares its key with {others}")

    @property
    def _is_doomed(self):
        """It must block, and record nothing. Until then, a race may go another way."""
        return bool(self._worker.job.mistakes - {"argument"})

    def _note(self, kind, *details):
        if not self._worker.is_dead:
            self._record.world.note(kind, *details)
        return not self._worker.is_dead
