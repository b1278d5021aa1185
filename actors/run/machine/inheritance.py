"""What passes from one run to another, through a checkpoint or a retry."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import cast

from msgspec.structs import replace

from perdure.actors.protocol.errors import BadArgument
from perdure.actors.protocol.journal_keys import round_of
from perdure.actors.run.machine import partial_work
from perdure.actors.run.machine.items import is_large, parts
from perdure.actors.run.machine.node import Node, Phase, Role
from perdure.actors.run.machine.partial_work import Past
from perdure.actors.run.machine.plan import Plan
from perdure.actors.run.machine.state import NOTHING_INHERITED, RunState
from perdure.storage.schema.events import NO_ITEM, Inherited, KeptUndo, PartialWork
from perdure.storage.schema.values import NONE, Value, are_inline

Fetch = Callable[[Value], bytes]
DONE = (Phase.COMPLETED, Phase.SKIPPED)


def for_checkpoint(state: RunState, fetch: Fetch) -> dict[str, Inherited]:
    """The steps that are done, and were not undone nor rest on one that was."""
    with_undone_calls = {node.step for node in state.nodes if node.undo is not None}
    gone = state.plan.with_descendants(_undone(state) | with_undone_calls | _decider(state))
    undos, inherited = _undos_by_step(state), {}
    for step, (spec, node) in enumerate(zip(state.plan.steps, state.nodes, strict=False)):
        if node.phase in DONE and step not in gone:
            brought = _with_undos(state, _as_done(state, node, fetch), undos[step])
            inherited[spec.name] = _with_calls(brought, fetch)
    return inherited


def for_retry(past: Past, from_step: str | None, salt: int, fetch: Fetch) -> dict[str, Inherited]:
    """`salt` goes to the steps and calls whose work is to be done anew, and not merely finished."""
    state, plan = past.state, past.state.plan
    steps = state.nodes[: len(plan.steps)]
    calls_anew, anew = _calls_anew(past, from_step)
    unfinished = {step for step, node in enumerate(steps) if not _is_whole(state, node)}
    unfinished |= _decider(state)
    anew |= _undone(state)
    if from_step in plan.position:
        anew |= plan.with_descendants({plan.position[from_step]})
    again = plan.with_descendants(unfinished | anew | {state.nodes[i].step for i in calls_anew})
    anew |= {step for step in again - unfinished if not again.isdisjoint(plan.steps[step].after)}
    undos, inherited = _undos_by_step(state), {}
    for step, (spec, node) in enumerate(zip(plan.steps, steps, strict=True)):
        before = state.inherited(step)
        if step not in again:
            brought = replace(_as_done(state, node, fetch), salt=before.salt)
        elif step in anew or (spec.over is not None and not again.isdisjoint(spec.after)):
            # A map may get other items in the same places.
            inputs = partial_work.inputs_of(past, past.entries(step))
            partial = {NO_ITEM: PartialWork(inputs=inputs)} if inputs else {}
            brought = Inherited(salt=salt, partial=partial)
        else:
            brought = _as_unfinished(past, step, calls_anew, salt, fetch)
        if step not in anew and not state.needs_undo:
            brought = _with_undos(state, brought, undos[step])
        if brought != NOTHING_INHERITED:
            inherited[spec.name] = _with_calls(brought, fetch)
    return inherited


def collect_done_items(state: RunState, into: dict[int, dict[int, Value]]) -> Iterator[int]:
    """Work out `Past.done_items` ahead of `for_retry`. It yields the size of each part."""
    for step, node in enumerate(state.nodes[: len(state.plan.steps)]):
        if is_large(len(node.item_range)) and node.phase not in DONE:
            done: dict[int, Value] = {}
            for part in parts(node.item_range):
                done |= _results_of(state.nodes[part.start : part.stop])
                yield len(part)
            into[step] = done


def place(
    inherited: dict[str, Inherited], plan: Plan, stow: Callable[[bytes], Value]
) -> dict[int, Inherited]:
    """Fit what was inherited to a new run's graph, which may have lost some of those steps."""
    store = cast(Callable[[Value], Value], stow)  # between two runs, every value is whole
    return {
        plan.position[name]: replace(
            _with_calls(brought, store),
            result=None if brought.result is None else store(brought.result),
            items=brought.items
            if are_inline(brought.items.values())
            else {item: store(value) for item, value in brought.items.items()},
            arguments=brought.arguments
            if are_inline(brought.arguments)
            else [store(value) for value in brought.arguments],
        )
        for name, brought in inherited.items()
        if name in plan.position
    }


def _with_calls(brought: Inherited, convert: Callable[[Value], Value]) -> Inherited:
    """The same, with the values of its rounds and its calls converted."""
    return replace(
        brought,
        partial={
            item: partial_work.with_values(work, convert) for item, work in brought.partial.items()
        },
        undos=[
            replace(
                kept,
                undo=replace(kept.undo, arguments=convert(kept.undo.arguments)),
                result=kept.result and convert(kept.result),
            )
            for kept in brought.undos
        ],
    )


