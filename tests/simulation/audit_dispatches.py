"""What must be true when the engine hands a step out, answers it or kills it."""

from perdure.actors.protocol import tasks
from tests.simulation import leases
from tests.simulation.probe import CALL_UNDO, HOOKS, ON_FINISH, UNDO
from tests.simulation.trail import DONE, is_cleanup
from tests.simulation.violation import require

EXPECTED_ERRORS = "ValueError", "NonRetryable", "RetryAfter", "Declined"
ERRORS_OF_THE_STALE = "CancelledError", "BadCode"  # whose outcome is dropped


class DispatchAudit:
    def __init__(self, audit):
        self._audit, self._world = audit, audit.world
        self.tokens = set()
        self.spawn_ids = set()
        self._rated = []  # the starts that count against a rate
        self._keys = {}

    def launched(self, job):
        task = job.task
        self.new_token(job.token)
        require(not self._world.disk.failing, "G1", "{} was dispatched while commits fail", job)
        if task.workflow == HOOKS:
            self._audit.purges.hook_launched(job)
            return
        require(not self._world.disk.reserve_spent, "G1", "{} would use up the reserve", job)
        job.trail = trail = self._audit.by_id.get(task.run_id)
        require(trail, "G1", "{} was dispatched, but its run is not on disk", job)
        node = trail.nodes[job.name]
        self._check_may_run(job)
        self._check_rests_on_disk(job, node)
        rivals = [other for other in node.jobs if other.token in self._world.workers.jobs]
        require(not rivals, "G4", "{} was dispatched while {} ran", job, rivals)
        self._check_concurrency(job)
        job.is_first = not node.jobs
        node.jobs.append(job)

    def new_token(self, token):
        require(token not in self.tokens, "G4", "the token {} was issued twice", token)
        self.tokens.add(token)

    def began(self, job):
        if job.trail is not None:
            self._check_may_run(job)
            job.clock_jumps = self._world.clock.jumps

    def reported(self, job, report):
        """What a step says after it was fenced off must never be written."""
        match report:
            case tasks.Emitted() if job.fenced:
                job.trail.refused_output.add(report.value)
            case tasks.Emitted():
                job.emitted.append(report.value)
            case tasks.Asked(question=tasks.Remember(value=bytes(memo), error=None)) if job.fenced:
                job.trail.refused_memos.add(memo)
            case tasks.Asked(question=tasks.EndActivity(key=key, outcome=outcome)):
                job.attempts[key] = None if job.fenced else outcome
            case tasks.Asked(question=tasks.BeginActivity(timeout=timeout)) if timeout:
                job.calls_due.append(self._world.clock.elapsed + timeout - 1e-9)
            case tasks.Progressed() if job.fenced:
                job.trail.refused_progress.add((report.done, report.note))

    def told(self, job, entries):
        node = job.trail.nodes[job.name]
        for key, entry in entries.items():
            on_disk = key in node.journal and (key in node.answered or not entry.is_answered)
            require(on_disk, "G1", "{} was told of {!r} early", job, key)

    def answered(self, job, question):
        if job.trail is None or isinstance(question, tasks.Lookup):
            return
        node = job.trail.nodes[job.name]
        if isinstance(question, tasks.ConfirmStart):
            require(
                node.running or node.settled or job.trail.verdict or job.trail.chosen or job.stale,
                "G1",
                "the start of {} is not on disk",
                job,
            )
            self._check_rate(job)
        elif isinstance(question, tasks.Remember):
            require(question.key in node.journal, "G1", "{} got an answer early", job)

    def killed(self, job):
        """A step is killed for its own reasons, and never for another's."""
        world, trail = self._world, job.trail
        ran = world.clock.elapsed - (job.launched_at if job.began_at is None else job.began_at)
        ran += 1e-9
        if trail is None:
            cause = ran >= world.purge_timeout
        else:
            spec = trail.spec(job.task.function)
            job.timed_out = spec.timeout is not None and ran >= spec.timeout
            expired = spec.lease is not None and ran >= spec.lease
            trail.nodes[job.name].may_be_lost |= expired
            has_overdue_call = any(at <= world.clock.elapsed for at in job.calls_due)
            cause = job.timed_out or expired or has_overdue_call
            job.fenced = not cause
            cause = cause or (trail.verdict is not None and not is_cleanup(job.task.function))
            cause = cause or (trail.nodes[job.name].settled and trail.by_hand)
            cause = cause or self._audit.purges.is_purging(job.task.account)
        cause = cause or world.host.closing or job.lost_its_actor
        require(cause, "G8", "{} was killed for no reason of its own", job)

    def ended(self, job):
        outcome = job.outcome
        if isinstance(outcome, tasks.Raised):
            expected = EXPECTED_ERRORS + (ERRORS_OF_THE_STALE if job.stale else ())
            require(outcome.error.type in expected, "step", "{}", outcome.error.traceback)
        if job.trail is None:
            return
        node = job.trail.nodes[job.name]
        if isinstance(outcome, tasks.Yielded) and not job.fenced:
            job.attempts[outcome.key] = outcome.outcome
        node.may_be_lost |= isinstance(outcome, tasks.Lost) and outcome.counted
        if isinstance(outcome, tasks.Returned) and outcome.effects is not None:
            self.spawn_ids.update(spawn.id for spawn in outcome.effects.spawns)
        if job.saw:
            self._check_same_answers(job, node)

    def actor_crashed(self, actor):
        for job in self._world.workers.jobs.values():
            owner = "purges" if job.trail is None else job.trail.number
            job.lost_its_actor |= actor in (owner, "fences")

    def host_died(self, survivors):
        """A step pays only if the replica that it was sent to has died too."""
        for trail in self._audit.unclosed():
            for node in (node for node in trail.nodes.values() if node.running):
                if leases.replica_of(node.jobs[-1].task) in survivors:
                    self._world.note(leases.SURVIVOR)
                else:
                    node.may_be_lost = True

    def _check_may_run(self, job):
        trail, function = job.trail, job.task.function
        require(trail.nodes[job.name].settled is None, "G2", "{} runs a settled step", job)
        require(not self._audit.purges.holders.get(job.task.account), "G7", "{} is gated", job)
        require(not trail.gone and not trail.paused, "G1", "{} runs though paused or gone", job)
        in_phase = trail.cleaning_up if is_cleanup(function) else trail.verdict is None
        require(in_phase and (trail.began or trail.cleaning_up), "G1", "{} is out of turn", job)

    def _check_rests_on_disk(self, job, node):
        task, trail = job.task, job.trail
        given = task.round, task.attempt, False
        require(given == (node.round, node.attempt, node.resting), "G1", "{} is ahead of disk", job)
        self.told(job, task.journal or {})
        is_whole = task.resumes or node.journal.keys() <= set(task.journal or ())
        require(is_whole, "G2", "{} lacks its journal", job)
        if is_cleanup(task.function):
            self._check_cleanup_order(job)
            return
        for position in trail.spec(task.function).after:
            name = trail.graph.steps[position].name
            parent = trail.nodes[name, None]
            require(parent.settled in DONE, "G1", "{} runs before {} is on disk", job, name)
            same = task.results.get(name, parent.result) == parent.result
            require(same, "G1", "{} got another result of {}", job, name)

    def _check_cleanup_order(self, job):
        trail, function = job.trail, job.task.function
        running = [other for other in self._world.workers.jobs.values() if other.trail is trail]
        require(all(is_cleanup(j.task.function) for j in running), "clean-up", "{} is early", job)
        owed = trail.owed_undos if trail.verdict.status != "completed" else []
        if function == ON_FINISH or function in owed:
            for newer in owed[0 if function == ON_FINISH else owed.index(function) + 1 :]:
                undone = trail.nodes[newer, None].settled
                require(undone, "clean-up", "{} runs before {!r}", job, newer)
        for (other, item), node in list(trail.nodes.items()):
            if is_cleanup(other) or not any(earlier.acted for earlier in node.jobs):
                continue
            spec = trail.spec(other)
            parents = [UNDO + trail.graph.steps[position].name for position in spec.after]
            undoing = spec.undoable and trail.verdict.status != "completed"
            if undoing and function in (ON_FINISH, *parents):
                undone = trail.nodes[UNDO + other, item].settled
                require(undone, "clean-up", "{} runs before {!r} is undone", job, other)

    def _check_concurrency(self, job):
        others = [j for j in self._world.workers.jobs.values() if j.trail and not j.task.split]
        if job.task.split is None and (most := job.trail.graph.max_concurrent):
            count = sum(other.trail is job.trail for other in others)
            require(count < most, "limit", "{} is over its run's max_concurrent", job)
        if (queue := self._queue_of(job)) is not None and queue.concurrency:
            count = sum(self._shares_queue(job, other) for other in others)
            require(count < queue.concurrency, "limit", "{} is over its queue's concurrency", job)

    def _check_rate(self, job):
        if (queue := self._queue_of(job)) is not None and queue.rate:
            self._rated.append(job)
            recent = [
                other
                for other in self._rated
                if other.clock_jumps == job.clock_jumps
                and self._shares_queue(job, other)
                and 0 <= job.began_at - other.began_at < queue.per - 1e-5
            ]
            require(len(recent) <= queue.rate, "limit", "{} are over their queue's rate", recent)

    def _shares_queue(self, job, other):
        queue, same_account = (
            self._queue_of(job),
            job.trail.record.space == other.trail.record.space,
        )
        return self._queue_of(other) == queue and (same_account or not queue.by_account)

    def _queue_of(self, job):
        if job.task.function.startswith(CALL_UNDO):
            return None
        code = self._world.deployment.registrations[job.task.workflow].code
        return None if job.task.split else code.functions[job.task.function].queue

    def _check_same_answers(self, job, node):
        """The idempotency key, and all that the journal gives, are the same on every re-run."""
        owner = job.trail.number, job.name, job.task.round
        key_owner = self._keys.setdefault((job.trail.number, job.saw[0]), owner)
        require(key_owner == owner, "G2", "{} shares its idempotency key with {}", job, key_owner)
        for other in node.jobs:
            if other.task.round == job.task.round and not (other.stale or job.stale):
                same = all(a == b for a, b in zip(job.saw, other.saw, strict=False))
                require(same, "G2", "{} saw {}, but {} saw {}", job, job.saw, other, other.saw)
