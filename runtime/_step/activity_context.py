"""The `Context` that `current()` gives inside an activity, and outside any run."""

import os
from datetime import UTC, datetime
from functools import cached_property
from typing import Any

from perdure._base.errors import StepMisuse
from perdure._base.ops import Op
from perdure._define.functions import Target
from perdure._define.graph import StepNames
from perdure._step.calls import ChildOptions, DurableCalls, spawn_of
from perdure._step.context import Context
from perdure._step.current import DerivedKeys
from perdure._step.effects import Ledger
from perdure._step.replica import fingerprint
from perdure._step.session import Session
from perdure.actors.protocol import tasks
from perdure.storage.schema.values import NONE


class ActivityContext(Context[Any]):
    """It reads as its caller's does, but has a key of its own, and cannot suspend.

    Without a `ledger`, its effects are those of the context that it is made from.
    """

    def __init__(
        self,
        caller: Context[Any],
        key: str,
        label: str | None = None,
        attempt: int | None = None,
        ledger: Ledger | None = None,
        call_key: str | None = None,
    ) -> None:
        super().__init__(caller._first_session, caller._names)
        self._port, self._caller, self._own_ledger = caller._port, caller, ledger
        self._key, self._call_key = key, call_key or caller._call_key
        self._label, self._attempt = label or caller.step, attempt or caller.attempt
        self._derived = DerivedKeys(key)

    @property
    def step(self) -> str:
        return self._label

    @property
    def attempt(self) -> int:
        return self._attempt

    @property
    def idempotency_key(self) -> str:
        return self._key

    @property
    def can_suspend(self) -> bool:
        return False

    @cached_property
    def _calls(self) -> DurableCalls:
        raise StepMisuse(
            "an activity, or code outside any run, cannot wait, sleep, use once or call a "
            "workflow; do that in a workflow function"
        )

    @property
    def _is_replayed(self) -> bool:
        return False

    def _ledger(self, what: str) -> Ledger:
        return self._own_ledger or self._caller._ledger(what)

    def _now(self) -> Op[datetime]:
        yield from ()
        return datetime.now(UTC)

    def _spawn(self, target: Target, options: ChildOptions) -> Op[str]:
        ledger, child = self._ledger("spawn"), spawn_of(target, options)
        ledger.check_open("ctx.spawn")
        child.id = child.id or self._derived.next(f"\0spawn in run {self._task.run_number}")
        yield from ledger.spawns.add(child)
        return child.id


def detached() -> ActivityContext:
    """A context with no run behind it: a fresh key, an empty `kv`, and effects that go nowhere."""

    def receive(report: tasks.Report) -> None:
        if isinstance(report, tasks.Asked):
            value: object = [] if isinstance(report.question, tasks.ReadKeys) else None
            session.notify(tasks.Answer(report.token, report.request, value))

    task = tasks.Task(0, "", "", "", False, False, "", "", None, os.urandom(12), NONE)
    session = Session(task, receive)
    return ActivityContext(Context(session, StepNames(())), fingerprint(task))
