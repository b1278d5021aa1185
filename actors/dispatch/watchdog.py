"""Holds executions, and the activities inside them, to their timeouts, leases and queues."""

import itertools
from collections.abc import Callable
from functools import partial

from perdure.actors.core.clock import Timer, Timers
from perdure.actors.dispatch.admission import Admission
from perdure.actors.dispatch.execution import Execution, RunningCall
from perdure.actors.protocol import tasks
from perdure.storage.schema.values import ErrorInfo
from perdure.storage.table import u64

# A lease runs from a step's beginning. Until then its worker gets this much more, for imports.
TIME_TO_BEGIN = 60.0


class Watchdog:
    """It calls `kill` for an execution that is overdue, with what its end is to count as."""

    def __init__(
        self,
        admission: Admission,
        timers: Timers,
        kill: Callable[[Execution, tasks.Outcome], None],
    ) -> None:
        self._admission, self._timers, self._kill = admission, timers, kill
        self._starts = itertools.count()

    def launched(self, execution: Execution) -> None:
        self._renew_lease(execution, TIME_TO_BEGIN)

    def began(self, execution: Execution) -> None:
        self._renew_lease(execution)
        if execution.timeout is not None:
            outcome = _timed_out(execution.timeout)
            execution.timeout_timer = self._kill_later(execution, execution.timeout, outcome)

    def progressed(self, execution: Execution, call: str | None) -> None:
        self._renew_lease(execution)
        if call is not None:
            self._renew_call_lease(execution, call)

    def ended(self, execution: Execution) -> None:
        _cancel_timers(execution)
        for key in list(execution.calls or ()):
            self.end_call(execution, key)

    def begin_call(self, execution: Execution, begin: tasks.BeginActivity) -> bool:
        """Give an activity its place in its queue, and time it. False if the queue is full."""
        queue, space = begin.queue, execution.space
        limits = () if queue is None else self._admission.queue_limits(queue, space)
        is_reserved = bool(limits) and limits == execution.reserved
        if is_reserved and execution.reserved_for in (None, begin.key):
            execution.limits = tuple(each for each in execution.limits if each not in limits)
            execution.reserved = ()
        elif not is_reserved and all(limit in execution.limits for limit in limits):
            limits = ()  # it shares its caller's place
        elif self._admission.acquire(limits):
            self._admission.note_start(limits, u64(execution.task.token) + u64(next(self._starts)))
        else:
            return False
        if limits or begin.timeout is not None or begin.lease is not None:
            self.end_call(execution, begin.key)
            call = RunningCall(limits, begin.lease)
            execution.calls = {} if execution.calls is None else execution.calls
            execution.calls[begin.key] = call
            if begin.timeout is not None:
                overdue = tasks.CallOverdue(begin.key, _timed_out(begin.timeout))
                call.timeout_timer = self._kill_later(execution, begin.timeout, overdue)
            self._renew_call_lease(execution, begin.key)
        return True

    def end_call(self, execution: Execution, key: str) -> None:
        if execution.calls and (call := execution.calls.pop(key, None)) is not None:
            _cancel_timers(call)
            self._admission.release(call.limits, began=True)

    def _renew_lease(self, execution: Execution, extra: float = 0.0) -> None:
        if (lease := execution.lease) is not None:
            if execution.lease_timer is not None:
                execution.lease_timer.cancel()
            execution.lease_timer = self._kill_later(execution, lease + extra, _expired(lease))

    def _renew_call_lease(self, execution: Execution, key: str) -> None:
        call = (execution.calls or {}).get(key)
        if call is not None and call.lease is not None:
            if call.lease_timer is not None:
                call.lease_timer.cancel()
            overdue = tasks.CallOverdue(key, _expired(call.lease))
            call.lease_timer = self._kill_later(execution, call.lease, overdue)

    def _kill_later(self, execution: Execution, delay: float, outcome: tasks.Outcome) -> Timer:
        return self._timers.call_later(delay, partial(self._kill, execution, outcome))


def _cancel_timers(timed: Execution | RunningCall) -> None:
    for timer in filter(None, (timed.timeout_timer, timed.lease_timer)):
        timer.cancel()


def _timed_out(seconds: float) -> tasks.Raised:
    return tasks.Raised(ErrorInfo("StepTimeout", f"it ran past its timeout of {seconds:g} s"))


def _expired(lease: float) -> tasks.Lost:
    return tasks.Lost(f"its lease of {lease:g} s ran out")
