"""The audit's own account of one run, kept from its durable events without the engine's fold."""

from collections import defaultdict

from msgspec.structs import replace

from perdure.storage.schema import events
from perdure.storage.schema.events import AttemptState
from tests.simulation.probe import CALL_UNDO, ON_FINISH, UNDO

DONE = "completed", "skipped"


class NodeTrail:
    def __init__(self):
        self.settled = None  # "completed", "skipped" or "failed"
        self.result = None
        self.round, self.attempt = 0, 1
        self.journal = {}  # the latest entry of each call, by key
        self.answered = set()  # the keys that have had an answer, even one that was given back
        self.running = False
        self.is_exhausted = self.has_inherited = False
        self.resting = False  # suspended, or in a backoff
        self.wait = self.until = self.items = None
        self.jobs = []  # every dispatch, the newest last
        self.may_be_lost = False  # something has happened that counts as a loss

    def is_answered(self, key):
        return key in self.journal and self.journal[key].is_answered

    def awaited(self):
        entries = self.journal.values()
        return [entry for entry in entries if not (entry.is_answered or entry.cancelled)]

    def alarms(self):
        """Each time at which it must be woken."""
        times = [self.until if self.resting else None, *(entry.until for entry in self.awaited())]
        return [at for at in times if at is not None]


