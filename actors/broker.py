"""Stands between the actors and the executors, and keeps the time for running steps."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from itertools import starmap
from typing import TYPE_CHECKING

from perdure.actors import tasks
from perdure.actors.actor import Mailbox
from perdure.actors.clock import Timer
from perdure.actors.execution import INTERRUPTED, Execution, Executor, Lane, Reported
from perdure.actors.fences import Revoke
from perdure.storage.values import ErrorInfo, storable

if TYPE_CHECKING:
    from perdure.actors.engine import Engine

# A lease runs from a step's beginning. Until then its worker gets this much more, for imports.
TIME_TO_BEGIN = 60.0
LOWEST = float("-inf")


class Broker:
    def __init__(self, engine: "Engine", executors: Mapping[str, Executor]) -> None:
        self._engine = engine
        self._admission = engine.admission
        self.executors = executors
        self.reports: deque[tasks.Report] = deque()  # any thread may append
        self.live: dict[int, Execution] = {}  # launched and not yet ended, by token
        self.uncommitted: list[Execution] = []
        # The lanes in which a step has ended or become ready since the last commit.
        self._best_uncommitted: dict[Lane, float] = {}

    def offer(self, execution: Execution) -> None:
        """Have a step run, once the events that made it ready have committed."""
        execution.owner.executions[execution.node] = execution
        self.uncommitted.append(execution)
        if execution.priority > self._best_uncommitted.get(lane := execution.lane, LOWEST):
            self._best_uncommitted[lane] = execution.priority

    def has_enough_to_do(self) -> bool:
        """Whether each lane that the next commit concerns has committed steps to go first."""
        lanes = self._best_uncommitted.items()
        return bool(lanes) and all(starmap(self._admission.has_step_ahead, lanes))

    def delays(self, owner: Mailbox) -> dict[int, str]:
        """By node, the reason that an executor gives for taking no step at all."""
        return {
            execution.node: storable(reason)
            for execution in owner.executions.values()
            if execution.began_at is None
            and (reason := getattr(self.executors[execution.executor], "delay", None))
        }

    def count_waiting(self) -> int:
        offered = sum(len(mailbox.executions) for mailbox in self._engine.runs.mailboxes.values())
        return max(offered - len(self.live), 0)

    def admit_committed(self) -> None:
        for execution in self.uncommitted:
            self._admission.add(execution)
        self.uncommitted.clear()
        self._best_uncommitted.clear()

    def withdraw(self, owner: Mailbox) -> None:
        """Take back every step of `owner` that has not begun."""
        queued_in_workers = False
        for execution in list(owner.executions.values()):
            execution.wanted = False
            if not execution.launched:
                del owner.executions[execution.node]
            elif execution.began_at is None:
                queued_in_workers = True
        if queued_in_workers:
            self.recall()

    def recall(self) -> None:
        for executor in self.executors.values():
            executor.recall()

    def fence_off(self, executions: Iterable[Execution], *, kill: bool) -> None:
        """Make sure that these steps write nothing more, and tell them or end them."""
        for execution in list(executions):
            token = execution.task.token
            if token in self.live:
                self._engine.tell(self._engine.fences, Revoke(execution, token))
                if kill:
                    self._kill(execution, INTERRUPTED)
                else:
                    self.notify(execution, tasks.Cancelled(token))

    def notify(self, execution: Execution, notice: tasks.Notice) -> None:
        if notice.token in self.live:
            self.executors[execution.executor].notify(notice)

    def answer(self, execution: Execution, asked: tasks.Asked, value: object) -> None:
        """Answer a step's request, once what that request changed has committed."""
        answer = tasks.Answer(asked.token, asked.request, value)
        self._engine.commits.afterwards(partial(self.notify, execution, answer))

    def refuse(self, execution: Execution, asked: tasks.Asked) -> None:
        self.notify(execution, tasks.Answer(asked.token, asked.request, refused=True))

    def launch(self, execution: Execution, token: int) -> bool:
        if self._engine.commits.refusal is not None and execution.owner is not self._engine.purges:
            return False  # what room there is must go to making more
        execution.task.token = token
        if not self.executors[execution.executor].submit(execution.task):
            return False
        execution.launched = True
        self.live[token] = execution
        if execution.lease is not None:
            self._renew_lease(execution, execution.lease + TIME_TO_BEGIN)
        return True

    def receive_reports(self) -> None:
        tell, fences = self._engine.tell, self._engine.fences
        begun = []
        for _ in range(len(self.reports)):
            report = self.reports.popleft()
            execution = self.live.get(report.token)
            if execution is None:
                continue
            if isinstance(report, tasks.Ended):
                self._end(execution, report)
            elif isinstance(report, tasks.Began):
                if execution.began_at is None:
                    self._begin(execution, report)
                    begun.append(Reported(execution, report))
            else:
                if isinstance(report, tasks.Progressed) and execution.lease is not None:
                    self._renew_lease(execution, execution.lease)
                tell(fences, Reported(execution, report))
        for reported in begun:
            if reported.report.token in self.live:  # else its outcome brings the news
                tell(fences, reported)

    def _begin(self, execution: Execution, began: tasks.Began) -> None:
        execution.began_at = self._engine.clock.now()
        execution.worker = storable(began.worker)
        if execution.limits:
            self._admission.note_start(execution)
        if execution.lease is not None:
            self._renew_lease(execution, execution.lease)
        if execution.timeout is not None:
            error = ErrorInfo("StepTimeout", f"it ran past its timeout of {execution.timeout:g} s")
            execution.timeout_timer = self._kill_later(
                execution, execution.timeout, tasks.Raised(error)
            )

    def _end(self, execution: Execution, ended: tasks.Ended) -> None:
        del self.live[ended.token]
        self._best_uncommitted.setdefault(execution.lane, LOWEST)
        if execution.timeout_timer is not None:
            execution.timeout_timer.cancel()
        if execution.lease_timer is not None:
            execution.lease_timer.cancel()
        if execution.limits:
            self._admission.release(execution)
        outcome = ended.outcome
        if isinstance(outcome, tasks.Recalled) and execution.wanted and not execution.killed_as:
            execution.launched = False
            self._engine.tell(self._engine.fences, Revoke(execution, ended.token))
            self._admission.add(execution)
            return
        execution.refused_to_stop = isinstance(outcome, tasks.Killed) and outcome.alone
        if isinstance(outcome, tasks.Lost) and not outcome.counted:
            pass  # even if it was late, another step had frozen its event loop
        elif execution.killed_as or isinstance(outcome, tasks.Killed | tasks.Recalled):
            ended = tasks.Ended(ended.token, execution.killed_as or INTERRUPTED)
        self._engine.tell(self._engine.fences, Reported(execution, ended))

    def _renew_lease(self, execution: Execution, seconds: float) -> None:
        if execution.lease_timer is not None:
            execution.lease_timer.cancel()
        loss = tasks.Lost(f"its lease of {execution.lease:g} s ran out")
        execution.lease_timer = self._kill_later(execution, seconds, loss)

    def _kill_later(self, execution: Execution, delay: float, outcome: tasks.Outcome) -> Timer:
        kill: Callable[[], None] = partial(self._kill, execution, outcome)
        return self._engine.timers.call_later(delay, kill)

    def _kill(self, execution: Execution, outcome: tasks.Outcome) -> None:
        if execution.killed_as is None:
            execution.killed_as = outcome
            self.executors[execution.executor].kill(execution.task.token)
