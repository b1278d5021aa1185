"""`wait`, `sleep`, `once` and `call`: the answers that a step gets again on every re-run."""

from collections.abc import Callable
from hashlib import blake2b
from typing import Any

import msgspec

from perdure._base import checks as check
from perdure._base.checks import Duration
from perdure._base.errors import StepMisuse, WaitTimeout, raise_unless_completed
from perdure._base.ops import Op
from perdure._base.values import encode
from perdure._define.workflow import Workflow, graph_or_name
from perdure._step.effects import inside_once, refuse_inside_once
from perdure._step.session import Invoke, Session
from perdure.actors.protocol import tasks
from perdure.storage.schema.events import Entry, Wait
from perdure.storage.schema.values import NONE


def fingerprint(task: tasks.Task, *parts: object) -> str:
    """The same for every execution of one round of one node, and for nothing else.

    Other services keep it as an idempotency key, so no release may compute it differently.
    """
    identity = (task.nonce, task.function, task.salt, task.item, task.round, *parts)
    return blake2b(msgspec.msgpack.encode(identity), digest_size=16).hexdigest()


class Journal:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._task = session.task
        self._entries = session.task.journal or {}
        self._occurrences: dict[tuple[str, str], int] = {}

    def wait(self, name: str, timeout: Duration | None) -> Op[Any]:
        name = check.name("name", name)
        timeout = None if timeout is None else max(check.time_left("timeout", timeout), 0.0)
        if self._task.outcome is not None:
            raise StepMisuse("a clean-up step cannot wait: a decided run takes no input")
        key = self._key("wait", name)
        entry = yield from self._entry(tasks.TakeInput(key, name, timeout == 0))
        if entry is None:
            self._session.interrupt(tasks.Suspended(Wait(key, name, timeout)))
        if entry.value is None:
            raise WaitTimeout(f"no input {name!r} came in time; catch WaitTimeout to go on without")
        return (yield from self._session.load(entry.value))

    def sleep(self, duration: Duration, name: str | None) -> Op[None]:
        seconds = check.time_left("duration", duration)
        key = self._key("sleep", check.optional_name("name", name) or "", unique=name is not None)
        if key in self._entries:
            return
        if seconds >= 0:
            self._session.interrupt(tasks.Suspended(Wait(key, None, seconds)))
        yield tasks.Remember(key, NONE)  # so that it is over for every re-run, whatever the clock

    def once(self, name: str, call: Callable[[], Any]) -> Op[Any]:
        key = self._key("once", check.name("name", name), unique=True)
        entry = self._entries.get(key)
        if entry is None:
            outside = inside_once.set(True)
            try:
                result = yield Invoke(call)
            finally:
                inside_once.reset(outside)
            encoded = encode(f"the result of once({name!r})", result)
            yield tasks.Remember(key, encoded)
            entry = Entry(encoded)
        return (yield from self._session.load(entry.value or NONE))

    def call(
        self, workflow: "Workflow[Any, Any] | str", input: object, name: str | None
    ) -> Op[Any]:
        label = check.optional_name("name", name) or _name_of(workflow)
        key = self._key("call", label, unique=name is not None)
        child = self._child(key, workflow, input)
        entry = yield from self._entry(tasks.CallChild(key, child))
        if entry is None or entry.verdict is None:
            self._session.interrupt(tasks.Suspended(Wait(key)))
        raise_unless_completed(entry.child or child.id, entry.verdict)
        return (yield from self._session.load(entry.verdict.result or NONE))

    def spawn(self, workflow: "Workflow[Any, Any] | str", input: object) -> str:
        ledger = self._session.open_ledger()
        ledger.check_open("ctx.spawn")
        child = self._child(self._key("spawn", _name_of(workflow)), workflow, input)
        ledger.spawns.append(child)
        return child.id

    def _key(self, kind: str, name: str, *, unique: bool = False) -> str:
        if self._session.cut_short_as is not None:  # the step has swallowed its suspension
            self._session.interrupt(self._session.cut_short_as)
        if kind != "once":
            refuse_inside_once(f"ctx.{kind}")
        occurrence = self._occurrences.get((kind, name), 0)
        if unique and occurrence:
            raise StepMisuse(
                f"ctx.{kind} got the name {name!r} twice in one execution; "
                "give each call its own, such as one with the loop's index"
            )
        self._occurrences[kind, name] = occurrence + 1
        return f"{self._task.round}/{kind}/{occurrence}/{name}"

    def _entry(self, question: tasks.TakeInput | tasks.CallChild) -> Op[Entry | None]:
        answer = self._entries.get(question.key) or (yield question)
        if isinstance(answer, str):
            raise StepMisuse(answer)
        return None if answer is None else msgspec.convert(answer, Entry)

    def _child(self, key: str, workflow: "Workflow[Any, Any] | str", input: object) -> tasks.Spawn:
        # A retry inherits the nonce, and may be given the id of a run that was deleted.
        child_id = fingerprint(self._task, self._task.run_number, key)
        return tasks.Spawn(child_id, graph_or_name(workflow), encode("the child's input", input))


def _name_of(workflow: "Workflow[Any, Any] | str") -> str:
    graph = graph_or_name(workflow)
    return graph if isinstance(graph, str) else graph.workflow
