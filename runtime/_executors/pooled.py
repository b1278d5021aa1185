"""The tasks that one worker holds, and who is to blame when it dies."""

import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from perdure._executors.child import Child
from perdure._executors.durations import Paces
from perdure._executors.protocol import ExecutorHost
from perdure._executors.services import Services
from perdure._worker import wire
from perdure.actors.core import logs
from perdure.actors.protocol import tasks
from perdure.actors.protocol.code import Code

TIME_TO_STOP = 1.0  # for a cancelled async step, before its whole worker goes
TIME_TO_CLAIM = 5.0  # an idle worker that takes longer over a new task is frozen
SLOW_START = 5.0  # after this, steps are told why they wait, and another worker is tried
TIME_TO_START = 60.0
SLOW_LOAD = 10.0  # for `worker_init` and a workflow's imports
TIME_TO_EXIT = 0.5
LONG_STALL = 0.1  # far more than a busy machine takes to give a process its turn

BYSTANDER = tasks.Lost("its worker went down because of another step", counted=False)
FROZE_THE_LOOP = tasks.Lost("it blocked the event loop", counted=False, alone=True)
HELD_UP = tasks.Lost("another step blocked its event loop", counted=False, alone=True)


class Pool(NamedTuple):
    """What a worker tells the pool that it belongs to."""

    worker_ready: Callable[[], None]
    worker_not_starting: Callable[[str], None]  # why it died before it was ready, or is slow
    worker_gone: Callable[["PooledWorker"], None]


