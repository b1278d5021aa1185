"""Holds generated programs to the plain interpreter, on top of all that the usual audit checks."""

import itertools

from perdure.actors.protocol import tasks
from perdure.storage.schema import events
from tests.simulation import probe
from tests.simulation.audit import Audit
from tests.simulation.functions.oracle import Oracle
from tests.simulation.functions.programs import Declined
from tests.simulation.functions.releases import ACTIVITIES, Call, Result
from tests.simulation.violation import require


class Record:
    """All that has happened to the programs, mostly by place."""

    def __init__(self, world):
        self.world, self.serials, self.failures = world, itertools.count(1), []
        self.runs = {}
        self.committed = {}  # the results of activities and memos that are on disk
        self.seen, self.seen_by = {}, {}  # the first answer, and the run that got it
        self.arms = {}  # that each patch took last
        self.taken = {}  # by input, the place
        self.called, self.began, self.keys = {}, {}, {}
        self.undone = {}  # by run, in order
        self.in_queue = []
        self.mistakes = {}  # that a bad release makes
        self.accepted = set()  # the runs for which a person has accepted other arguments
        self._versions = {}  # by run, the release that it last had

    def raise_failure(self):
        if self.failures:
            raise self.failures[0]

    def launched(self, job):
        """A plain function begins a call before its key is on disk. New code may give another."""
        version = self.world.versions[job.program]
        is_upgraded = self._versions.setdefault(job.trail, version) != version
        if is_upgraded and job.task.workflow == "plain":
            journal = job.trail.nodes["plain", None].journal
            for place, (_, (trail, key)) in list(self.keys.items()):
                if trail is job.trail and key not in journal and place not in self.seen:
                    del self.keys[place]
        self._versions[job.trail] = version

    def ended(self, job, outcome):
        if job.stale:
            return
        if isinstance(outcome, tasks.Missing):
            require(job.mistakes, "upgrade", "{} blocks for nothing: {}", job, outcome.reason)
            self.world.note("bad release blocked")
        elif job.mistakes - ({"argument"} if job.trail in self.accepted else set()):
            is_cut_short = isinstance(outcome, tasks.Killed | tasks.Suspended | tasks.Yielded)
            require(is_cut_short, "upgrade", "{} has bad code, but ended as {}", job, outcome)


class ProgramAudit(Audit):
    def __init__(self, world):
        super().__init__(world)
        self.record = Record(world)
        self._inputs = {}

    def check_at_end(self):
        super().check_at_end()
        self.record.raise_failure()
        for place, trail in self.record.runs.items():
            program, _, value = self._inputs[trail]
            self._check_undos(trail)
            stream = [self._load(trail, each) for each in self.stored.stream(trail.number)]
            require(len(dict(stream)) == len(stream), "G2", "{} emitted twice: {}", trail, stream)
            if trail.verdict.status != "cancelled":
                oracle = Oracle(self.record)
                self._check_outcome(trail, oracle.outcome(program, place, value))
                lost = set(oracle.emitted) - set(stream)
                require(not lost, "G1", "{} did not emit {}", trail, lost)
                untagged = oracle.tags - trail.former_tags
                require(not untagged, "G1", "{} was never given {}", trail, untagged)
                self._check_inputs(trail)

    def _record(self, trail, event):
        super()._record(trail, event)
        match event:
            case events.RunStarted():
                self._started(trail, probe.arguments_in(self._load(trail, event.input)))
            case events.RunUnblocked(accepted_for=int()):
                self.record.accepted.add(trail)
            case events.EntryRecorded(entry=entry) if entry.error is None:
                value = entry.value if entry.verdict is None else entry.verdict.result
                if isinstance(result := value and self._load(trail, value), Result):
                    first = self.record.committed.setdefault(result.place, result)
                    require(first == result, "G2", "{} has a second result", result.place)

    def _started(self, trail, arguments):
        if isinstance(arguments[0], Call):  # an activity with an executor of its own
            return
        self._inputs[trail] = arguments
        first = self.record.runs.setdefault(arguments[1], trail)
        require(first is trail, "G2", "one call has started both {} and {}", first, trail)

    def _load(self, trail, value):
        return probe.decode(self.stored.value(trail.number, value))

    def _check_outcome(self, trail, expected):
        verdict = trail.verdict
        if verdict.status == "completed":
            found = self._load(trail, verdict.result)
        else:
            found = verdict.exception and probe.decode(verdict.exception)
        same = repr(found) == repr(expected)
        require(same, "result", "{} came to {!r}, not {!r}", trail, found or verdict, expected)
        self.world.note("failed as it should" if isinstance(found, Declined) else "same result")

    def _check_inputs(self, trail):
        """Each was seen by a wait or is still kept, so a cancelled wait has consumed none."""
        kept = {self._load(trail, value) for value in trail.follower.unread()}
        for sent in (self._load(trail, value) for value in trail.inputs):
            is_taken = sent in self.record.taken
            require(is_taken != (sent in kept), "input", "{} lost or doubled {}", trail, sent)

    def _check_undos(self, trail):
        record, undone = self.record, list(self.record.undone.get(trail, ()))
        if trail.verdict.status == "completed":
            require(not undone, "undo", "{} completed, but undid {}", trail, undone)
            return
        for place, (_, call, _, runner) in record.began.items():
            caller = runner.record.caller if call.name == "remote" else runner.number
            if caller == trail.number and "undo" in ACTIVITIES[call.name]:
                require(place in undone, "undo", "{} did not undo {}", trail, place)
        for sooner, later in itertools.combinations(undone, 2):
            is_older = sooner in record.began and record.began[sooner][0] < record.called[later]
            require(not is_older, "undo", "{} undid {} before {}", trail, sooner, later)