class Trail:
    def __init__(self, record, follower):
        self.record, self.follower = record, follower
        self.number = record.number
        self.nodes = defaultdict(NodeTrail)  # by function and item
        self.start = self.verdict = self.closed_at = None
        self.began = self.paused = self.blocked = self.chosen = self.cleaning_up = False
        self.defers_cancels = False
        self.gone = self.erased = self.may_be_deleted = False
        self.pauses = self.resumes = 0
        self.inputs = []
        self.tags, self.former_tags = {}, set()  # the second has every pair that it has had
        self.by_hand = set()  # the steps and values that people have asked to settle
        self.hurries = 0  # calls of `retry_now` that are under way
        self.looks = {}  # by call of `info` under way: each `standing` since it began
        self.activities = {}  # the latest entry of each call, by label
        self.call_undos = {}  # by function
        self.owed_undos = []  # the functions of those whose calls have begun, oldest first
        self.refused_output, self.refused_memos, self.refused_progress = set(), set(), set()
        self.children = {}  # called runs that are still out: the node that waits for each

    def __repr__(self):
        return f"<run {self.record.id} #{self.number}>"

    @property
    def graph(self):
        return self.follower.graph

    def spec(self, function):
        if function == ON_FINISH:
            return self.graph.on_finish
        if function in self.call_undos:
            return self.call_undos[function].spec
        name = function.removeprefix(UNDO)
        return next(step for step in self.graph.steps if step.name == name)

    def has_completed(self, name):
        """Whether a step has, or an activity's call."""
        if (entry := self.activities.get(name)) is not None:
            is_sound = entry.verdict is None or entry.verdict.status == "completed"
            return entry.is_answered and entry.error is None and is_sound
        return self.nodes[name, None].settled == "completed"

    def standing(self):
        """Its status, and the steps and calls that have completed."""
        names = {*self.activities, *(name for name, item in self.nodes if item is None)}
        return self.record.status, set(filter(self.has_completed, names))

    def resting_nodes(self):
        return [node for node in self.live_nodes() if node.resting]

    def live_nodes(self):
        """Those that may still wait for something. A decision or a `Succeed` ends a step's wait."""
        over = self.verdict is not None or self.chosen
        return [
            node
            for (function, _), node in self.nodes.items()
            if node.settled is None and (is_cleanup(function) or not over)
        ]

    def apply(self, event):
        match event:
            case events.RunStarted():
                self._begin(event)
            case events.RunBegan():
                self.began = True
            case events.RunPaused():
                self.paused, self.pauses = True, self.pauses + 1
            case events.RunResumed():
                self.paused, self.resumes = False, self.resumes + 1
            case events.RunBlocked() | events.RunUnblocked():
                self.blocked = isinstance(event, events.RunBlocked)
            case events.InputSent():
                self.inputs.append(event.value)
            case events.RunTagged():
                self._tag(event.tags)
            case events.ResultChosen():
                self.chosen = True
            case events.RunDecided():
                self.verdict, self.paused, self.blocked = event.verdict, False, False
            case events.CancelsDeferred():
                self.defers_cancels = True
            case events.CleanupBegan():
                self.cleaning_up = True
            case events.RunClosed():
                self.closed_at, self.blocked = event.at, False

    def apply_to_node(self, name, event):
        node = self.nodes[name]
        match event:
            case events.StepStarted():
                node.running = True
                return
            case events.StepProgressed():
                return
            case events.UndoRegistered():
                self.call_undos[CALL_UNDO + event.undo.spec.name] = event.undo
                return
            case events.EntryRecorded() | events.EntryChanged():
                self._remember(node, event.key, event.entry)
                return
            case events.InputReceived():
                self._remember(node, event.key, events.Entry())
                return
            case events.StepInherited():
                node.round, node.has_inherited = event.round, True
            case events.StepExhausted():
                node.resting = node.is_exhausted = True
                node.journal = {k: e for k, e in node.journal.items() if "/raised/" not in k}
            case events.StepCompleted() | events.StepSettled():
                node.settled, node.result = "completed", event.value
            case events.StepSkipped():
                node.settled = "skipped"
            case events.StepFailed():
                node.settled = "failed"
            case events.StepRetrying():
                node.attempt += event.spends_attempt
                node.journal = {k: e for k, e in node.journal.items() if "/raised/" not in k}
                node.resting, node.until = True, event.until
            case events.StepContinued():
                node.round, node.attempt, node.journal = node.round + 1, 1, {}
                node.resting, node.until = event.until is not None, event.until
            case events.StepWaiting():
                node.resting, node.wait, node.until = True, event.wait, event.wait.until
            case events.StepWoke():
                if node.is_exhausted:
                    node.attempt, node.is_exhausted = 1, False
                node.resting, node.wait, node.until = False, None, None
            case events.MapExpanded():
                node.items = len(event.items)
        node.running = False

    def _tag(self, tags):
        self.tags = self.tags | tags
        self.former_tags |= tags.items()

    def _begin(self, start):
        self._tag(start.tags or {})
        self.start, self.began = start, start.queued_until is None
        for position, inherited in (start.inherited or {}).items():
            name = self.graph.steps[position].name
            if inherited.skipped or inherited.result is not None:
                node = self.nodes[name, None]
                node.settled, node.result = DONE[inherited.skipped], inherited.result
            for item in inherited.items:
                self.nodes[name, item].settled = "completed"
        kept = [undo for inherited in (start.inherited or {}).values() for undo in inherited.undos]
        for undo in (each.undo for each in sorted(kept, key=lambda each: each.place)):
            self.call_undos[CALL_UNDO + undo.spec.name] = undo
            self.owed_undos.append(CALL_UNDO + undo.spec.name)

    def _remember(self, node, key, entry):
        old = node.journal.get(key)
        if old is None and entry.verdict is not None:  # its call was of an earlier round
            self.children.pop(entry.child, None)
            for label, call in self.activities.items():
                if call.child == entry.child:
                    self.activities[label] = entry
            return
        node.journal[key] = entry = entry if old is None else replace(entry, site=old.site)
        node.answered.update([key] * entry.is_answered)
        if entry.site is not None and entry.site.label:
            self.activities[entry.site.label] = entry
            undo, attempts = CALL_UNDO + entry.site.label, entry.attempts
            has_begun = not entry.open or (attempts and attempts.state is AttemptState.RUNNING)
            if has_begun and undo in self.call_undos and undo not in self.owed_undos:
                self.owed_undos.append(undo)
        if entry.child is not None and entry.verdict is None:
            self.children[entry.child] = node
            return
        self.children.pop(entry.child, None)
        backoff_ended = old is not None and old.until is not None and entry.until is None
        if node.wait is not None and (entry.is_answered or backoff_ended) and not entry.cancelled:
            node.resting, node.wait, node.until = False, None, None


def is_cleanup(function):
    return function == ON_FINISH or function.startswith((UNDO, CALL_UNDO))
