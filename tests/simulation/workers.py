"""Executors whose steps move only when the schedule says so.

A step runs through the real runner and context. It is a coroutine that stops at each question to
the engine, so that anything can happen between any two of its actions.
"""

import contextvars
import math
import types

from perdure._step.runner import Execution
from perdure._step.session import Session
from perdure.actors.protocol import tasks
from tests.simulation.leases import worker_name

running_job = contextvars.ContextVar("running_job")

WORKER_DIED = tasks.Lost("its worker died")
CODE_MISSING = tasks.Missing("its class cannot be imported")


@types.coroutine
def pause(request=None):
    """Hand control to the schedule, and get back the answer to `request`."""
    return (yield request)


class SteppedSession(Session):
    async def perform_async(self, request):
        return self._accept(await pause(request))


class Job:
    """One dispatch, and the truth about it that the audit holds the store to."""

    def __init__(self, task, program, pool, now):
        self.task, self.token, self.pool = task, task.token, pool
        self.name = task.function, task.item
        self.launched_at, self.began_at = now, None
        self.outcome = None  # as reported while the engine still had to wait for it
        self.acted = False  # its function was entered
        self.stale = False  # it was cancelled or killed, or its host has died
        self.killed = self.frozen = self.timed_out = self.recorded = False
        self.lost_its_actor = False  # its owner or the fence actor has crashed
        self.fenced = False  # killed by a decision, and not merely for being slow
        self.hangs = False  # until it is killed
        self.fate = None  # the outcome that is about to befall it
        self.is_first, self.clock_jumps = False, 0
        self.emitted, self.saw = [], []
        self.attempts = {}  # how its activities' last attempts ended, by key
        self.calls_due = []  # when its activities may time out
        self.trail = self.question = self.answer = None
        self.program = program
        self._requests = 0
        self._context = contextvars.Context()
        self._coroutine = self._execution = None

    def __repr__(self):
        return f"<job {self.token % 2**20} of {self.task.run_id} {self.name!r}>"

    @property
    def can_move(self):
        waits = self.hangs or (self.question is not None and self.answer is None)
        return not self.frozen and (self.killed or not waits)

    def notify(self, notice):
        """Gives the question that the notice answers, unless it is refused."""
        if isinstance(notice, tasks.Cancelled):
            self.stale = True
            return None
        self._execution.session.notify(notice)  # for the changes to the journal that it brings
        if self.question is None or notice.request != self._requests:
            return None
        self.answer = notice
        return None if notice.refused else self.question

    def move(self, send):
        """Run to the next pause. At the end, give the last report."""
        if self._coroutine is None:
            self._execution = Execution(self.task, worker_name(self.task), send)
            self._execution.session = SteppedSession(self.task, send)
            self._coroutine = self._execution.run_async(lambda workflow: self.program)
            self._context.run(running_job.set, self)
        answer = self.answer
        if answer is None and self.question is not None:
            answer = tasks.Answer(self.token, self._requests, refused=True)
        self.question = self.answer = None
        try:
            self.question = self._context.run(self._coroutine.send, answer)
        except StopIteration as stop:
            self._coroutine = None
            return stop.value
        self._requests += 1
        if self.question is not None:
            send(tasks.Asked(self.token, self._requests, self.question))
        return None

    def discard(self):
        if self._coroutine is not None:
            self._execution.session.cut_short_as = tasks.Killed()
            self._context.run(self._coroutine.close)


class Pool:
    """An executor with room for some jobs. Those that have not begun can be recalled."""

    def __init__(self, workers, room):
        self._workers, self._room = workers, room

    def submit(self, task):
        if sum(job.pool is self for job in self._workers.jobs.values()) >= self._room:
            return False
        self._workers.launch(task, self)
        return True

    def flush(self):
        pass

    def notify(self, notice):
        self._workers.notify(notice)

    def kill(self, token):
        if token in self._workers.jobs:  # else its end is on the way
            self._workers.kill(self._workers.jobs[token])

    def recall(self):
        for job in list(self._workers.jobs.values()):
            if job.pool is self and job.began_at is None:
                self._workers.end(job, tasks.Recalled())

    def workers(self):
        return {}


class Workers:
    """Every job, including those that the engine has given up and that report all the same."""

    def __init__(self, world):
        self._world = world
        self.jobs = {}  # that the host waits for, by token
        self.strays = []
        self.echoes = []  # reports that may be delivered again

    def new_job(self, task, pool):
        program = self._world.deployment.registrations[task.workflow].code.live
        return Job(task, program, pool, self._world.clock.elapsed)

    def next_alarm(self):
        """When time alone will next let a job move."""
        return math.inf

    def launch(self, task, pool):
        world, job = self._world, self.new_job(task, pool)
        world.note("dispatch", job)
        world.audit.dispatches.launched(job)
        self.jobs[job.token] = job

    def notify(self, notice):
        if (job := self.jobs.get(notice.token)) is not None:
            question = job.notify(notice)
            if isinstance(notice, tasks.Answer) and notice.entries:
                self._world.audit.dispatches.told(job, notice.entries)
            if question is not None:
                self._world.audit.dispatches.answered(job, question)

    def kill(self, job):
        self._world.note("kill", job)
        self._world.audit.dispatches.killed(job)
        job.killed = job.stale = True

    def move(self, job):
        world = self._world
        if job.killed and (job.began_at is None or world.chance.random() < 0.6):
            self.end(job, tasks.Killed(alone=world.chance.random() < 0.2))
            return
        if job.began_at is None:
            job.began_at = world.clock.elapsed
            world.audit.dispatches.began(job)
        if (ended := job.move(self._send)) is not None:
            self.end(job, ended.outcome, finished=True)
        elif job.fate is not None:
            self.end(job, job.fate)

    def end(self, job, outcome, *, finished=False):
        self._world.note("end", job, outcome)
        del self.jobs[job.token]
        job.outcome = outcome
        self._world.audit.dispatches.ended(job)
        self._send(tasks.Ended(job.token, outcome))
        self.echoes.append(tasks.Ended(job.token, outcome))
        if not finished:
            self._leave_behind(job)

    def orphan_all(self):
        for job in self.jobs.values():
            self._leave_behind(job)
        self.jobs.clear()

    def move_stray(self, job):
        """It gets the answers that it hopes for, so that it comes to a result."""
        if isinstance(job.question, tasks.ReadKey | tasks.Remember):
            job.answer = tasks.Answer(job.token, 0)
        if (ended := job.move(self._world.host.report)) is not None:
            self.strays.remove(job)
            self._world.note("late result", job)
            self._world.host.report(ended)

    def discard_all(self):
        for job in (*self.jobs.values(), *self.strays):
            job.discard()

    def _leave_behind(self, job):
        job.stale = True
        if job.acted:
            self.strays.append(job)
        else:
            job.discard()

    def _send(self, report):
        if (job := self.jobs.get(report.token)) is not None:
            self._world.audit.dispatches.reported(job, report)
        self._world.host.report(report)
