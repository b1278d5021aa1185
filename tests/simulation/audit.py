"""Follows the disk, commit by commit, and holds it to the guarantees."""

from collections import Counter, defaultdict

from perdure.actors.protocol import tasks
from perdure.storage.schema import events
from tests.simulation import audit_events, probe
from tests.simulation.audit_dispatches import DispatchAudit
from tests.simulation.audit_finding import OUTCOMES, FindingAudit
from tests.simulation.audit_purges import PurgeAudit
from tests.simulation.scripts import COUNTER
from tests.simulation.trail import Trail
from tests.simulation.violation import require

MICROSECONDS = 1e-5  # timers are stored rounded up


class Audit:
    def __init__(self, world):
        self.world = world
        self.stored = probe.Stored(world.disk)
        self.trails = {}  # by number, of every run that there has been
        self.by_id = {}  # of those that exist
        self.fleeting = set()  # runs that began and expired within one commit
        self.ticks = set()
        self.triggers = 0  # of schedules, that were asked for and have started no run
        self.keyspaces = defaultdict(dict)  # as the recorded outcomes say that they should be
        self.dispatches = DispatchAudit(self)
        self.purges = PurgeAudit(self)
        self._unbuilt = {}  # the runs that have yet to be built, each with its parent
        self._accepted = []  # the effects that belong in the commit at hand
        self.finding = FindingAudit(self)

    def unclosed(self):
        return [trail for trail in self.by_id.values() if trail.closed_at is None]

    def landed(self, batch):
        numbers, topics = self.stored.changes(batch)
        known = len(self.trails)
        for number in numbers:
            self._follow(number)
        if "accounts" in topics:
            self.purges.check()
        self._check_spawns(list(self.trails.values())[known:])
        if self._accepted or "kv" in topics:
            self._check_keyspaces()
        self.finding.check_commit()
        self._accepted.clear()
        self._check_children_follow()
        self._check_backlog()
        timers = self.stored.timers()
        for trail in self.unclosed():
            self._check_will_wake(trail, timers.get(trail.number))

    def accept(self, job):
        """The job's outcome is durable, so its effects and its output must be too."""
        if job.emitted:
            stream = self.stored.stream(job.trail.number)
            require(len(set(stream)) == len(stream), "G4", "{} has output twice", job.trail)
            require(set(job.emitted) <= set(stream), "G1", "the output of {} is lost", job)
        if isinstance(job.outcome, tasks.Returned):
            self.apply_effects(job.trail, job.outcome.effects)

    def check_at_rest(self):
        """With nothing staged, a run that has work to do has a step on offer or running.

        Nothing is overdue either.
        """
        callers = {trail.record.caller for trail in self.unclosed()}
        for trail in self.unclosed():
            idle = not self.world.host.is_working_on(trail.number)
            # Clean-up waits for an activity that runs as a child, since it must undo that too.
            is_waiting = trail.verdict and not trail.cleaning_up and trail.number in callers
            stuck = idle and trail.record.active and not (trail.blocked or is_waiting)
            require(not stuck, "G6", "{} has work to do, but nothing does it", trail)
            is_due = self.world.host.will_load(trail.record) and (idle or not trail.record.backlog)
            require(is_due, "G6", "{} is astray in the backlog", trail)
        overdue = self.world.clock.now() - MICROSECONDS
        for number, at in self.stored.timers().items():
            require(at > overdue, "G6", "the timer of run {} has not rung", number)
        for schedule in self.stored.schedules():
            if schedule.paused:
                require(schedule.next_at is None, "schedule", "{} is paused, but due", schedule)
                continue
            kept = schedule.next_at > overdue or schedule.space in self.purges.erased_spaces
            require(kept, "schedule", "the tick of {} has not come", schedule)

    def check_at_end(self):
        living = list(self.by_id.values())
        counted = Counter(self.stored.count_by_status())
        require(+counted == Counter(t.record.status for t in living), "index", "{}", counted)
        counted = self.stored.count_by_workflow()
        expected = Counter((t.record.workflow, t.record.status) for t in living)
        require(counted == expected, "index", "by workflow, the runs are counted as {}", counted)
        rated = self.stored.spaces_with_rates() & self.purges.erased_spaces
        require(not rated, "G7", "starts are left of the spaces {}, which are erased", rated)
        left = self.stored.runs_with_records() - {trail.number for trail in living}
        require(not left, "G7", "records are left of the runs {}, which are gone", left)
        self.finding.check_at_end(living)
        for trail in living:
            same = trail.follower.replayed(use_snapshot=False) == trail.follower.state()
            require(same, "G1", "the log of {} has changed since it was written", trail)
            same = trail.follower.folded_fast() == trail.follower.state()
            require(same, "replay", "the fast fold of {} differs from the plain one", trail)

    def _follow(self, number):
        record, trail = self.stored.record(number), self.trails.get(number)
        if record is None:
            if trail is None:
                self.fleeting.add(number)
            elif not trail.gone:
                self._vanish(trail)
            return
        if trail is None:
            namesake = self.by_id.get(record.id)
            is_free = namesake is None or self.stored.is_gone(namesake.number)
            require(is_free, "G2", "{} was started a second time", namesake)
            trail = Trail(record, self.stored.follow(number))
            self.trails[number] = self.by_id[record.id] = trail
        require(not trail.gone, "G7", "{} was written to after it was gone", trail)
        before, trail.record = trail.record, record
        if record.quarantined and not before.quarantined:
            self.world.note("quarantined", trail)
        for event in trail.follower.new_events():
            self._record(trail, event)
        for standings in trail.looks.values():
            standings.append(trail.standing())
        audit_events.check_record(trail, before)
        self.finding.check_record(trail)
        self._check_replay(trail)
        if trail.refused_output:
            late = trail.refused_output.intersection(self.stored.stream(number))
            require(not late, "G4", "a step of {} was fenced off, but emitted {}", trail, late)

    def _record(self, trail, event):
        self.finding.check_event(trail, event)
        if isinstance(event, events.NodeEvent):
            name = trail.follower.name_of(event.node)
            self.world.note(type(event).__name__, trail, name, event)
            audit_events.check_node_event(self, trail, name, event)
            trail.apply_to_node(name, event)
        else:
            self.world.note(type(event).__name__, trail, event)
            audit_events.check_run_event(self, trail, event)
            trail.apply(event)

    def _check_replay(self, trail):
        folded, live = trail.follower.state(), self.world.host.live_state(trail.number)
        require(
            live in (None, folded), "replay", "{} is {} but its log says {}", trail, live, folded
        )
        replayed = trail.follower.replayed(use_snapshot=True)
        require(replayed == folded, "replay", "the snapshot of {} differs from its log", trail)

    def forget(self, trail):
        trail.gone = True
        if self.by_id.get(trail.record.id) is trail:
            del self.by_id[trail.record.id]

    def _vanish(self, trail):
        world = self.world
        closed_at = trail.closed_at or min(
            trail.start.at, world.clock.set_back_to
        )  # at the earliest
        period = self.finding.period([trail.verdict.status] if trail.verdict else OUTCOMES)
        expired = period is not None and closed_at + period <= world.clock.latest
        require(expired or trail.may_be_deleted, "G1", "{} has vanished", trail)
        world.note("deleted" if trail.may_be_deleted else "expired", trail)
        self.forget(trail)
        if trail.closed_at is None:  # it closed in the same commit, so its last events are unseen
            keyspace = self.stored.keyspace(trail.record.space)
            for job in (job for node in trail.nodes.values() for job in node.jobs):
                if not job.recorded and f"mark/{job.token}".encode() in keyspace:
                    self.apply_effects(trail, job.outcome.effects)

    def apply_effects(self, trail, effects):
        if effects is None:
            return
        self._accepted.append(effects)
        self._unbuilt |= dict.fromkeys(probe.spawned_later(effects), trail)
        self.finding.expect(trail, effects.tags)
        keyspace = self.keyspaces[trail.record.space]
        for key, value in effects.writes.items():
            if value is None:
                keyspace.pop(key, None)
            else:
                keyspace[key] = b"%d" % (int(keyspace.get(key, 0)) + 1) if key == COUNTER else value

    def _check_keyspaces(self):
        spaces = {trail.record.space for trail in self.trails.values()} - self.purges.erased_spaces
        for space in spaces:
            found, expected = self.stored.keyspace(space), self.keyspaces[space]
            require(found == expected, "G3", "the keys are {}, and not {}", found, expected)

    def _check_spawns(self, new_trails):
        due = {spawn.id for effects in self._accepted for spawn in effects.spawns}
        started = {trail.record.id for trail in new_trails} & self.dispatches.spawn_ids
        require(started == due, "G3", "the runs spawned are {}, and not {}", started, due)
        for trail in new_trails:
            self._unbuilt.pop(trail.record.id, None)
        for child, parent in self._unbuilt.items():
            is_due = parent.closed_at is None and (
                parent.record.wake_at or parent.record.quarantined
            )
            require(is_due or parent.gone, "G3", "{} will never build {}", parent, child)

    def _check_backlog(self):
        """Its indexes list what the runs' records say, those that await deletion included."""
        known = (t for t in self.trails.values() if t.record.backlog)
        records = [t.record for t in known if not t.gone or self.stored.record(t.number)]
        places = [(record.number, place) for record in records for place in record.backlog]
        numbers, steps = sorted(n for n, _ in places), sum(len(p.nodes) for _, p in places)
        found = self.stored.backlog()
        require(found == (numbers, numbers, steps), "index", "the backlog is {}", found)
        if places:
            self.world.note("backlog", numbers)

    def _check_children_follow(self):
        for parent in self.trails.values():
            if parent.verdict is not None and not (parent.gone or parent.cleaning_up):
                is_due = parent.record.active or parent.record.quarantined
                will_cancel = parent.defers_cancels and parent.closed_at is None and is_due
                for child in filter(None, map(self.by_id.get, parent.children)):
                    follows = child.verdict or child.record.quarantined or will_cancel
                    require(follows, "children", "{} goes on, though {} has ended", child, parent)

    def _check_will_wake(self, trail, timer):
        record, resting = trail.record, trail.resting_nodes()
        if record.quarantined or trail.blocked:
            require(record.reason, "G6", "{} is blocked, and does not say why", trail)
            return
        for at in (at for node in trail.live_nodes() for at in node.alarms()):
            require(timer and timer <= at + MICROSECONDS, "G6", "{} has no timer for {}", trail, at)
        for node in resting:
            awaits = node.until is not None or node.awaited()
            require(awaits, "G6", "a step of {} rests, but waits for nothing", trail)
        for child in trail.children:
            out = child in self.by_id and self.by_id[child].record.verdict is None
            require(out or trail.verdict, "G6", "{} has missed the end of {}", trail, child)
        if trail.began and trail.verdict is None and trail.graph.timeout and not trail.paused:
            require(timer, "G6", "{} has no timer for its deadline", trail)
        awaits = resting or (not trail.began and (timer or audit_events.ahead_of(self, trail)))
        is_ready = record.active or record.backlog or trail in self._unbuilt.values()
        require(is_ready or trail.paused or awaits, "G6", "nothing will wake {}", trail)
