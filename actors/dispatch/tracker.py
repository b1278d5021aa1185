"""Tracks every task from its offer to its outcome."""

import itertools
from collections import deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from itertools import starmap
from types import MappingProxyType, MethodType

from perdure.actors.core.actor import ActorRef
from perdure.actors.core.clock import Clock, Timers
from perdure.actors.core.unit_of_work import UnitOfWork
from perdure.actors.dispatch.admission import Admission
from perdure.actors.dispatch.execution import (
    INTERRUPTED,
    Execution,
    Lane,
    Reported,
    Reports,
    Revoke,
    Window,
    Windows,
)
from perdure.actors.dispatch.key_queues import KeyQueues
from perdure.actors.dispatch.parked import ParkedFunctions
from perdure.actors.dispatch.watchdog import Watchdog
from perdure.actors.protocol import tasks
from perdure.actors.protocol.executor import Executor
from perdure.storage.schema.values import storable
from perdure.storage.table import u64

TIME_TO_DIE = 3.0  # how long closing waits for killed steps
MOST_LOADED = 8_000  # runs with executions; beyond that, those that wait go to the backlog
MOST_FINISHING = 2_500  # more, which stay loaded between their steps
ORDINARY_OUTCOMES = {tasks.Returned, tasks.Yielded}
LOWEST = float("-inf")
NO_EXECUTIONS: Mapping[int, Execution] = MappingProxyType({})


