"""What passes from one run to another, through a checkpoint or a retry."""

from collections.abc import Callable
from typing import cast

from msgspec.structs import replace

from perdure.actors.run.machine.node import Node, Phase
from perdure.actors.run.machine.plan import Plan
from perdure.actors.run.machine.state import RunState
from perdure.storage.schema.events import Carried
from perdure.storage.schema.values import NONE, Value

Fetch = Callable[[Value], bytes]
DONE = (Phase.COMPLETED, Phase.SKIPPED)


def for_checkpoint(state: RunState, fetch: Fetch) -> dict[str, Carried]:
    """The steps that are done, and were not undone nor rest on one that was."""
    gone = state.plan.with_descendants(_undone(state) | _decider(state))
    return {
        spec.name: _as_done(state, node, fetch)
        for step, (spec, node) in enumerate(zip(state.plan.steps, state.nodes, strict=False))
        if node.phase in DONE and step not in gone
    }


def for_retry(state: RunState, rewind: int | None, salt: int, fetch: Fetch) -> dict[str, Carried]:
    """`salt` goes to the steps whose work is to be done anew, rather than merely finished."""
    plan, steps = state.plan, state.nodes[: len(state.plan.steps)]
    unfinished = {step for step, node in enumerate(steps) if not _is_whole(state, node)}
    unfinished |= _decider(state)
    anew = _undone(state) | plan.with_descendants(set() if rewind is None else {rewind})
    again = plan.with_descendants(unfinished | anew)
    anew |= again - unfinished
    carried = {}
    for step, (spec, node) in enumerate(zip(plan.steps, steps, strict=True)):
        before = state.carried(step)
        if step not in again:
            carried[spec.name] = replace(_as_done(state, node, fetch), salt=before.salt)
        elif step in anew or (spec.over is not None and not again.isdisjoint(spec.after)):
            carried[spec.name] = Carried(salt=salt)  # a map may get other items in the same places
        elif before.salt or spec.over is not None:
            carried[spec.name] = Carried(items=_done_items(state, node, fetch), salt=before.salt)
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
            arguments=[stow(cast(bytes, value)) for value in brought.arguments],
        )
        for name, brought in carried.items()
        if name in plan.position
    }


def _as_done(state: RunState, node: Node, fetch: Fetch) -> Carried:
    if node.result is None:
        return Carried(skipped=True)
    to_undo = state.graph.items_of(node) if state.graph.spec(node).undoable else []
    return Carried(fetch(node.result), arguments=[fetch(item.argument or NONE) for item in to_undo])


def _is_whole(state: RunState, node: Node) -> bool:
    return node.phase in DONE and all(item.phase in DONE for item in state.graph.items_of(node))


def _undone(state: RunState) -> set[int]:
    undos = (state.graph.undo_of(step) for step in range(len(state.plan.steps)))
    undone = {undo.step for undo in undos if undo and (undo.executions or undo.items)}
    return undone | {node.step for node in state.nodes if node.undo and node.executions}


def _decider(state: RunState) -> set[int]:
    """The step that returned `Succeed` or `Cancel`. Skipping it would run what it had ruled out."""
    index = state.life.ended_early_by
    return set() if index is None else {state.nodes[index].step}


def _done_items(state: RunState, node: Node, fetch: Fetch) -> dict[int, Value]:
    first = node.items[0] if node.items else 0
    done = {
        place: item.result or NONE
        for place, item in enumerate(state.graph.items_of(node))
        if item.phase in DONE and first + place != state.life.ended_early_by
    }
    return {place: fetch(value) for place, value in (state.carried(node.step).items | done).items()}
