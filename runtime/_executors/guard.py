"""Wraps an executor, so that an exception from it stops neither the engine nor other executors.

What an executor raises is logged, and holds up its steps for a backoff, with that as their reason.
A call that a running step depends on is made again after the backoff.
"""

import math
import time
from collections.abc import Callable, Mapping
from functools import partial
from types import NoneType
from typing import Any

import msgspec
from msgspec.msgpack import Decoder

from perdure._base.values import describe
from perdure._executors.outage import Outage
from perdure._executors.protocol import ExecutorHost, TaskExecutor
from perdure.actors.core import logs
from perdure.actors.core.clock import Timer
from perdure.actors.protocol import tasks
from perdure.storage.schema.values import storable

TIME_TO_KILL = 1.0  # for more tries after `kill` has raised; then the task is only fenced off
LOG_AGAIN_AFTER = 300.0  # a fault that was absent for this long is logged anew

Action = Callable[[], object]

_decoder: Decoder[tasks.Report] = Decoder(tasks.Report)


class GuardedExecutors:
    """A system's executors, each behind a guard. Names that share an executor share its guard."""

    def __init__(self, executors: Mapping[str, TaskExecutor]) -> None:
        self._guards = {id(each): GuardedExecutor(name, each) for name, each in executors.items()}
        self.by_name = {name: self._guards[id(each)] for name, each in executors.items()}

    def open(self, host: ExecutorHost) -> None:
        for guard in self._guards.values():
            guard.open(host)

    def close(self) -> None:
        for guard in reversed(self._guards.values()):
            guard.close()


