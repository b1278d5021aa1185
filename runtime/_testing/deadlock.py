"""Whether time alone can end a wait, and what to tell the test when it cannot."""

from collections.abc import Iterator
from typing import Any

from perdure.actors.protocol import calls, queries
from perdure.actors.run.catalog import Catalog
from perdure.actors.run.log import RunLog
from perdure.actors.run.machine.state import RunState
from perdure.storage import run_index
from perdure.storage.errors import PerdureError
from perdure.storage.schema.records import RunRecord
from perdure.storage.store import Store
from perdure.storage.table import u64


class EndlessWait(PerdureError, TimeoutError):
    """A wait on a simulated system that nothing would ever end."""


def obstacle(store: Store, wait: calls.Call[Any]) -> str | None:
    """What only the test can remove, or None if a timer may yet bring the wait to its end."""
    if not isinstance(wait, queries.AwaitRun | queries.AwaitStep | queries.ReadStream):
        return "the purge job cannot begin; the queue was stopped"
    obstacles = []
    for record in _with_those_awaited(store, wait.run.number):
        if record.active or record.backlog or record.wake_at is not None:
            return None
        if record.stalled:
            obstacles.append(f"run {record.id!r} {_need(store, record)}")
    return "; ".join(obstacles) or f"run {wait.run.id!r} waits for runs that wait for it"


def _with_those_awaited(store: Store, number: int) -> Iterator[RunRecord]:
    """A run, its called children and the holder of its serial key, and so on from those."""
    found, numbers = {number}, [number]
    for number in numbers:
        record = store.runs.require(u64(number))
        yield record
        children = (run_index.find_run(store, id) for id in _state_of(store, record).children)
        awaited = [child.number for child in children if child is not None]
        awaited.append(run_index.first_in_line(store, record) or number)
        numbers += [other for other in awaited if other not in found]
        found.update(awaited)


def _need(store: Store, record: RunRecord) -> str:
    state = _state_of(store, record)
    if state.lifecycle.blocked is not None:
        return f"is blocked: {state.lifecycle.blocked}"
    if state.lifecycle.paused:
        return "is paused; resume it first"
    return f"waits for input {' and '.join(map(repr, state.graph.listeners))}; send it first"


def _state_of(store: Store, record: RunRecord) -> RunState:
    return RunLog(store, record.number).replay(Catalog(store))
