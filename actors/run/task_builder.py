"""Turns a ready node into an execution, with today's code."""

from collections.abc import Collection

from perdure.actors.core.actor import ActorRef
from perdure.actors.dispatch.admission import Admission
from perdure.actors.dispatch.execution import Execution
from perdure.actors.dispatch.parked import ParkedFunctions
from perdure.actors.protocol.code import CALL_UNDO, ON_FINISH, UNDO, FunctionSpec, QueueSpec
from perdure.actors.protocol.tasks import Task
from perdure.actors.run.catalog import Catalog
from perdure.actors.run.machine.decide import label
from perdure.actors.run.machine.node import Node, Role
from perdure.actors.run.machine.state import RunState
from perdure.storage.schema.records import RunRecord

# Every item of a map would carry the same results; past this many, an item asks for them.
MOST_RESULTS_PER_ITEM = 16


def function_of(state: RunState, node: Node) -> str:
    """The key of a node's function in its workflow's code."""
    if node.role is Role.STEP:
        return state.plan.steps[node.step].name
    if node.undo is not None:
        return CALL_UNDO + node.undo.spec.name
    return ON_FINISH if node.role is Role.FINISH else UNDO + state.plan.steps[node.step].name


class CodeFinder:
    """Joins a run's stored graph to the code and the executors that a host has."""

    def __init__(self, catalog: Catalog, executors: Collection[str]) -> None:
        self._catalog, self._executors = catalog, executors

    def find_code(self, state: RunState, node: Node) -> FunctionSpec | str:
        """How to run the node or, if it cannot run, the reason."""
        workflow, key = state.plan.graph.workflow, function_of(state, node)
        if node.undo is not None:  # it runs where its activity ran
            workflow = node.undo.workflow or workflow
            key = node.undo.workflow or state.plan.steps[node.step].name
        code = self._catalog.code.get(workflow)
        if code is None:
            return f"workflow {workflow!r} is not registered; register it"
        function = code.functions.get(key)
        if function is None and code.live is None:
            return (
                f"step {label(state, node)!r} is not in the code that another process lent, which "
                f"has no steps that run on threads; register {workflow!r} in the owning process"
            )
        if function is None:
            step = label(state, node)
            return f"workflow {workflow!r} has no step {step!r} now; register one that has"
        if function.executor not in self._executors:
            return f"there is no executor {function.executor!r}; add it to `executors`"
        if (undo := node.undo) is not None:
            queue = None if undo.queue is None else QueueSpec(*undo.queue)
            return FunctionSpec(function.executor, undo.is_async, "", queue)
        return function


class TaskBuilder(CodeFinder):
    """Builds the executions of the nodes whose code it finds."""

    def __init__(
        self,
        catalog: Catalog,
        executors: Collection[str],
        admission: Admission,
        parked: ParkedFunctions,
    ) -> None:
        super().__init__(catalog, executors)
        self._admission, self._parked = admission, parked

    def build(
        self,
        owner: ActorRef,
        record: RunRecord,
        state: RunState,
        index: int,
        function: FunctionSpec,
        *,
        recovered: bool,
    ) -> Execution:
        """`recovered` says that the node was ready when the last host died, so may have begun."""
        node, start, steps = state.nodes[index], state.life.start, state.plan.steps
        spec = state.graph.spec(node)
        # A start that a crash could erase would hide a crash loop, or a step that needs its undo.
        confirm = recovered or node.losses > 0 or spec.undoable
        task = Task(
            0,
            record.workflow,
            function_of(state, node),
            function.pace,
            function.is_async and not node.alone,
            confirm,
            spec.name,
            record.id,
            record.account,
            start.nonce,
            start.input,
            {steps[parent].name: state.nodes[parent].result for parent in spec.after}
            if node.map is None or len(spec.after) <= MOST_RESULTS_PER_ITEM
            else {},
            node.attempt,
            node.round,
            node.state,
            None,
            node.item,
            node.argument,
            None,
            _salt(record, state, node),
            state.life.verdict,
            start.scheduled_at,
            start.trace,
            function.is_async,
            record.number,
            state.journals.changes,
        )
        if node.journal:
            self._add_journal(task, state, index)
        if node.has_inherited:
            task.has_earlier_calls, task.accepted_until = True, node.accepted_until
        if function.replayed:
            task.labels = dict(state.labels)
        elif node.undo is not None:
            task.workflow, task.argument = node.undo.workflow or task.workflow, node.undo.arguments
        execution = Execution(owner, index, task, function.executor, start.priority)
        if spec.over is not None and node.map is None:
            task.split, task.pace = steps[spec.over].name, ""
            task.is_async = task.shares_loop = False
            return execution
        execution.timeout, execution.lease = spec.timeout, spec.lease
        if (most := state.plan.graph.max_concurrent) is not None:
            execution.limits = (self._admission.limit("run", str(record.number), most),)
        if function.queue is not None:
            execution.limits += self._admission.queue_limits(function.queue)
            task.confirm |= function.queue.rate is not None
        return execution

    def reserve(self, execution: Execution, queue: QueueSpec, key: str | None) -> None:
        """Have an execution wait for a place in `queue`, which its next activity takes over."""
        execution.reserved, execution.reserved_for = self._admission.queue_limits(queue), key
        execution.limits += execution.reserved

    def _add_journal(self, task: Task, state: RunState, index: int) -> None:
        """A function that is parked is sent only what it has not seen."""
        node, parked = state.nodes[index], self._parked.by_run.get(task.run_number)
        task.accepted_until = node.accepted_until
        if parked is not None and parked.is_sound:
            task.resumes, task.journal_after = parked.token, parked.seen
            task.journal = state.journals.changes_after(index, parked.seen)
        else:
            task.journal = dict(node.journal or ())


def _salt(record: RunRecord, state: RunState, node: Node) -> int:
    if state.life.start.carried is None:
        return 0
    # A retry inherits the nonce, but its on_finish is a new one.
    return record.number if node.role is Role.FINISH else state.carried(node.step).salt
