"""Whether time alone can end a wait, and what to tell the test when it cannot."""

from collections.abc import Iterator
from typing import Any

from perdure.actors import calls
from perdure.actors.engine import Engine
from perdure.storage import run_index
from perdure.storage.errors import PerdureError
from perdure.storage.records import RunRecord
from perdure.storage.table import u64


class EndlessWait(PerdureError, TimeoutError):
    """A wait on a simulated system that nothing would ever end."""


def obstacle(engine: Engine, wait: calls.Call[Any]) -> str | None:
    """What only the test can remove, or None if a timer may yet bring the wait to its end."""
    if not isinstance(wait, calls.AwaitRun | calls.AwaitStep | calls.ReadStream):
        return "the purge job cannot begin; the queue was stopped"
    obstacles = []
    for record in _with_those_awaited(engine, wait.run.number):
        if record.active or record.wake_at is not None:
            return None
        if record.stalled:
            obstacles.append(f"run {record.id!r} {_need(engine, record)}")
    return "; ".join(obstacles) or f"run {wait.run.id!r} waits for runs that wait for it"


def _with_those_awaited(engine: Engine, number: int) -> Iterator[RunRecord]:
    """A run, its called children and the holder of its serial key, and so on from those."""
    found, numbers = {number}, [number]
    for number in numbers:
        record = engine.store.runs.require(u64(number))
        yield record
        children = map(engine.runs.find, engine.runs.state_of(record).children)
        awaited = [child.number for child in children if child is not None]
        awaited.append(run_index.first_in_line(engine.store, record) or number)
        numbers += [other for other in awaited if other not in found]
        found.update(awaited)


def _need(engine: Engine, record: RunRecord) -> str:
    state = engine.runs.state_of(record)
    if state.life.blocked is not None:
        return f"is blocked: {state.life.blocked}"
    if state.life.paused:
        return "is paused; resume it first"
    return f"waits for input {' and '.join(map(repr, state.graph.listeners))}; send it first"