class TaskTracker:
    """Holds every `Execution`, and is the only part that talks to the executors.

    Executions outlive a crash of the actor that owns them, so that they can be killed.
    """

    def __init__(
        self,
        executors: Mapping[str, Executor],
        reports: deque[tasks.Report],
        admission: Admission,
        fences: ActorRef,
        work: UnitOfWork,
        clock: Clock,
        timers: Timers,
    ) -> None:
        self._executors, self._reports, self._admission = executors, reports, admission
        self._fences, self._work, self._clock, self._timers = fences, work, clock, timers
        self._by_owner: dict[ActorRef, dict[int, Execution]] = {}  # and then by node
        self._live: dict[int, Execution] = {}  # launched and not yet ended, by token
        # The lanes in which a step has ended or become ready since the last commit.
        self._best_uncommitted: dict[Lane, float] = {}
        self._offers_uncommitted = self._outcomes_held = 0
        self.watchdog = Watchdog(admission, timers, self._kill)
        self.parked = ParkedFunctions(executors)
        self.key_queues = KeyQueues(admission, timers)
        self.windows: dict[ActorRef, Windows] = {}
        self.next_order, self._admit = admission.next_order, admission.add
        self.is_crowded = False  # as of the last offer
        self.has_unflushed = False  # an executor was given a task or a notice since `flush`
        self.is_closing = self._is_out_of_patience = False

    # For the actors that own executions.

    def offer(self, execution: Execution, now: float, *, is_committed: bool = False) -> None:
        """Have a step run, once the events that made it ready have committed."""
        if (owned := self._by_owner.get(execution.owner)) is None:
            owned = self._by_owner[execution.owner] = {}
        owned[execution.node] = execution
        self.is_crowded = len(self._by_owner) > MOST_LOADED
        if not execution.order:
            execution.order = self._admission.next_order(now)
        if is_committed:
            self._admission.add(execution)
            self._best_uncommitted.setdefault(execution.lane, LOWEST)
            return
        self._offers_uncommitted += 1
        self._work.after_commit(MethodType(self._admit, execution))  # a `partial` is three objects
        if execution.priority > self._best_uncommitted.get(lane := execution.lane, LOWEST):
            self._best_uncommitted[lane] = execution.priority

    def owned_by(self, owner: ActorRef) -> Mapping[int, Execution]:
        """An actor's executions, by node, as they are now."""
        return self._by_owner.get(owner, NO_EXECUTIONS)

    def report_again(self, execution: Execution, ended: tasks.Ended) -> None:
        """Give an outcome to its owner once more, in the next turn."""

        def tell() -> None:
            self._outcomes_held -= 1
            execution.owner.tell(Reported(execution, ended))

        self._outcomes_held += 1
        self._timers.call_later(0.0, tell)

    def release(self, execution: Execution) -> None:
        """Forget an execution, so that its node can have another."""
        owned = self._by_owner[execution.owner]
        del owned[execution.node]
        if not owned:
            del self._by_owner[execution.owner]

    def withdraw(self, owner: ActorRef) -> None:
        """Take back every step of `owner` that has not begun."""
        self.windows.pop(owner, None)
        self.take_back(*self.owned_by(owner).values())

    def take_back(self, *executions: Execution) -> None:
        """Take back those of `executions` that have not begun."""
        queued_in_workers = False
        for execution in executions:
            self._admission.withdraw(execution)
            self._leave_window(execution)
            if not execution.launched:
                self.release(execution)
            elif execution.began_at is None:
                queued_in_workers = True
        if queued_in_workers:
            self.recall()

    def disown(self, owner: ActorRef) -> None:
        """Forget the executions of an actor that is gone for good."""
        self.withdraw(owner)
        self._by_owner.pop(owner, None)

    def fence_off(self, executions: Iterable[Execution], *, kill: bool) -> None:
        """Make sure that these steps write nothing more, and tell them or end them."""
        for execution in list(executions):
            token = execution.task.token
            if token in self._live:
                self._fences.tell(Revoke(execution, token))
                if kill:
                    self._kill(execution, INTERRUPTED)
                else:
                    self.notify(execution, tasks.Cancelled(token))

    def notify(self, execution: Execution, notice: tasks.Notice) -> None:
        if notice.token in self._live:
            self._executors[execution.executor].notify(notice)
            self.has_unflushed = True

    def answer(self, execution: Execution, answer: tasks.Answer) -> None:
        """Answer a step, once what its request changed has committed."""
        self._work.after_prompt_commit(partial(self.notify, execution, answer))

    def refuse(self, execution: Execution, asked: tasks.Asked) -> None:
        self.notify(execution, tasks.Answer(asked.token, asked.request, refused=True))

    @property
    def is_overcrowded(self) -> bool:
        """Whether even runs that have begun must go to the backlog, as with very many accounts."""
        return len(self._by_owner) > MOST_LOADED + MOST_FINISHING

    def must_all_wait(self, owner: ActorRef) -> bool:
        """Whether an actor has executions, and none of them has gone or is about to."""
        executions = self.owned_by(owner).values()
        others = max(self._offers_uncommitted - len(executions), 0)
        return bool(executions) and all(
            not (each.launched or each.has_turn) and self._admission.must_wait(each, others)
            for each in executions
        )

    def is_live(self, execution: Execution) -> bool:
        return execution.task.token in self._live

    def takes_new_work(self, account: str | None) -> bool:
        return not (self.is_closing or self._admission.is_gated(account))

    # For those who look on.

    def live(self) -> Collection[Execution]:
        """The executions that an executor holds."""
        return self._live.values()

    def executions(self) -> Iterator[Execution]:
        """All that actors own."""
        return itertools.chain.from_iterable(map(dict.values, self._by_owner.values()))

    def count_waiting(self) -> int:
        deferred = sum(len(window.deferred) for window in self.every_window())
        return max(sum(map(len, self._by_owner.values())) - len(self._live), 0) + deferred

    def every_window(self) -> Iterator[Window]:
        return (window for each in self.windows.values() for window in each.by_needs.values())

    def delays(self, owner: ActorRef) -> dict[int, str]:
        """By node, the reason that an executor gives for taking no step at all."""
        return {
            execution.node: storable(reason)
            for execution in self.owned_by(owner).values()
            if execution.began_at is None
            and (reason := getattr(self._executors[execution.executor], "delay", None))
        }

    def executors_are_fed(self) -> bool:
        """True if every affected executor still has committed work queued, so a commit can wait."""
        lanes = self._best_uncommitted.items()
        return bool(lanes) and all(starmap(self._admission.has_step_ahead, lanes))

    # For the supervisor, as its `CrashWatcher`.

    def actor_discarded(self, ref: ActorRef) -> None:
        self.withdraw(ref)
        if isinstance(ref.name, int):
            self.parked.drop(ref.name)  # it may know of changes that the crash has lost
        for execution in self.owned_by(ref).values():
            execution.may_have_gap = True
        self.fence_off(self.owned_by(ref).values(), kill=True)

    def message_lost(self, ref: ActorRef, message: object) -> bool:
        """A step that has ended runs again if a crash lost its outcome, or output before it."""
        if isinstance(message, Reports):
            for reported in message.each:
                self.message_lost(ref, reported)
            return True
        if not isinstance(message, Reported):
            return False
        execution, token = message.execution, message.report.token
        is_owned = self.owned_by(execution.owner).get(execution.node) is execution
        if is_owned and token not in self._live:
            if ref is execution.owner:  # it is rebuilt as if the step had never been there
                self.release(execution)
            else:
                execution.owner.tell(Reported(execution, tasks.Ended(token, INTERRUPTED)))
        return True

    # For the fence actor and the engine's turn.

    def launch(self, execution: Execution, token: int) -> bool:
        """Hand a task to its executor. False if that has no room."""
        execution.task.token = token
        if not self._executors[execution.executor].submit(execution.task):
            return False
        execution.launched = self.has_unflushed = True
        self._live[token] = execution
        if execution.needs is not None:
            self._leave_window(execution)
        if execution.lease is not None:
            self.watchdog.launched(execution)
        return True

    def flush(self) -> None:
        self.has_unflushed = False
        for executor in self._executors.values():
            executor.flush()

    def recall(self) -> None:
        """Take back from the executors every task that has not begun."""
        for executor in self._executors.values():
            executor.recall()

    def note_commit(self) -> None:
        self._best_uncommitted.clear()
        self._offers_uncommitted = 0

    def begin_closing(self, timeout: float) -> None:
        """Take back what has not begun, and kill what still runs after `timeout`."""

        def kill() -> None:
            self.fence_off(self.live(), kill=True)
            self._timers.call_later(TIME_TO_DIE, lose_patience)

        def lose_patience() -> None:
            self._is_out_of_patience = True

        self.is_closing = True
        self.recall()
        self._timers.call_later(timeout, kill)

    @property
    def has_closed(self) -> bool:
        return self.is_closing and (
            self._is_out_of_patience or not (self._live or self._outcomes_held)
        )

    def receive_reports(self) -> None:
        """Take in what the executors have reported, and pass it on to the fence actor."""
        reports, live = self._reports, self._live
        passed: list[Reported] = []
        begun: dict[int, tasks.Began] = {}
        for _ in range(len(reports)):
            report = reports.popleft()
            if (execution := live.get(report.token)) is None:
                continue
            if type(report) is tasks.Ended:
                if execution.began_at is not None:
                    begun.pop(report.token, None)  # its outcome brings that news too
                elif report.worker is not None:
                    self._begin(execution, report.worker)
                if (ended := self._end(execution, report)) is not None:
                    passed.append(Reported(execution, ended))
            elif type(report) is tasks.Began:
                if execution.began_at is None:
                    self._begin(execution, report.worker)
                    begun[report.token] = report
            else:
                if type(report) is tasks.Progressed:
                    self.watchdog.progressed(execution, report.call)
                passed.append(Reported(execution, report))
        for token, began in begun.items():
            passed.append(Reported(live[token], began))
        if passed:
            self._fences.tell(Reports(passed))

    def _leave_window(self, execution: Execution) -> None:
        if execution.needs is not None and execution.owner in self.windows:
            self.windows[execution.owner].due[execution.needs] = None

    def _begin(self, execution: Execution, worker: str) -> None:
        execution.began_at = self._clock.now()
        execution.worker = storable(worker)
        if execution.limits:
            self._admission.note_start(execution.limits, u64(execution.task.token))
            self.key_queues.begin_reserved(execution)
        if execution.lease is not None or execution.timeout is not None:
            self.watchdog.began(execution)

    def _end(self, execution: Execution, ended: tasks.Ended) -> tasks.Ended | None:
        """The result is what its owner is to be told, if anything."""
        del self._live[ended.token]
        self._best_uncommitted.setdefault(execution.lane, LOWEST)
        if execution.limits:
            self._admission.release(execution.limits, began=execution.began_at is not None)
        if execution.timeout_timer or execution.lease_timer or execution.calls:
            self.watchdog.ended(execution)
        outcome = ended.outcome
        if type(outcome) in ORDINARY_OUTCOMES and execution.killed_as is None:
            return ended
        if isinstance(outcome, tasks.Suspended) and outcome.parked:
            self.parked.add(execution, outcome.seen)
        if isinstance(outcome, tasks.Recalled) and execution.wanted and not execution.killed_as:
            execution.launched = False
            self._fences.tell(Revoke(execution, ended.token))
            self._admission.add(execution)
            return None
        execution.refused_to_stop = isinstance(outcome, tasks.Killed) and outcome.alone
        if isinstance(outcome, tasks.Lost) and not outcome.counted:
            pass  # even if it was late, another step had frozen its event loop
        elif execution.killed_as or isinstance(outcome, tasks.Killed | tasks.Recalled):
            ended = tasks.Ended(ended.token, execution.killed_as or INTERRUPTED)
        return ended

    def _kill(self, execution: Execution, outcome: tasks.Outcome) -> None:
        if execution.killed_as is None:
            execution.killed_as = outcome
            self._executors[execution.executor].kill(execution.task.token)
            self.has_unflushed = True
