"""A worker process in a pool: noticing that it has stalled, and whose fault its death is."""

import time
from collections.abc import Callable
from functools import partial

from perdure._executors.exits import ExitDeadline
from perdure._executors.local.launch import Launch
from perdure._executors.local.process import WorkerProcess
from perdure._executors.worker import Worker, WorkerContext
from perdure._os.framing import ProtocolError
from perdure._worker import wire
from perdure.actors.core import logs
from perdure.actors.protocol import tasks

TIME_TO_STOP = 1.0  # for a cancelled async step, before its whole worker goes
TIME_TO_CLAIM = 5.0  # an idle worker that takes longer over a new task is frozen
SLOW_START = 5.0  # after this, steps are told why they wait, and another worker is tried
TIME_TO_START = 60.0
SLOW_LOAD = 10.0  # for `worker_init` and a workflow's imports
TIME_TO_EXIT = 0.5
CHECK_EXIT_EVERY = 0.05
LONG_STALL = 0.1  # far more than a busy machine takes to give a process its turn

BYSTANDER = tasks.Lost("its worker went down because of another step", counted=False)
FROZE_THE_LOOP = tasks.Lost("it blocked the event loop", counted=False, alone=True)
HELD_UP = tasks.Lost("another step blocked its event loop", counted=False, alone=True)