class PooledWorker:
    def __init__(self, host: ExecutorHost, paces: Paces, services: Services, pool: Pool) -> None:
        self._host, self._paces, self._services, self._pool = host, paces, services, pool
        self.child = Child(host, self._receive, self._bury)
        self.tasks: dict[int, tasks.Task] = {}  # oldest first
        self.ready = False
        self.is_late = False  # in becoming ready
        self.retired = False  # it is given nothing more, and goes once it is idle
        self.shares_loop = False  # what kind of tasks it holds
        self.takes_more = False  # all that it holds is expected to be over in no time
        self._asked_at: float | None = None  # when it was given a task, if it is silent since
        self._oldest_seen = 0  # the oldest task's token, at the last patrol
        self._levels: dict[str, int] = {}
        self._loaded: dict[str, Code] = {}
        self._doomed: set[int] = set()
        self._held_up: set[int] = set()  # doomed, but perhaps through no fault of their own
        self._killed_for: int | None = None
        self.stall: str | None = None  # why its task has not begun, if that is taking long
        self._loading = 0  # the token of a task that waits for its code to be loaded
        host.call_later(SLOW_START, self._complain_of_start)

    @property
    def in_service(self) -> bool:
        return not (self.retired or self.child.killed)

    def retire(self) -> None:
        self.retired, self.takes_more = True, False
        self.recall()
        self._go_if_idle()

    def give(self, task: tasks.Task, code: Code, *, tiny: bool, levels: dict[str, int]) -> None:
        child = self.child
        if self._loaded.get(task.workflow) is not code:
            self._loaded[task.workflow] = code
            child.orders.put(wire.Load(task.workflow, code.shipment))
            if not self._loading:
                self._loading = task.token
                self._host.call_later(SLOW_LOAD, partial(self._complain_of_load, task.token))
        if self._levels is not levels:
            self._levels = levels
            child.orders.put(wire.SetLevels(levels))
        if not self.tasks:
            self.shares_loop, self.takes_more = task.shares_loop, tiny
            self._asked_at = time.monotonic()
        self.tasks[task.token] = task
        child.issue_ticket(task.token)
        child.orders.put(task)

    def recall(self) -> None:
        for token in self.child.take_back_tickets():
            self._end(token, tasks.Recalled())

    def unstick(self, another_is_idle: bool) -> bool:
        """Give back the tasks that wait here in vain. True if that is worth another look."""
        oldest = next(iter(self.tasks.values()))
        if self.child.killed:
            return False
        silent_for = None if self._asked_at is None else time.monotonic() - self._asked_at
        if not self.ready:
            if another_is_idle:
                self.recall()
        elif silent_for is not None and silent_for > TIME_TO_CLAIM:
            self._asked_at, self.takes_more = None, False
            self.recall()
            if not self.tasks:  # else it has claimed one, and is importing its code
                self.child.kill()
        elif silent_for is not None and silent_for < LONG_STALL:
            pass
        elif self.takes_more and oldest.token == self._oldest_seen:
            self._paces.forget(oldest)
            self.takes_more = False
            self.recall()
        self._oldest_seen = oldest.token
        return self.takes_more or not self.ready or self._asked_at is not None

    def kill(self, token: int) -> None:
        self.recall()
        if token not in self.tasks:
            return
        self._doomed.add(token)
        if self.shares_loop:
            self.child.notices.put(wire.Stop(token))
            self._host.call_later(TIME_TO_STOP, partial(self._kill_for, token))
            if (suspect := self.child.blamed()) not in (0, token):
                self._host.call_later(LONG_STALL, partial(self._excuse, token, suspect))
        else:
            self._kill_for(token)

    def _complain_of_start(self) -> None:
        if not self.ready and self.in_service:
            self.is_late = True
            self.recall()
            reason = self.child.start_failure(f"is not ready after {SLOW_START:g} s")
            self._pool.worker_not_starting(reason)
            self._host.call_later(TIME_TO_START - SLOW_START, self._give_up_on_start)

    def _give_up_on_start(self) -> None:
        if not self.ready:
            self.retire()

    def _complain_of_load(self, token: int) -> None:
        """It is left to go on, since loading a large model may rightly take this long."""
        if self._loading == token and not self.child.killed:
            task = self.tasks[token]
            self.stall = (
                f"worker pid {self.child.pid} has been in worker_init or the imports of workflow "
                f"{task.workflow!r} for over {SLOW_LOAD:g} s"
            )
            logs.warning("step %r of run %r has not begun: %s", task.step, task.run_id, self.stall)

    def _excuse(self, token: int, suspect: int) -> None:
        """A step is not to blame for being late while another would not let go of the loop."""
        if token in self.tasks and self.child.blamed() == suspect:
            self._held_up.add(token)

    def _kill_for(self, token: int) -> None:
        if token in self.tasks and not self.child.killed:
            self._killed_for = token
            self.child.kill()

    def _receive(self, message: wire.FromWorker) -> None:
        self._asked_at = None
        if self._loading and getattr(message, "token", 0) == self._loading:
            self._loading, self.stall = 0, None
        if isinstance(message, tasks.Ended):
            if message.token not in self.tasks:
                raise wire.Garbage
            self._paces.learn(self.tasks.pop(message.token), message.seconds)
            self._doomed.discard(message.token)
            if message.token in self._held_up:
                self._held_up.remove(message.token)
                message = tasks.Ended(message.token, HELD_UP)
            self._host.report(message)
            if self.retired:
                self._go_if_idle()
        elif isinstance(message, wire.Ready):
            self.ready = True
            self.child.hand_back_output()
            self._pool.worker_ready()
        elif isinstance(message, wire.Exporting):
            if self.child.notice is not None:
                self.child.notice.note_exporting(message.is_under_way)
        elif isinstance(message, wire.Log | wire.Fetch):
            self._services.submit(message, self._answer_later)
        else:
            self._host.report(message)

    def _go_if_idle(self) -> None:
        if self.ready and not self.tasks:
            self.child.dismiss(TIME_TO_EXIT)
        elif not self.tasks:
            self.child.kill()

    def _answer_later(self, served: wire.Served) -> None:
        self._host.post(partial(self.child.notices.put, served))

    def _bury(self) -> None:
        self.recall()
        if not (self.ready or self.retired):
            reason = self.child.start_failure(f"{self.child.ending} before it was ready")
            self._pool.worker_not_starting(reason)
        culprit = self.child.blamed() if self.shares_loop else 0
        known = culprit if culprit in self.tasks else None
        for token in list(self.tasks):
            self._end(token, self._fate(token, known))
        self._pool.worker_gone(self)

    def _fate(self, token: int, culprit: int | None) -> tasks.Outcome:
        """`culprit` is the async step that had the event loop at the end, if one had."""
        if self._killed_for is None:
            is_guilty = culprit in (None, token)
            cause = f"its worker {self.child.ending}"
            return tasks.Lost(cause, alone=culprit is not None) if is_guilty else BYSTANDER
        if token in self._doomed and culprit in (None, token):
            return tasks.Killed(alone=self.shares_loop)
        return FROZE_THE_LOOP if token == culprit else BYSTANDER

    def _end(self, token: int, outcome: tasks.Outcome) -> None:
        del self.tasks[token]
        if token == self._loading:
            self._loading, self.stall = 0, None
        self._host.report(tasks.Ended(token, outcome))
