"""Executors for generated programs. A worker's messages take time, but keep their order."""

import math
from collections import deque

from perdure.actors.protocol import tasks
from tests.simulation.functions.witness import Witness
from tests.simulation.functions.worker import Worker
from tests.simulation.violation import require
from tests.simulation.workers import Job, Workers

MOST_MOVES = 20_000


class WorkerJob(Job):
    def __init__(self, task, program, pool, world):
        super().__init__(task, program, pool, world.clock.elapsed)
        self._world = world
        self.worker = None
        self.mistakes = set()  # of a bad release, that it has met
        self._notices, self._questions = deque(), {}
        self._moves = 0

    @property
    def due(self):
        if self.frozen:
            return math.inf
        if self.worker is None or self.killed or self._notices or self.worker.reports:
            return -math.inf
        return self.worker.due

    @property
    def can_move(self):
        return self.due <= self._world.clock.elapsed

    def notify(self, notice):
        self.stale |= isinstance(notice, tasks.Cancelled)
        self._notices.append(notice)
        if isinstance(notice, tasks.Answer) and not notice.refused:
            return self._questions.pop(notice.request, None)
        return None

    def move(self, send):
        chance = self._world.chance
        self._moves += 1
        require(self._moves < MOST_MOVES, "G6", "{} never comes to rest", self)
        if self.worker is None:
            self.acted, self.worker = True, self._world.workers.worker_for(self.task)
            self.worker.begin(self, self.program)
        worker = self.worker
        if self.killed:
            worker.cancel()
        while self._notices and chance.random() < 0.8:
            worker.session.notify(self._notices.popleft())
        if worker.due <= self._world.clock.elapsed:
            worker.run()
            self._world.audit.record.raise_failure()
        while worker.reports and chance.random() < 0.9:
            if isinstance(report := worker.reports.popleft(), tasks.Ended):
                self._world.audit.record.ended(self, report.outcome)
                return report
            if isinstance(report, tasks.Asked) and report.request != tasks.NO_REQUEST:
                self._questions[report.request] = report.question
            send(report)
        return None

    def discard(self):
        if self.worker is not None:
            self.worker.die()


class ProgramWorkers(Workers):
    """A worker that the host gives up is dead at once, so there are no strays."""

    def __init__(self, world):
        super().__init__(world)
        self.parked = {}  # the workers that hold a function, by the token that left it

    def new_job(self, task, pool):
        return WorkerJob(task, self._world.host.program(task.workflow), pool, self._world)

    def launch(self, task, pool):
        super().launch(task, pool)
        self._world.audit.record.launched(self.jobs[task.token])

    def worker_for(self, task):
        """Now and then, a task does not go to the worker that has its function."""
        world = self._world
        if task.resumes in self.parked and world.chance.random() < 0.9:
            world.note("parked function resumed")
            return self.parked.pop(task.resumes)
        if task.resumes:
            world.note("parked function missed")
        return Worker(world.clock, world.chance, lambda worker: Witness(world.audit.record, worker))

    def next_alarm(self):
        return min((job.due for job in self.jobs.values()), default=math.inf)

    def notify(self, notice):
        if (worker := self.parked.pop(notice.token, None)) is None:
            super().notify(notice)
            return
        self._world.note("parked function dropped")
        worker.drop_parked()
        require(not worker.reports, "G4", "a dropped function said {}", worker.reports)
        worker.die()

    def end(self, job, outcome, *, finished=False):
        super().end(job, outcome, finished=finished)
        if finished and isinstance(outcome, tasks.Suspended) and outcome.parked:
            self.parked[job.token] = job.worker
        elif finished:
            job.discard()

    def orphan_all(self):
        super().orphan_all()
        self._kill_parked()

    def discard_all(self):
        super().discard_all()
        self._kill_parked()

    def _kill_parked(self):
        while self.parked:
            self.parked.popitem()[1].die()

    def _leave_behind(self, job):
        job.stale = True
        job.discard()
