"""Turns a ready node into an execution, with today's code."""

from collections.abc import Collection

from perdure.actors.core.actor import ActorRef
from perdure.actors.dispatch.admission import Admission
from perdure.actors.dispatch.execution import Execution, Lane, Limit
from perdure.actors.dispatch.parked import ParkedFunctions
from perdure.actors.protocol.code import (
    CALL_UNDO,
    KEY_QUEUE,
    ON_FINISH,
    UNDO,
    FunctionSpec,
    QueueSpec,
    key_queue,
)
from perdure.actors.protocol.tasks import Task
from perdure.actors.run.catalog import Catalog
from perdure.actors.run.machine.decide import label
from perdure.actors.run.machine.node import STEP, Node, Role
from perdure.actors.run.machine.state import RunState
from perdure.storage.schema.records import Route, RunRecord

# Every item of a map would carry the same results; past this many, an item asks for them.
MOST_RESULTS_PER_ITEM = 16


def function_of(state: RunState, node: Node) -> str:
    """The key of a node's function in its workflow's code."""
    if node.role is STEP:
        return state.plan.steps[node.step].name
    if node.undo is not None:
        return CALL_UNDO + node.undo.spec.name
    return ON_FINISH if node.role is Role.FINISH else UNDO + state.plan.steps[node.step].name


def code_of(state: RunState, node: Node) -> tuple[str, str]:
    """The workflow and the key of the function that says where a node runs."""
    workflow = state.plan.graph.workflow
    if node.role is STEP:
        return workflow, state.plan.steps[node.step].name
    if node.undo is None:
        return workflow, function_of(state, node)
    own = node.undo.workflow  # it runs where its activity ran
    return own or workflow, own or state.plan.steps[node.step].name


def is_split(state: RunState, node: Node) -> bool:
    """Whether it is a map whose execution would only list its items."""
    return node.map is None and state.graph.spec(node).over is not None


def route_of(state: RunState, execution: Execution) -> Route:
    node = state.nodes[execution.node]
    splits, undo = execution.task.split is not None, node.undo
    return Route(
        state.plan.graph.workflow,
        *code_of(state, node),
        node.alone or splits or (undo is not None and not undo.is_async),
        not splits and undo is None,
        execution.reserved_in or (None if undo is None else execution.queue),
    )


class CodeFinder:
    """Joins a run's stored graph to the code and the executors that a host has."""

    def __init__(self, catalog: Catalog, executors: Collection[str]) -> None:
        self._catalog, self._executors = catalog, executors

    def find_code(self, state: RunState, node: Node) -> FunctionSpec | str:
        """How to run the node or, if it cannot run, the reason."""
        workflow, key = code_of(state, node)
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
            queue = None if undo.queue is None else QueueSpec(*undo.queue, undo.queue_by_account)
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

    def way_of(self, route: Route, space: int) -> tuple[Lane, tuple[Limit, ...]] | None:
        """The lane and the queues' limits that a route stands for, or None if it has no code.

        Only a running function knows its activities' queues, so until one has, they set no limit.
        """
        if (function := self._function_of(route)) is None:
            return None
        queues = function.queue if route.in_own_queue else None, self.queue_named(route.queue)
        limits = (self._admission.queue_limits(queue, space) for queue in filter(None, queues))
        return (function.executor, function.is_async and not route.alone), sum(limits, ())

    def queue_named(self, name: str | None) -> QueueSpec | None:
        if name is None:
            return None
        return key_queue(name) if name.startswith(KEY_QUEUE) else self._admission.queues.get(name)

    def queue_of(self, route: Route) -> str | None:
        """The name of the queue that a route's steps wait in."""
        function = self._function_of(route) if route.in_own_queue else None
        return route.queue or (function.queue.name if function and function.queue else None)

    def order_since(self, at: float, *, is_from_before: bool) -> int:
        """The order of a step that has been ready since `at`."""
        order = max(int(at * 1e6), 1)
        return min(order, self._admission.first_order - 1) if is_from_before else order

    def build(
        self,
        owner: ActorRef,
        record: RunRecord,
        state: RunState,
        index: int,
        function: FunctionSpec,
        order: int,
    ) -> Execution:
        """`order` is the one that the node had already, if it had one."""
        recovered = 0 < order < self._admission.first_order  # so it may have begun already
        node, start, steps = state.nodes[index], state.lifecycle.start, state.plan.steps
        spec = steps[node.step] if node.role is STEP else state.graph.spec(node)
        # A start that a crash could erase would hide a crash loop, or a step that needs its undo.
        confirm = recovered or node.losses > 0 or spec.undoable
        results = {}
        if node.map is None or len(spec.after) <= MOST_RESULTS_PER_ITEM:
            for parent in spec.after:
                results[steps[parent].name] = state.nodes[parent].result
        task = Task(
            0,
            record.workflow,
            spec.name if node.role is STEP else function_of(state, node),
            function.duration_key,
            function.is_async and not node.alone,
            confirm,
            spec.name,
            record.id,
            record.account,
            start.nonce,
            start.input,
            results,
            node.attempt,
            node.round,
            node.state,
            None,
            node.item,
            node.argument,
            None,
            0 if start.inherited is None else _salt(record, state, node),
            state.lifecycle.verdict,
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
        if spec.over is not None and node.map is None:
            task.split, task.duration_key = steps[spec.over].name, ""
            task.is_async = task.shares_loop = False
        execution = Execution(
            (function.executor, task.shares_loop), record.account, start.priority, order,
            owner=owner, node=index, task=task, executor=function.executor, space=record.space,
        )  # fmt: skip
        if task.split is not None:
            return execution
        if spec.timeout is not None or spec.lease is not None:
            execution.timeout, execution.lease = spec.timeout, spec.lease
        if (most := state.plan.graph.max_concurrent) is not None:
            execution.limits = (self._admission.limit("run", str(record.number), most),)
        if function.queue is not None:
            execution.limits += self._admission.queue_limits(function.queue, record.space)
            execution.queue = function.queue.name
            task.confirm |= function.queue.rate is not None
        return execution

    def reserve(self, execution: Execution, queue: QueueSpec, key: str | None) -> None:
        """Have an execution wait for a place in `queue`, which its next activity takes over."""
        execution.reserved = self._admission.queue_limits(queue, execution.space)
        execution.reserved_for = key
        execution.limits += execution.reserved
        execution.reserved_in = queue.name

    def _function_of(self, route: Route) -> FunctionSpec | None:
        code = self._catalog.code.get(route.code)
        function = None if code is None else code.functions.get(route.function)
        return function if function and function.executor in self._executors else None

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
    # A retry inherits the nonce, but its on_finish is a new one.
    return record.number if node.role is Role.FINISH else state.inherited(node.step).salt