class LocalWorker(Worker):
    """A worker that is a child process. It may be given tasks while it is still starting.

    It calls `watch_for_stalls` when it wants its pool to begin calling `check_stall`.
    """

    def __init__(
        self, context: WorkerContext, launch: Launch, watch_for_stalls: Callable[[], None]
    ) -> None:
        super().__init__(context)
        self._watch_for_stalls = watch_for_stalls
        self._process = process = WorkerProcess(
            self._host, launch, self._receive, self._leave_service, self._on_exit
        )
        self.orders, self.notices = process.orders, process.notices
        self.name = self.process_name = f"pid {process.pid}"
        self.in_service = True
        self.is_ready = False
        self.is_late = False  # in becoming ready
        self.slow_load: str | None = None  # why its task has not begun, if that is taking long
        self._is_retired = False  # it is given nothing more, and goes once it is idle
        self._silent_since: float | None = None  # when it was given a task, if it has not spoken
        self._oldest_seen = 0  # the oldest task's token, at the last check for a stall
        self._expects_short = False  # as the process was last told
        self._last_begun = 0  # the token in the latest `Began`
        self._loading = 0  # the token of a task that waits for its code to be loaded
        self._stopping: set[int] = set()  # the tasks that `kill` was called for
        self._held_up: set[int] = set()  # those of them that another step kept from the loop
        self._was_killed_for_task = False
        self._host.call_later(SLOW_START, self._report_slow_start)

    def flush(self) -> None:
        self._process.flush()

    def kill(self, token: int) -> None:
        self.recall()
        if token not in self.tasks:
            return
        self._stopping.add(token)
        if self.shares_loop:
            self.notices.put(wire.Stop(token))
            self._host.call_later(TIME_TO_STOP, partial(self._kill_for, token))
            if (suspect := self._process.active_task()) not in (0, token):
                self._host.call_later(LONG_STALL, partial(self._check_held_up, token, suspect))
        else:
            self._kill_for(token)

    def recall(self) -> None:
        self._look_for_begun()
        for token in self._process.take_back_tickets():
            self._end_unreported(token, tasks.Recalled())

    def renew(self) -> None:
        self._is_retired = True
        self._leave_service()
        self.recall()
        if not self.tasks:
            self.dismiss()

    def dismiss(self) -> None:
        if self.tasks or not self.is_ready:
            self._process.kill()
        elif self.exit_deadline is None and not self._process.is_killed:
            self.exit_deadline = ExitDeadline(TIME_TO_EXIT)
            self.orders.close()
            self._enforce(self.exit_deadline)

    def poll(self) -> bool:
        return self._process.poll()

    def close(self) -> None:
        self._process.close()

    def check_stall(self, another_is_idle: bool) -> bool:
        """Give back the tasks that wait here in vain. True if that is worth another check."""
        oldest = next(iter(self.tasks.values()))
        if self._process.is_killed:
            return False
        self._look_for_begun()
        silence = None if self._silent_since is None else time.monotonic() - self._silent_since
        if not self.is_ready:
            if another_is_idle:
                self.recall()
        elif silence is not None and silence > TIME_TO_CLAIM:
            self._silent_since, self.is_batching = None, False
            self.recall()
            if not self.tasks:  # else it has claimed one, and is importing its code
                self._process.kill()
        elif silence is not None and silence < LONG_STALL:
            pass
        elif self.is_batching and oldest.token == self._oldest_seen:
            self._context.durations.forget(oldest)
            self.is_batching = False
            self.recall()
        self._oldest_seen = oldest.token
        if self.is_batching or not self.is_ready or self._silent_since is not None:
            return True
        # The process may yet hold back the `Began` of a task that it has claimed.
        return not self.shares_loop and next(reversed(self.tasks), 0) not in (0, self._last_begun)

    def _send_task(self, task: tasks.Task, is_short: bool, is_new_code: bool) -> None:
        if is_new_code and not self._loading:
            self._loading = task.token
            self._host.call_later(SLOW_LOAD, partial(self._report_slow_load, task.token))
        if not self.tasks:
            self._silent_since = time.monotonic()
            self._watch_for_stalls()
        if is_short is not self._expects_short:
            self._expects_short = is_short
            self.orders.put(wire.ExpectShort(is_short))
        self.orders.put(task)
        self._process.unissued_tickets += task.token.to_bytes(wire.TICKET_SIZE)

    def _receive(self, message: wire.FromWorker) -> None:
        self._silent_since = None
        if self._loading and getattr(message, "token", 0) == self._loading:
            self._loading, self.slow_load = 0, None
        if type(message) is tasks.Ended:
            if (token := message.token) not in self.tasks:
                raise ProtocolError("it speaks of a task that it does not hold")
            if token in self._stopping:
                self._stopping.remove(token)
                if token in self._held_up:
                    self._held_up.remove(token)
                    message = tasks.Ended(token, HELD_UP)
            self._end(message)
            if self._is_retired and not self.tasks:
                self.dismiss()
        elif type(message) is tasks.Began:
            if message.token != self._last_begun:
                self._last_begun = message.token
                self._host.report(message)
        elif isinstance(message, wire.Ready):
            self.is_ready = True
            self._process.return_early_output()
            self._context.on_ready()
        else:
            self._relay(message)

    def _look_for_begun(self) -> None:
        """Report the start of a step that was to be short, and has not spoken since."""
        if (token := self._process.begun_task()) in self.tasks:
            self._receive(tasks.Began(token, self.process_name))

    def _leave_service(self) -> None:
        self.in_service = self.is_batching = False

    def _report_slow_start(self) -> None:
        if not self.is_ready and self.in_service:
            self.is_late = True
            self.recall()
            reason = self._process.start_failure(f"is not ready after {SLOW_START:g} s")
            self._context.on_start_failure(reason)
            self._host.call_later(TIME_TO_START - SLOW_START, self._give_up_on_start)

    def _give_up_on_start(self) -> None:
        if not self.is_ready:
            self.renew()

    def _report_slow_load(self, token: int) -> None:
        """It is left to go on, since loading a large model may rightly take this long."""
        if self._loading == token and not self._process.is_killed:
            task = self.tasks[token]
            self.slow_load = reason = (
                f"worker {self.name} has been in worker_init or the imports of workflow "
                f"{task.workflow!r} for over {SLOW_LOAD:g} s"
            )
            logs.warning("step %r of run %r has not begun: %s", task.step, task.run_id, reason)

    def _check_held_up(self, token: int, suspect: int) -> None:
        """A step is not at fault for being late while another would not let go of the loop."""
        if token in self.tasks and self._process.active_task() == suspect:
            self._held_up.add(token)

    def _kill_for(self, token: int) -> None:
        if token in self.tasks and not self._process.is_killed:
            self._was_killed_for_task = True
            self._process.kill()

    def _enforce(self, deadline: ExitDeadline) -> None:
        if self._process.is_killed or deadline.has_passed():
            self._process.kill()
        else:
            self._host.call_later(CHECK_EXIT_EVERY, partial(self._enforce, deadline))

    def _on_exit(self) -> None:
        self.recall()
        if not (self.is_ready or self._is_retired):
            what = f"{self._process.ending} before it was ready"
            self._context.on_start_failure(self._process.start_failure(what))
        active = self._process.active_task() if self.shares_loop else 0
        culprit = active if active in self.tasks else None
        for token in list(self.tasks):
            self._end_unreported(token, self._outcome_at_exit(token, culprit))
        self._context.on_gone(self)

    def _outcome_at_exit(self, token: int, culprit: int | None) -> tasks.Outcome:
        """`culprit` is the async step that had the event loop at the end, if one had."""
        is_suspect = culprit in (None, token)
        if not self._was_killed_for_task:
            cause = f"its worker {self._process.ending}"
            return tasks.Lost(cause, alone=culprit is not None) if is_suspect else BYSTANDER
        if token in self._stopping and is_suspect:
            return tasks.Killed(alone=self.shares_loop)
        return FROZE_THE_LOOP if token == culprit else BYSTANDER

    def _end_unreported(self, token: int, outcome: tasks.Outcome) -> None:
        """End a task that the process will say no more about."""
        if token == self._loading:
            self._loading, self.slow_load = 0, None
        self._end(tasks.Ended(token, outcome))
