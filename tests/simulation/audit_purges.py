"""G7: the purge queue, the gates, and that what was erased is really gone."""

from collections import Counter

from perdure.storage.schema import purge_events as events
from tests.simulation.probe import RUNNER, decode
from tests.simulation.violation import require


class JobTrail:
    def __init__(self, queued):
        self.queued, self.account = queued, queued.order.account
        self.id = queued.order.job_id
        self.holder = f"purge/{self.id}"
        self.seen = []  # the classes of its events
        self.hooks = []
        self.secrets = set()

    def __repr__(self):
        return f"<purge {self.id} of {self.account}>"

    @property
    def is_running(self):
        return events.PurgeStarted in self.seen and events.PurgeEnded not in self.seen


class PurgeAudit:
    def __init__(self, audit):
        self._audit, self._world = audit, audit.world
        self.jobs = {}
        self.holders = {}
        self.erased_spaces = set()
        self.releasing = Counter()  # operators' calls that are under way, by account and holder

    def unfinished(self):
        return [job for job in self.jobs.values() if events.PurgeEnded not in job.seen]

    def is_purging(self, account):
        return any(job.account == account and job.is_running for job in self.jobs.values())

    def lockouts(self, account):
        return {holder for holder in self.holders.get(account, ()) if holder.startswith("purge/")}

    def check(self):
        logs = self._audit.stored.purge_logs()
        require(self.jobs.keys() <= logs.keys(), "G7", "a job's audit record is gone")
        for job_id, log in sorted(logs.items(), key=lambda entry: entry[1][0].place):
            job = self.jobs.setdefault(job_id, JobTrail(log[0]))
            for event in log[len(job.seen) :]:
                self._world.note(type(event).__name__, job, event)
                self._check_event(job, event)
                job.seen.append(type(event))
        accounts = [job.account for job in self.unfinished()]
        require(len(set(accounts)) == len(accounts), "G7", "an account has two unfinished purges")
        self._check_gates()

    def hook_launched(self, hook):
        job = self.jobs.get(int(hook.task.run_id.removeprefix("purge/")))
        require(job and job.is_running, "G7", "{} is for a job that is not running", hook)
        rivals = [other for other in self._world.workers.jobs.values() if other.trail is None]
        require(not rivals, "G7", "{} was called while {} ran", hook, rivals)
        if hook.task.function == RUNNER:
            self._check_steps_have_ended(job)
        else:
            require(events.HoldReleased in job.seen, "G7", "{} came before the release", hook)
        job.hooks.append(hook)

    def _check_event(self, job, event):
        repeats = isinstance(event, events.RunnerCalled | events.RunnerInterrupted)
        require(repeats or type(event) not in job.seen, "G7", "{} has {} twice", job, event)
        match event:
            case events.RunnerInterrupted():
                called = job.seen[-1] is events.RunnerCalled
                require(called, "G7", "{} has an interruption with no call", job)
            case events.PurgeStarted():
                ahead = [j for j in self.unfinished() if j.queued.place < job.queued.place]
                require(not ahead, "G7", "{} started before {} had ended", job, ahead)
            case events.AccountErased():
                self._check_erasure(job, event)
            case events.AccountSwept():
                self._check_nothing_is_left(job)
            case events.PurgeEnded():
                require(events.HoldReleased in job.seen, "G7", "{} ended with its hold on", job)
                told = any(hook.task.function != RUNNER and hook.began_at for hook in job.hooks)
                require(
                    told or not self._world.has_hooks, "G7", "{} never called gate_release", job
                )

    def _check_steps_have_ended(self, job):
        running = [j for j in self._world.workers.jobs.values() if j.task.account == job.account]
        require(not running, "G7", "{} went on while {} ran", job, running)

    def _check_erasure(self, job, erased):
        self._check_steps_have_ended(job)
        ran = events.RunnerReturned in job.seen or not self._world.has_hooks
        require(ran and events.PurgeAborted not in job.seen, "G7", "{} erased too soon", job)
        trails = [t for t in self._audit.trails.values() if t.record.space == erased.space]
        require({t.record.account for t in trails} <= {job.account}, "G7", "{} hit others", job)
        living = [trail for trail in trails if not trail.gone]
        require(len(living) == erased.runs, "G7", "{} miscounted {}", job, living)
        self.erased_spaces.add(erased.space)
        for trail in trails:
            job.secrets.add(decode(trail.start.input))
            self._audit.forget(trail)

    def _check_nothing_is_left(self, job):
        """The account is still locked, so nothing new can hold its secrets."""
        everything = b"\0".join(part for record in self._world.disk.contents() for part in record)
        left = [secret for secret in job.secrets if secret.encode() in everything]
        left += [s.id for s in self._audit.stored.schedules() if s.account == job.account]
        require(not left, "G7", "{} left {} on the disk", job, left)

    def _check_gates(self):
        before, self.holders = self.holders, self._audit.stored.holders()
        for job in self.jobs.values():
            held = job.holder in self.holders[job.account]
            require(held != (events.HoldReleased in job.seen), "G7", "the hold of {} is wrong", job)
        for account, holders in before.items():
            for holder in holders - self.holders[account]:
                asked = holder.startswith("purge/") or self.releasing[account, holder]
                require(asked, "G7", "{}'s hold on {} was lifted unasked", holder, account)