class GuardedExecutor:
    """A `TaskExecutor` that never raises. To the one inside it, it is the `ExecutorHost`."""

    def __init__(self, name: str, inner: TaskExecutor) -> None:
        self._name, self._inner = name.lstrip("\0"), inner
        # Perdure's own executors pass on only messages that they have decoded or made, and
        # have nothing to flush until they are given a task; until then, `flush` is a no-op.
        self._is_foreign = type(inner).__module__.partition(".")[0] != "perdure"
        self._is_open = False
        self.flush: Callable[[], None] = self._flush if self._is_foreign else NoneType
        self._held: set[int] = set()  # the tokens of the tasks that have not ended
        self._retries: list[Action] = []  # calls to make again
        self._watched: dict[int, tuple[int, Action]] = {}
        self._last_seen: dict[tuple[str, type], float] = {}
        self._is_recovering = False  # it has accepted a task since its last fault

    # The executor, as the engine sees it.

    @property
    def delay(self) -> str | None:
        if not self._is_open or self._outage.reason is not None:
            return self._outage.reason
        try:
            reason = getattr(self._inner, "delay", None)
            return storable(str(reason)) if reason else None
        except BaseException as error:
            return self._log("delay", error)

    def open(self, host: ExecutorHost) -> None:
        self._host, self.lock, self.code = host, host.lock, host.code
        self._outage = Outage(host, self._retry)
        self._open()

    def submit(self, task: tasks.Task) -> bool:
        if self._outage.is_backing_off or not (self._is_open or self._open()):
            return False
        token, self.flush = task.token, self._flush
        self._held.add(token)  # first, as it may report before it returns
        try:
            accepted = bool(self._inner.submit(task))
        except BaseException as error:
            self._held.discard(token)
            self._fail("submit", error)
            self._attempt("kill", lambda: self._inner.kill(token))  # it may have kept the task
            return False
        if not accepted:
            self._held.discard(token)
        if self._outage.reason is not None and not self._outage.is_backing_off:
            self._outage.reason, self._is_recovering = None, accepted
        return accepted

    def _flush(self) -> None:
        try:
            if self._is_open:
                self._inner.flush()
        except BaseException as error:
            self._fail("flush", error)
        if self._is_recovering:
            self._is_recovering = False
            self._outage.end()

    def notify(self, notice: tasks.Notice) -> None:
        if notice.token in self._held:
            try:
                self._inner.notify(notice)
            except BaseException as error:
                self._fail("notify", error)
                self._retries.append(partial(self.notify, notice))
        elif self._is_open and type(notice) is tasks.Cancelled:  # its function may be parked
            try:
                self._inner.notify(notice)
            except BaseException as error:
                self._log("notify", error)

    def kill(self, token: int) -> None:
        if token in self._held and not self._attempt("kill", lambda: self._inner.kill(token)):
            self.notify(tasks.Cancelled(token))
            self._retries.append(partial(self.kill, token))
            self._host.call_later(TIME_TO_KILL, partial(self._end, token, tasks.Killed()))

    def recall(self) -> None:
        if not self._is_open or self._attempt("recall", lambda: self._inner.recall()):
            return
        if self._held and self.recall not in self._retries:
            self._retries.append(self.recall)

    def workers(self) -> dict[str, int]:
        try:
            found = self._inner.workers() if self._is_open else {}
            return {storable(str(name)): int(count) for name, count in found.items()}
        except BaseException as error:
            self._log("workers", error)
            return {}

    def close(self) -> None:
        try:
            if self._is_open:
                self._inner.close()
        except BaseException as error:
            self._log("close", error)

    # The host, as the executor sees it.

    def report(self, report: tasks.Report) -> None:
        if self._is_foreign:
            try:
                _decoder.decode(msgspec.msgpack.encode(report))
                if not isinstance(report, tasks.Report):
                    raise TypeError(f"a {type(report).__name__} is not a report")
            except Exception as error:
                self._host.post(partial(self._refuse, report, error))
                return
        if report.token in self._held:  # else it is late, or about another executor's task
            if type(report) is tasks.Ended:
                self._held.discard(report.token)
            self._host.report(report)

    def post(self, action: Action) -> None:
        self._host.post(partial(self._attempt, "an action given to post", action))

    def call_later(self, delay: float, action: Action) -> Timer:
        if math.isnan(delay):  # it would put the engine's timers out of order
            raise ValueError("delay must be a number, not nan")
        guarded = partial(self._attempt, "an action given to call_later", action)
        return self._host.call_later(delay, guarded)

    def watch(self, descriptor: int, events: int, action: Action) -> None:
        self._watched.pop(descriptor, None)
        self._host.watch(descriptor, events, partial(self._on_ready, descriptor, action))
        if events:
            self._watched[descriptor] = events, action

    def _on_ready(self, descriptor: int, action: Action) -> None:
        try:
            action()
        except BaseException as error:
            self._fail("an action given to watch", error)
            self._host.watch(descriptor, 0, action)  # it is still ready, so this would spin
            self._retries.append(partial(self._watch_again, descriptor))

    def _watch_again(self, descriptor: int) -> None:
        if descriptor in self._watched:
            self.watch(descriptor, *self._watched[descriptor])

    def _open(self) -> bool:
        self._is_open = self._attempt("open", lambda: self._inner.open(self))
        return self._is_open

    def _retry(self) -> None:
        retries, self._retries = self._retries, []
        for call in retries:
            self._attempt("watch", call)  # the others catch their own

    def _refuse(self, report: Any, error: Exception) -> None:
        """End the task of a report that is not valid."""
        reason = self._fail("report", error)
        token = getattr(report, "token", None) if isinstance(report, tasks.Message) else None
        if isinstance(token, int) and token in self._held:  # the step may be waiting for an answer
            self._attempt("kill", lambda: self._inner.kill(token))
            self._end(token, tasks.Lost(reason))

    def _end(self, token: int, outcome: tasks.Outcome) -> None:
        self.report(tasks.Ended(token, outcome))

    def _attempt(self, what: str, action: Action) -> bool:
        try:
            action()
        except BaseException as error:
            self._fail(what, error)
            return False
        return True

    def _fail(self, what: str, error: BaseException) -> str:
        """Log a fault and begin a backoff. Gives the reason that steps are shown."""
        reason, was_backing_off = self._log(what, error), self._outage.is_backing_off
        self._is_recovering = False
        if not was_backing_off:  # else the first fault is the cause
            self._outage.fail(reason)
            if self._held:  # tasks that have not begun go back to where their reason shows
                self.recall()
        return reason

    def _log(self, what: str, error: BaseException) -> str:
        reason = storable(f"executor {self._name!r} failed in {what}: {describe(error)}")
        fault, now = (what, type(error)), time.monotonic()
        if now - self._last_seen.get(fault, -math.inf) > LOG_AGAIN_AFTER:
            logs.error("%s", reason, exc_info=error)
        self._last_seen[fault] = now
        return reason
