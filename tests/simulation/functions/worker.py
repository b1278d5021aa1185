"""A worker whose thread and event loop run only while the schedule waits for them.

So the real runner can block, use asyncio and park functions, and yet one seed decides everything.
"""

import asyncio
import contextvars
import math
import threading
import types
from collections import deque

from perdure._step.instances import Parking
from perdure._step.runner import Execution
from perdure._step.session import Session
from perdure.actors.protocol import tasks
from tests.simulation.leases import worker_name
from tests.simulation.violation import require

this_worker = contextvars.ContextVar("this_worker")

PATIENCE = 60  # real seconds, for a thread that has hung
MOST_TURNS_TO_UNWIND = 1000


class SteppedLoop(asyncio.BaseEventLoop):
    """It has the simulated time, and no I/O."""

    def __init__(self, clock):
        super().__init__()
        self.time = clock.monotonic
        self._selector = types.SimpleNamespace(select=lambda timeout: ())

    def _process_events(self, events):
        pass

    def _write_to_self(self):
        pass

    @property
    def due(self):
        if self._ready:
            return -math.inf
        return min((t.when() for t in self._scheduled if not t.cancelled()), default=math.inf)

    def turn(self):
        self.stop()
        self.run_forever()


class HeldSession(Session):
    """While it blocks for an answer, the schedule goes on."""

    def perform(self, question):
        answers = []
        self._ask(question, types.SimpleNamespace(set_result=answers.append))
        this_worker.get().hold(until=lambda: answers)
        return self._accept(answers[0])


class Worker:
    """It runs one task, and then those that resume the function which that has left parked."""

    def __init__(self, clock, chance, new_witness):
        self._chance, self._clock = chance, clock
        self.witness = new_witness(self)
        self.is_dead = False
        self.job = self.session = None
        self.reports = deque()  # that are still on their way
        self.parking = Parking()
        self._loop = SteppedLoop(clock)
        self._loop.set_exception_handler(self._loop_failed)
        self._task = self._plain = None
        self._pauses, self._turns = [], 0
        self._until = None  # what its thread is held for, in the middle of some code
        self._go, self._stopped = threading.Lock(), threading.Lock()
        self._go.acquire()
        self._stopped.acquire()
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()

    # For the schedule.

    def begin(self, job, program):
        execution = Execution(job.task, worker_name(job.task), self.reports.append, self.parking)
        self.job = job
        self.session = execution.session = HeldSession(job.task, self.reports.append)

        self.session.holds_up_others = self._chance.random() < 0.3

        async def run():
            this_worker.set(self)
            self.reports.append(await execution.run_async(lambda workflow: program))

        def never_began(task):
            if task.cancelled():
                self.reports.append(tasks.Ended(job.token, tasks.Killed()))

        if job.task.is_async:
            self._task = self._loop.create_task(run(), context=contextvars.Context())
            self._task.add_done_callback(never_began)
        else:
            self._plain = lambda: self.reports.append(execution.run(lambda workflow: program))

    @property
    def due(self):
        """The time from which it can run."""
        if self._until is not None:
            return -math.inf if self._until() else math.inf
        return -math.inf if self._plain or self._pauses else self._loop.due

    def run(self):
        is_idle = self._loop.due > self._clock.elapsed
        if self._pauses and (is_idle or self._chance.random() < 0.3):
            pause = self._pauses.pop(self._chance.randrange(len(self._pauses)))
            if not pause.done():
                pause.set_result(None)
        self._turns = self._chance.choice([1, 2, 5, 50, 50, 50])
        self._let_run()

    def cancel(self):
        if not self.session.cancelled and self._task is not None:
            self._task.cancel()
        self.session.cancelled = True

    def drop_parked(self):
        self.parking.close()
        self._turns = MOST_TURNS_TO_UNWIND
        self._let_run()

    def die(self):
        """Its code is unwound, but nothing that it does counts."""
        self.is_dead = True
        self.session.cut_short(tasks.Killed())
        self.session.end()
        self._let_run()

    def _let_run(self):
        self._go.release()
        require(self._stopped.acquire(timeout=PATIENCE), "G6", "{} hangs", self.job)

    # On its own threads.

    async def pause(self, blocks, for_ever=False):
        """Take some time, as I/O would."""
        if blocks:
            self.hold(until=lambda: not for_ever)
        elif not self.is_dead:
            pause = self._loop.create_future()
            self._pauses += [] if for_ever else [pause]
            await pause

    def hold(self, until):
        if not (self.is_dead or self.session.over):
            self._until = until
            self._stopped.release()
            self._go.acquire()
            self._until = None

    def _serve(self):
        this_worker.set(self)
        self._go.acquire()
        while not self.is_dead:
            plain, self._plain = self._plain, None
            if plain is not None:
                plain()
            self._turn_loop(self._turns)
            if not self.is_dead:
                self._stopped.release()
                self._go.acquire()
        self.parking.close()
        while left := asyncio.all_tasks(self._loop):
            for task in left:
                task.cancel()
            self._turn_loop(MOST_TURNS_TO_UNWIND)
        self._loop.close()
        self._stopped.release()

    def _turn_loop(self, turns):
        for _ in range(turns):
            if self._loop.due > self._clock.elapsed:
                return
            self._loop.turn()

    def _loop_failed(self, loop, context):
        if "handle" in context:  # and not a branch that the program has left behind
            self.witness.fail("step", f"a callback raised {context.get('exception')!r}")
