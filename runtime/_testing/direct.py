"""A context for calling one step as a plain function, with no engine behind it."""

import os
import time
from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias, cast

from perdure._base import checks as check
from perdure._base.checks import MAX_KV_VALUE_SIZE
from perdure._base.errors import StepMisuse
from perdure._base.generics import In
from perdure._base.values import decode, encode
from perdure._define.functions import Definition, definition_of
from perdure._define.graph import StepNames, StepRef
from perdure._define.workflow import Workflow
from perdure._step.context import Context
from perdure._step.journal import Journal
from perdure._step.session import Session
from perdure.actors.protocol import tasks
from perdure.storage.schema.events import Entry, RunStatus, Verdict
from perdure.storage.schema.values import ErrorInfo, encode_plain

Results: TypeAlias = Mapping[Any, Any]  # by step, as its function or name, or by child workflow
Inputs: TypeAlias = Mapping[str, Any] | Iterable[tuple[str, Any]]


class _Script:
    """Answers a step's questions from what the test gave."""

    def __init__(self, results: Results, inputs: Inputs, kv: Mapping[Any, bytes | str]) -> None:
        self.results = {_name_of(key): encode("a result", value) for key, value in results.items()}
        self.inputs = [
            (check.name("an input's name", name), encode("an input", value))
            for name, value in (inputs.items() if isinstance(inputs, Mapping) else inputs)
        ]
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
            case tasks.CallChild(child=child) if child.workflow_name not in self.results:
                problem = (
                    f"the step calls workflow {child.workflow_name!r}; give its result in `results`"
                )
                return ErrorInfo("StepMisuse", problem)
        return None

    def entry_for(self, question: tasks.Question) -> Entry | None:
        """The journal's answer to a durable call. Nothing suspends: time passes at once."""
        match question:
            case tasks.OpenCall(site=site):
                names = site.inputs if site else ()
                for place, (name, value) in enumerate(self.inputs):
                    if name in names:
                        del self.inputs[place]
                        return Entry(value, input=(name, 0))
                if names and question.delay is None:
                    awaited = " or ".join(map(repr, names))
                    raise StepMisuse(
                        f"the step would wait for ever for {awaited}; give it in `inputs`"
                    )
                return Entry()
            case tasks.RecordTime():
                return Entry(encode_plain(time.time()))
            case tasks.CallChild(child=child) if child.workflow_name in self.results:
                result = self.results[child.workflow_name]
                return Entry(None, child.id, Verdict(RunStatus.COMPLETED, result))
        return None


class _TimelessJournal(Journal):
    """It leaves the test's event loop alone, and has a sleep answered in place of suspending."""

    def branches(self) -> None:
        return None

    def suspend(self, outcome: tasks.Suspended) -> None:
        assert outcome.opening is not None
        self.perform(outcome.opening)


class _AnyFunction(StepNames):
    """With no workflow to ask, a function stands for the step of its own name."""

    def of(self, step: StepRef, *, exactly: bool = False) -> str:
        return _name_of(step)


class RecordingContext(Context[In]):
    """A `Context` that keeps what the step did: `written`, `emitted` and `spawned`."""

    def __init__(self, task: tasks.Task, script: _Script) -> None:
        super().__init__(Session(task, self._receive), _AnyFunction(()))
        self._script = script
        self._port = _TimelessJournal(self._first_session)
        self.emitted: list[Any] = []

    @property
    def written(self) -> dict[bytes, bytes | None]:
        """The step's effects, by key. None stands for a delete."""
        return dict(self._first_session.open_ledger().writes)

    @property
    def spawned(self) -> list[tuple[str, Any]]:
        """The workflow's name and the input of each run that the step spawned."""
        spawns = self._first_session.open_ledger().spawns.all
        return [(spawn.workflow_name, decode(spawn.input)) for spawn in spawns]

    def _receive(self, report: tasks.Report) -> None:
        if isinstance(report, tasks.Emitted):
            self.emitted.append(decode(report.value))
        elif isinstance(report, tasks.Asked):
            answer = self._script.answer(report.question)
            entry = self._script.entry_for(report.question)
            key = cast(tasks.Recording, report.question).key if entry else ""
            entries = None if entry is None else {key: entry}
            self._first_session.notify(
                tasks.Answer(report.token, report.request, answer, False, entries)
            )


def context(
    input: Any = None,
    *,
    results: Results | None = None,
    inputs: Inputs = (),
    kv: Mapping[Any, bytes | str] | None = None,
    state: Any = None,
) -> RecordingContext[Any]:
    """A `Context` for calling a step as a plain function, with no engine behind it.

    It keeps what the step did: `written` has its effects by key, with None for a delete; `emitted`
    its output; and `spawned` the workflow's name and the input of each spawn.

    Args:
        input: Becomes `ctx.input`.
        results: What `ctx.result` and `ctx.call` give, by step or workflow, or by its name.
        inputs: What `ctx.wait` gets: a mapping, or a list of pairs if a name repeats.
        kv: The committed keys.
        state: Becomes `ctx.state`, for a step that returns `Continue`.
    """
    task = tasks.Task(
        token=0,
        workflow="test",
        function="step",
        duration_key="",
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
    key = definition_of(key) or key
    name = key.name if isinstance(key, Workflow | Definition) else getattr(key, "__name__", key)
    return check.name("a step's name", name)
