"""A context for calling one step as a plain function, with no engine behind it."""

import os
from collections import defaultdict, deque
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

from perdure._base import checks as check
from perdure._base.checks import MAX_KV_VALUE_SIZE, Duration
from perdure._base.errors import StepMisuse
from perdure._base.generics import In
from perdure._base.ops import Op
from perdure._base.values import decode, encode
from perdure._define.graph import StepNames, StepRef
from perdure._define.workflow import Workflow
from perdure._step.context import Context
from perdure._step.journal import Journal
from perdure._step.session import Session
from perdure.actors.protocol import tasks
from perdure.storage.schema.events import Entry, RunStatus, Verdict

Results: TypeAlias = Mapping[Any, Any]  # by step, as its function or name, or by child workflow
Inputs: TypeAlias = Mapping[str, Any] | Iterable[tuple[str, Any]]


class _Script:
    """Answers a step's questions from what the test gave."""

    def __init__(self, results: Results, inputs: Inputs, kv: Mapping[Any, bytes | str]) -> None:
        self.results = {_name_of(key): encode("a result", value) for key, value in results.items()}
        self.inputs: defaultdict[str, deque[bytes]] = defaultdict(deque)
        for name, value in inputs.items() if isinstance(inputs, Mapping) else inputs:
            self.inputs[check.name("an input's name", name)].append(encode("an input", value))
        self.kv = {
            check.kv_key(key): check.as_bytes("a value", value, MAX_KV_VALUE_SIZE)
            for key, value in kv.items()
        }

    def answer(self, question: tasks.Question) -> object:
        match question:
            case tasks.ReadResult(step):
                return self.results.get(step)
            case tasks.ReadKey(key):
                return self.kv.get(key)
            case tasks.ReadKeys(prefix, after):
                pairs = sorted(self.kv.items())
                return [(k, v) for k, v in pairs if k.startswith(prefix) and k > (after or b"")]
            case tasks.TakeInput(name=name):
                return Entry(self.inputs[name].popleft() if self.inputs[name] else None)
            case tasks.CallChild(child=child):
                name = _workflow_of(child)
                if name not in self.results:
                    return f"the step calls workflow {name!r}; give its result in `results`"
                return Entry(None, child.id, Verdict(RunStatus.COMPLETED, self.results[name]))
        return None


class _TimelessJournal(Journal):
    """Nothing suspends: time passes at once."""

    def __init__(self, session: Session, script: _Script) -> None:
        super().__init__(session)
        self._script = script

    def wait(self, name: str, timeout: Duration | None) -> Op[Any]:
        if timeout is None and not self._script.inputs[check.name("name", name)]:
            raise StepMisuse(f"the step would wait for ever for {name!r}; give it in `inputs`")
        return super().wait(name, timeout)

    def sleep(self, duration: Duration, name: str | None) -> Op[None]:
        check.time_left("duration", duration)
        self._key("sleep", check.optional_name("name", name) or "", unique=name is not None)
        yield from ()


class _AnyFunction(StepNames):
    """With no workflow to ask, a function stands for the step of its own name."""

    def of(self, step: StepRef, *, exactly: bool = False) -> str:
        return _name_of(step)


class RecordingContext(Context[In]):
    """A `Context` that keeps what the step did: `written`, `emitted` and `spawned`."""

    def __init__(self, task: tasks.Task, script: _Script) -> None:
        super().__init__(Session(task, self._receive), _AnyFunction(()))
        self._script = script
        self._journal = _TimelessJournal(self._port, script)
        self.emitted: list[Any] = []

    @property
    def written(self) -> dict[bytes, bytes | None]:
        """The step's effects, by key. None stands for a delete."""
        return dict(self._port.open_ledger().writes)

    @property
    def spawned(self) -> list[tuple[str, Any]]:
        """The workflow's name and the input of each run that the step spawned."""
        spawns = self._port.open_ledger().spawns
        return [(_workflow_of(spawn), decode(spawn.input)) for spawn in spawns]

    def _receive(self, report: tasks.Report) -> None:
        if isinstance(report, tasks.Emitted):
            self.emitted.append(decode(report.value))
        elif isinstance(report, tasks.Asked):
            answer = self._script.answer(report.question)
            self._port.notify(tasks.Answer(report.token, report.request, answer))


def context(
    input: Any = None,
    *,
    results: Results | None = None,
    inputs: Inputs = (),
    kv: Mapping[Any, bytes | str] | None = None,
    state: Any = None,
) -> RecordingContext[Any]:
    """A `Context` for calling a step directly.

    `results` holds what earlier steps and called workflows gave, `inputs` what `ctx.wait` gets (as
    a mapping, or as pairs if a name repeats), and `kv` the committed keys.
    """
    task = tasks.Task(
        token=0,
        workflow="test",
        function="step",
        pace="",
        shares_loop=False,
        confirm=False,
        step="step",
        run_id="test",
        account=None,
        nonce=os.urandom(12),
        input=encode("the input", input),
        state=encode("the state", state),
    )
    return RecordingContext(task, _Script(results or {}, inputs, kv or {}))


def _name_of(key: object) -> str:
    name = key.name if isinstance(key, Workflow) else getattr(key, "__name__", key)
    return check.name("a step's name", name)


def _workflow_of(spawn: tasks.Spawn) -> str:
    return spawn.workflow if isinstance(spawn.workflow, str) else spawn.workflow.workflow
