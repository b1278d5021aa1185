"""Finding the run or the step that a call names, or refusing the call."""

from perdure.actors.accounts import unlocked_space
from perdure.actors.protocol.calls import BY_ID, RunRef
from perdure.actors.protocol.errors import BadArgument, RunNotClosed, RunNotFound
from perdure.actors.run.machine.state import RunState
from perdure.storage import run_index
from perdure.storage.schema.records import RunRecord
from perdure.storage.store import Store
from perdure.storage.table import u64


def require_run(store: Store, run: RunRef, *, despite_gate: bool = False) -> RunRecord:
    """A run's record. Raises if the run is gone or, unless `despite_gate`, its account locked."""
    if run.number == BY_ID:
        record = run_index.find_run(store, run.id)
    else:
        record = store.runs.get(u64(run.number))
    if record is None or record.id != run.id or run_index.is_erased(store, record):
        raise RunNotFound.of(run.id)
    if not despite_gate:
        unlocked_space(store, record.account)
    return record


def step_of(state: RunState, name: str) -> int:
    """The position of a step in its run's graph."""
    if name not in state.plan.position:
        raise BadArgument(f"workflow {state.plan.graph.workflow!r} has no step {name!r}")
    return state.plan.position[name]


def require_closed(record: RunRecord, verb: str) -> RunRecord:
    if record.closed_at is None:
        raise RunNotClosed(
            f"run {record.id!r} is not closed, so it cannot be {verb}; "
            "let it end, or cancel it, first"
        )
    return record
