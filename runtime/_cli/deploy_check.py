"""Finds the stored runs that some code would block. It runs no step and no activity."""

from collections.abc import Collection, Iterator, Mapping
from functools import partial

from msgspec import Struct

from perdure._base.errors import MissingCode, UnstorableValue
from perdure._base.values import decode
from perdure._define.functions import ActivityDefinition
from perdure._step.program import Program
from perdure._step.runner import Execution
from perdure.actors.protocol import tasks
from perdure.actors.protocol.code import Code
from perdure.actors.run.catalog import Catalog
from perdure.actors.run.log import RunLog
from perdure.actors.run.machine import partial_work
from perdure.actors.run.machine.node import FIRST_SETTLED, Node, Role
from perdure.actors.run.machine.state import RunState
from perdure.actors.run.task_builder import CodeFinder
from perdure.storage import run_index
from perdure.storage.errors import CorruptStore
from perdure.storage.schema.events import DECIDED, RunStatus
from perdure.storage.schema.records import RunRecord
from perdure.storage.schema.values import Value
from perdure.storage.store import Store
from perdure.storage.table import u64


class WouldBlock(Struct):
    """A run that the code could not take further."""

    id: str
    workflow: str
    reason: str


class DeployCheck:
    """Holds one version of an application's code against a store, which it only reads."""

    def __init__(self, store: Store, code: Mapping[str, Code], executors: Collection[str]) -> None:
        self._store, self._catalog = store, Catalog(store)
        self._catalog.code.update(code)
        self._finder = CodeFinder(self._catalog, executors)
        self.checked = 0

    def findings(self) -> Iterator[WouldBlock]:
        for record in self._unclosed():
            self.checked += 1
            try:
                reason = next(self._objections(record), None)
            except (CorruptStore, MissingCode, UnstorableValue) as error:
                reason = str(error)
            if reason is not None:
                yield WouldBlock(record.id, record.workflow, reason)

    def _unclosed(self) -> Iterator[RunRecord]:
        store = self._store
        undecided = [status for status in RunStatus if status not in DECIDED]
        for statuses in (undecided, DECIDED):
            for number in run_index.numbers_with_status(store, statuses, before=None):
                record = store.runs.require(u64(number))
                if record.closed_at is None and not run_index.is_erased(store, record):
                    yield record

    def _objections(self, record: RunRecord) -> Iterator[str]:
        state = RunLog(self._store, record.number).replay(self._catalog)
        fetch = partial(self._store.fetch, u64(record.number))
        for node in _yet_to_run(state):
            if isinstance(reason := self._finder.find_code(state, node), str):
                yield reason
            elif node.undo is not None:
                *place, _, _ = decode(fetch(node.undo.arguments))
                self._program(node.undo.workflow or record.workflow).find_undo(*place)
        for value in set(_values(state)):
            decode(fetch(value))
        function = self._finder.find_code(state, state.nodes[0])
        if isinstance(function, str) or state.nodes[0].phase >= FIRST_SETTLED:
            return
        if function.replayed and isinstance(outcome := self._replay(record, state), tasks.Missing):
            yield outcome.reason
        job = self._program(record.workflow).functions[state.plan.steps[0].name]
        if isinstance(job, ActivityDefinition):
            job.arguments_in(decode(fetch(state.lifecycle.start.input)))

    def _replay(self, record: RunRecord, state: RunState) -> tasks.Outcome:
        """Run a workflow function as far as its journal goes."""

        def answer(report: tasks.Report) -> None:
            if isinstance(report, tasks.Asked) and report.request != tasks.NO_REQUEST:
                reply = tasks.Answer(report.token, report.request)
                match report.question:
                    case tasks.ReadBlob(blob):
                        reply.value = self._store.fetch(u64(record.number), blob)
                    case tasks.ReadEarlierCalls():
                        reply.value = partial_work.earlier_calls(state, node)
                    case tasks.ReopenCall():  # it would ask until that is recorded
                        reply.refused = True
                    case _:
                        pass  # nothing is recorded, so the call waits and other branches go on
                execution.session.notify(reply)

        node, start, step = state.nodes[0], state.lifecycle.start, state.plan.steps[0].name
        if (work := partial_work.to_inherit(state, node)) is not None:  # a retry that is held up
            for event in partial_work.on_inherit(0, work, start.at):
                state.apply(event)
        task = tasks.Task(
            0, record.workflow, step, "", False, True, step, record.id, record.account, start.nonce,
            start.input, attempt=node.attempt, round=node.round, state=node.state,
            journal=dict(node.journal or {}), scheduled_at=start.scheduled_at,
            salt=state.inherited(0).salt, run_number=record.number,
            accepted_until=node.accepted_until, has_earlier_calls=node.has_inherited,
        )  # fmt: skip
        execution = Execution(task, "check", answer)
        execution.session.may_act = False
        return execution.run(self._program).outcome

    def _program(self, workflow: str) -> Program:
        live: Program = self._catalog.code[workflow].live
        return Program(live.functions, None, live.extras)


def _yet_to_run(state: RunState) -> Iterator[Node]:
    """The nodes that have not settled, and those that clean-up may add."""
    steps = state.plan.steps
    for node in state.nodes:
        is_idle_undo = node.role is Role.UNDO and not steps[node.step].undoable
        if node.phase < FIRST_SETTLED and node.map is None and not is_idle_undo:
            yield node
    if not state.lifecycle.cleaning_up:
        yield from (Node(i, 0, Role.UNDO) for i, step in enumerate(steps) if step.undoable)
        yield from (Node(o.step, 0, Role.CALL_UNDO, undo=o.undo) for o in state.undos.values())
        if state.plan.graph.on_finish is not None:
            yield Node(0, 0, Role.FINISH)


def _values(state: RunState) -> Iterator[Value]:
    """Those that a run's steps may yet read."""
    found = [state.lifecycle.start.input, *(owed.result for owed in state.undos.values())]
    found += [value for kept in state.inbox.values() for _, value in kept]
    for node in state.nodes:
        found += node.result, node.argument
        if node.phase >= FIRST_SETTLED:
            continue
        found.append(node.state)
        entries = [*(node.journal or {}).values()]
        if (work := state.partial_work(node)) is not None:
            entries += filter(None, (call.answer for call in work.earlier.values()))
            if partial_work.to_inherit(state, node) is not None:
                found.append(work.state)
                entries += work.journal.values()
        for entry in entries:
            found.append(entry.value if entry.verdict is None else entry.verdict.result)
    return filter(None, found)