def _calls_anew(past: Past, from_step: str | None) -> tuple[dict[int, set[str]], set[int]]:
    """By node, the calls that were undone or are `from_step`; and the steps with no such record."""
    state, calls, steps = past.state, defaultdict[int, set[str]](set), set[int]()
    for name, owed in state.undos.items() if state.needs_undo else ():
        index, _, key = name.partition("/")
        rounds = past.rounds.get(int(index), {})
        if not owed.has_begun:
            continue
        if "/" in key and round_of(key) in rounds and key in rounds[round_of(key)].journal:
            calls[int(index)].add(key)
        else:  # an earlier run made the call
            steps.add(owed.step)
    if from_step is not None and from_step not in state.plan.position:
        node, key = _find_call(past, from_step)
        calls[node].add(key)
    return calls, steps


def _find_call(past: Past, label: str) -> tuple[int, str]:
    for index in (each for each in past.rounds if past.state.nodes[each].role is Role.STEP):
        for key, entry in past.entries(index).items():
            if entry.site is not None and entry.site.label == label:
                return index, key
    raise BadArgument(f"workflow {past.state.plan.graph.workflow!r} has no step {label!r}")


def _as_unfinished(
    past: Past, step: int, calls_anew: dict[int, set[str]], salt: int, fetch: Fetch
) -> Inherited:
    state, node = past.state, past.state.nodes[step]
    before, done = state.inherited(step), _done_items(past, node, fetch)
    partial = dict(before.partial)
    nodes = range(*node.items or (step, step + 1))
    fewer, more = sorted((nodes, past.rounds.keys()), key=len)
    for index in sorted(filter(more.__contains__, fewer)):  # the others have done nothing new
        item = NO_ITEM if (place := state.nodes[index].item) is None else place
        if index in calls_anew:
            done.pop(item, None)
        if (work := partial_work.of_node(past, index, calls_anew.get(index, ()), salt)) is not None:
            partial[item] = work
    partial = {item: work for item, work in partial.items() if item not in done}
    return Inherited(items=done, salt=before.salt, partial=partial)


def _undos_by_step(state: RunState) -> defaultdict[int, list[tuple[int, str]]]:
    """The place and the name, in `state.undos`, of each call that has begun."""
    found = defaultdict[int, list[tuple[int, str]]](list)
    for place, (name, owed) in enumerate(state.undos.items()):
        if owed.has_begun:
            found[owed.step].append((place, name))
    return found


def _with_undos(state: RunState, brought: Inherited, undos: list[tuple[int, str]]) -> Inherited:
    """Add the undos of the calls that stand, and that the new run will not ask for again."""
    kept, whole = [], brought.partial.get(NO_ITEM)
    for place, name in undos:
        owed, (index, _, key) = state.undos[name], name.partition("/")
        item = state.nodes[int(index)].item
        work = whole if item is None else brought.partial.get(item)
        if work is None or "/" not in key or round_of(key) < work.round:
            kept.append(KeptUndo(place, "", owed.undo, owed.result))
        elif key in work.journal:
            kept.append(KeptUndo(place, key, owed.undo, owed.result))
    return replace(brought, undos=kept)


def _as_done(state: RunState, node: Node, fetch: Fetch) -> Inherited:
    if node.result is None:
        return Inherited(skipped=True)
    to_undo = state.graph.items_of(node) if state.graph.spec(node).undoable else []
    return Inherited(
        fetch(node.result), arguments=[fetch(item.argument or NONE) for item in to_undo]
    )


def _is_whole(state: RunState, node: Node) -> bool:
    return node.phase in DONE and all(item.phase in DONE for item in state.graph.items_of(node))


def _undone(state: RunState) -> set[int]:
    undos = (state.graph.undo_of(step) for step in range(len(state.plan.steps)))
    return {undo.step for undo in undos if undo and (undo.executions or undo.items or undo.result)}


def _decider(state: RunState) -> set[int]:
    """The step that returned `Succeed` or `Cancel`. Skipping it would run what it had ruled out."""
    index = state.lifecycle.ended_early_by
    return set() if index is None else {state.nodes[index].step}


def _results_of(items: list[Node]) -> dict[int, Value]:
    return {item.item or 0: item.result or NONE for item in items if item.phase in DONE}


def _done_items(past: Past, node: Node, fetch: Fetch) -> dict[int, Value]:
    state = past.state
    if (done := (past.done_items or {}).get(node.step)) is None:
        done = _results_of(state.graph.items_of(node))
    if node.items and (decider := state.lifecycle.ended_early_by) is not None:
        done.pop(decider - node.items[0], None)
    if earlier := state.inherited(node.step).items:
        done = earlier | done
    if int in map(type, done.values()):
        done |= {place: fetch(value) for place, value in done.items() if type(value) is int}
    return done
