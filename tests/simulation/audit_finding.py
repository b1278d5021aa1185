"""Tags, a run's family, what a start does about busy runs, and retention by outcome."""

from perdure.storage.schema import events
from tests.simulation.violation import require

OUTCOMES = "completed", "failed", "cancelled"


class FindingAudit:
    def __init__(self, audit):
        self._audit, self._world = audit, audit.world
        self.busy = {}  # what each start was told to do, by its tag "input"
        self._tagged, self._due = [], []  # runs with their tags, in the commit at hand

    def check_event(self, trail, event):
        match event:
            case events.RunStarted() if event.tags and event.retry_of is None:
                self._check_rivals(trail, self.busy.get(event.tags.get("input")))
            case events.RunTagged():
                is_new = trail.former_tags.isdisjoint(event.tags.items())  # no value repeats here
                require(is_new, "G2", "{} was given {} twice", trail, event.tags)
                self._tagged.append((trail, event.tags))
            case events.EntryRecorded() if event.key.split("/")[1] == "tag":
                has_tagged = self._tagged and self._tagged.pop()[0] is trail
                require(has_tagged, "G3", "{} recorded a call of tag, but no tag", trail)
            case events.RunDecided() if (event.verdict.reason or "").endswith("replaced it"):
                require(not trail.began, "busy", "{} was replaced after it had begun", trail)
                self._world.note("replaced", trail)

    def check_record(self, trail):
        record = trail.record
        require((record.tags or {}) == trail.tags, "index", "{} shows {}", trail, record.tags)
        caller = self._audit.trails.get(record.caller)
        is_its_child = caller is None or record.parent == caller.record.id
        require(is_its_child, "index", "{} has the parent {}", trail, record.parent)

    def expect(self, trail, tags):
        """An outcome with these tags among its effects is durable."""
        if tags and not trail.gone:
            self._due.append((trail, tags))

    def check_commit(self):
        """A step's tags commit with its outcome, and with nothing else."""
        tagged, due, self._tagged, self._due = self._tagged, self._due, [], []
        require(tagged == due, "G3", "the tags given are {}, and not {}", tagged, due)

    def check_at_end(self, living):
        problems = self._audit.stored.index_problems()
        require(not problems, "index", "{}", problems)
        overdue = [t for t in living if self.period([t.verdict.status]) is not None]
        require(not overdue, "retention", "{} never expired", overdue)

    def period(self, outcomes):
        """The least time for which a run with one of these outcomes is kept. None is for ever."""
        periods = self._world.retention
        if not isinstance(periods, dict):
            return periods
        return min((periods[each] for each in outcomes if each in periods), default=None)

    def _check_rivals(self, trail, busy):
        """The older runs have been followed through this commit already."""
        rivals = [
            other
            for other in self._audit.unclosed()
            if other.number < trail.number and other.verdict is None and line(other) == line(trail)
        ]
        if busy == "join":
            require(not rivals, "busy", "{} did not join {}", trail, rivals)
        elif busy == "replace":
            left = [other for other in rivals if not (other.began or other.record.quarantined)]
            require(not left, "busy", "{} did not replace {}", trail, left)


def line(trail):
    return trail.record.workflow, trail.record.space, trail.record.serial_key
