"""What passes from one run to another, through a checkpoint or a retry."""

from collections.abc import Callable
from typing import cast

from msgspec.structs import replace

from perdure.actors.run.node import Node, Phase
from perdure.actors.run.plan import Plan
from perdure.actors.run.state import RunState
from perdure.storage.events import Carried
from perdure.storage.values import Value

Fetch = Callable[[Value], bytes]
DONE = (Phase.COMPLETED, Phase.SKIPPED)


def for_checkpoint(state: RunState, fetch: Fetch) -> dict[str, Carried]:
    """The steps that are done, and were not undone nor rest on one that was."""
    gone = state.plan.with_descendants(_undone(state))
    return {
        spec.name: _as_done(node, fetch)
        for step, (spec, node) in enumerate(zip(state.plan.steps, state.nodes, strict=False))
        if node.phase in DONE and step not in gone
    }


def for_retry(state: RunState, rewind: int | None, salt: int, fetch: Fetch) -> dict[str, Carried]:
    """`salt` goes to the steps whose work is to be done anew, rather than merely finished."""
    plan, steps = state.plan, state.nodes[: len(state.plan.steps)]
    unfinished = {step for step, node in enumerate(steps) if not _is_whole(state, node)}
    anew = _undone(state) | plan.with_descendants(set() if rewind is None else {rewind})
    again = plan.with_descendants(unfinished | anew)
    anew |= again - unfinished
    carried = {}
    for step, (spec, node) in enumerate(zip(plan.steps, steps, strict=True)):
        before = state.carried(step)
        if step not in again:
            carried[spec.name] = replace(_as_done(node, fetch), salt=before.salt)
        elif step in anew or (node.items and not again.isdisjoint(spec.after)):
            carried[spec.name] = Carried(salt=salt)
        elif before.salt or spec.over is not None:
            items = _completed_items(state, node) if again.isdisjoint(spec.after) else {}
            carried[spec.name] = Carried(
                items={item: fetch(value) for item, value in items.items()}, salt=before.salt
            )
    return carried


def place(
    carried: dict[str, Carried], plan: Plan, stow: Callable[[bytes], Value]
) -> dict[int, Carried]:
    """Fit what was carried to a new run's graph, which may have lost some of those steps."""
    return {
        plan.position[name]: replace(
            brought,
            result=None if brought.result is None else stow(cast(bytes, brought.result)),
            items={item: stow(cast(bytes, value)) for item, value in brought.items.items()},
        )
        for name, brought in carried.items()
        if name in plan.position
    }


def _as_done(node: Node, fetch: Fetch) -> Carried:
    return Carried(skipped=True) if node.result is None else Carried(fetch(node.result))


def _is_whole(state: RunState, node: Node) -> bool:
    return node.phase in DONE and all(item.phase in DONE for item in state.graph.items_of(node))


def _undone(state: RunState) -> set[int]:
    undos = (state.graph.undo_of(step) for step in range(len(state.plan.steps)))
    return {undo.step for undo in undos if undo and (undo.executions or undo.items)}


def _completed_items(state: RunState, node: Node) -> dict[int, Value]:
    items = enumerate(state.graph.items_of(node))
    completed = {place: item.result for place, item in items if item.result is not None}
    return state.carried(node.step).items | completed
