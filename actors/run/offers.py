"""Turns a ready node into an execution, with today's code."""

from typing import TYPE_CHECKING

from perdure.actors.actor import Mailbox
from perdure.actors.catalog import ON_FINISH, UNDO, FunctionSpec
from perdure.actors.execution import Execution
from perdure.actors.run.decide import label
from perdure.actors.run.node import Node, Role
from perdure.actors.run.state import RunState
from perdure.actors.tasks import Task
from perdure.storage.records import RunRecord

if TYPE_CHECKING:
    from perdure.actors.engine import Engine

# Every item of a map would carry the same results; past this many, an item asks for them.
MOST_RESULTS_PER_ITEM = 16


def function_of(state: RunState, node: Node) -> str:
    if node.role is Role.STEP:
        return state.plan.steps[node.step].name
    return ON_FINISH if node.role is Role.FINISH else UNDO + state.plan.steps[node.step].name


def find_code(engine: "Engine", state: RunState, node: Node) -> FunctionSpec | str:
    """How to run the node or, if it cannot run, the reason."""
    workflow = state.plan.graph.workflow
    code = engine.catalog.code.get(workflow)
    if code is None:
        return f"workflow {workflow!r} is not registered; register it"
    function = code.functions.get(function_of(state, node))
    if function is None and code.live is None:
        return (
            f"step {label(state, node)!r} is not in the code that another process lent, which has "
            f"no steps that run on threads; register {workflow!r} in the owning process"
        )
    if function is None:
        return (
            f"workflow {workflow!r} has no step {label(state, node)!r} now; register one that has"
        )
    if function.executor not in engine.broker.executors:
        return f"there is no executor {function.executor!r}; add it to `executors`"
    return function


def build_execution(
    engine: "Engine",
    mailbox: Mailbox,
    record: RunRecord,
    state: RunState,
    index: int,
    function: FunctionSpec,
    *,
    recovered: bool,
) -> Execution:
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
        node.journal and dict(node.journal),
        node.item,
        node.argument,
        None,
        _salt(record, state, node),
        state.life.verdict,
        start.scheduled_at,
        start.trace,
        function.is_async,
        record.number,
    )
    execution = Execution(mailbox, index, task, function.executor, start.priority)
    if spec.over is not None and node.map is None:
        task.split, task.pace = steps[spec.over].name, ""
        task.is_async = task.shares_loop = False
        return execution
    execution.timeout, execution.lease = spec.timeout, spec.lease
    if (most := state.plan.graph.max_concurrent) is not None:
        execution.limits = (engine.admission.limit("run", str(record.number), most),)
    if function.queue is not None:
        execution.limits += engine.admission.queue_limits(function.queue)
        task.confirm |= function.queue.rate is not None
    return execution


def _salt(record: RunRecord, state: RunState, node: Node) -> int:
    if state.life.start.carried is None:
        return 0
    # A retry inherits the nonce, but its on_finish is a new one.
    return record.number if node.role is Role.FINISH else state.carried(node.step).salt
