"""A run's decisions: state and message in, events out. No clock, randomness or I/O.

A decision that depends on its own earlier events is a generator; the caller folds each event
before it asks for the next.
"""

import zlib
from collections.abc import Callable, Iterator
from itertools import islice, zip_longest
from typing import cast

from perdure.actors.protocol import tasks
from perdure.actors.run.machine.items import is_large, parts
from perdure.actors.run.machine.node import FIRST_SETTLED, Node, Phase, Role
from perdure.actors.run.machine.state import RunState
from perdure.storage.schema import events, values
from perdure.storage.schema.events import RunEvent, RunStatus, Verdict
from perdure.storage.schema.graph import RetryPolicy
from perdure.storage.schema.values import MAX_VALUE_SIZE, ErrorInfo, Value

Events = Iterator[RunEvent]

DONE = tasks.Ending.DONE


def on_return(
    state: RunState,
    index: int,
    returned: tasks.Returned,
    value: Value,
    in_flight: tuple[int, ...],
    now: float,
) -> Events:
    ending = returned.ending
    if ending is DONE:
        yield events.StepCompleted(now, index, value)
    elif ending is tasks.Ending.CONTINUE:
        until = now + returned.delay if returned.delay else None
        yield events.StepContinued(now, index, value, until)
    elif ending is tasks.Ending.SKIP:
        yield events.StepSkipped(now, index, returned.reason)
    elif ending is tasks.Ending.FAIL:
        yield events.StepFailed(now, index, ErrorInfo("Fail", returned.reason))
    else:
        yield events.StepCompleted(now, index, value)
        if state.lifecycle.verdict is not None:
            return  # clean-up cannot decide the run again
        if ending is tasks.Ending.CANCEL:
            verdict = Verdict(RunStatus.CANCELLED, reason=returned.reason)
            yield events.RunDecided(now, verdict, by=index)
        elif ending is tasks.Ending.SUCCEED and state.lifecycle.chosen is None:
            yield events.ResultChosen(now, value, in_flight, index)


def on_raise(state: RunState, index: int, raised: tasks.Raised, now: float) -> RunEvent:
    node = state.nodes[index]
    policy = state.graph.spec(node).retry
    if raised.retry_after is not None:
        return events.StepRetrying(now, index, raised.error, now + raised.retry_after, False)
    if not raised.retryable or node.attempt >= policy.attempts:
        return _give_up(state, index, raised, now)
    seed = state.lifecycle.start.nonce + f"{index}/{node.round}/{node.attempt}".encode()
    until = now + backoff(policy, node.attempt, zlib.crc32(seed) / 2**32)
    return events.StepRetrying(now, index, raised.error, until, True)


def backoff(policy: RetryPolicy, attempt: int, chance: float) -> float:
    """The delay after a failed attempt. `chance`, from 0 to 1, places it within the jitter."""
    try:
        delay = min(policy.delay * policy.factor ** (attempt - 1), policy.max_delay)
    except OverflowError:
        delay = policy.max_delay if policy.delay else 0.0
    return min(delay * (1 + policy.jitter * (2 * chance - 1)), policy.max_delay)


def on_loss(state: RunState, index: int, lost: tasks.Lost, now: float) -> Events:
    node = state.nodes[index]
    # A second loss on a shared loop may be its own doing, even if nothing pointed to it.
    alone = lost.alone or (lost.counted and node.losses > 0)
    crashes = state.graph.spec(node).retry.crashes
    if lost.counted and node.losses + 1 >= crashes:
        message = f"it was lost {crashes} times; the last time, {lost.reason}"
        error = ErrorInfo("StepLost", values.storable(message))
        yield _give_up(state, index, tasks.Raised(error), now)
    else:
        yield events.StepLost(now, index, values.storable(lost.reason), lost.counted, alone)


def on_deadline(state: RunState, gated_for: float, gated: bool, now: float) -> Events:
    """Time behind a gate is given back only now, so that closing a gate touches no run."""
    lifecycle = state.lifecycle
    if lifecycle.wake_at is not None and (gated or gated_for > lifecycle.gated_for):
        # While the gate stays closed, look again ever more rarely, since each look is an event.
        rest = max(1.0, (gated_for - lifecycle.start.gated_for) / 100)
        by = max(gated_for - lifecycle.gated_for, now - lifecycle.wake_at + rest if gated else 0.0)
        yield events.DeadlineMoved(now, by, lifecycle.gated_for + by)
    if lifecycle.wake_at is not None and lifecycle.wake_at <= now:
        error = ErrorInfo(
            "WorkflowTimeout", f"the run outlasted its timeout of {lifecycle.timeout:g} s"
        )
        yield events.RunDecided(now, Verdict(RunStatus.FAILED, reason=str(error), error=error))


def prepare_to_gather(state: RunState, index: int) -> bool:
    """With one item left, encode ahead a part of a large map's results. True if none is to come."""
    node = state.nodes[index]
    if node.unmet != 1 or node.role is not Role.STEP or not is_large(len(node.item_range)):
        return True
    encoded = state.graph.encoded.setdefault(index, [])
    if (part := next(islice(parts(node.item_range), len(encoded), None), None)) is not None:
        encoded.append(_encode_part(state, part))
    return part is None


def on_gathered(
    state: RunState,
    index: int,
    fetch: Callable[[Value], bytes],
    stow: Callable[[bytes], Value],
    now: float,
) -> RunEvent:
    """Settle a map whose items have all settled."""
    node = state.nodes[index]
    if is_large(len(node.item_range)) and (whole := _join_inline(state, index)) is not None:
        return events.StepCompleted(now, index, stow(whole))
    encoded, size = [], 0
    for item in state.graph.items_of(node):
        if (value := _gathered_as(state, item)) is None:
            assert item.error is not None
            return events.StepFailed(now, index, item.error, item.exception)
        encoded.append(fetch(value))
        size += len(encoded[-1])
        if size > MAX_VALUE_SIZE:
            message = (
                f"the map's results come to {size} bytes or more; the limit is {MAX_VALUE_SIZE}"
            )
            return events.StepFailed(now, index, ErrorInfo("ValueTooLarge", message))
    return events.StepCompleted(now, index, stow(values.encode_list(encoded)))


def next_in_lifecycle(state: RunState, *, executing: bool, now: float) -> RunEvent | None:
    """The next step of the lifecycle that follows from the state alone."""
    lifecycle, graph = state.lifecycle, state.graph
    if state.spawns or state.cancels:
        return None
    if lifecycle.verdict is None:
        if graph.unsettled and not (state.first_failure is not None and state.plan.graph.fail_fast):
            return None
        return events.RunDecided(now, _verdict(state))
    if executing or graph.unsettled or lifecycle.closed_at is not None:
        return None
    if has_cleanup(state) and not lifecycle.cleaning_up:
        return events.CleanupBegan(now)
    return events.RunClosed(now)


def has_cleanup(state: RunState) -> bool:
    return state.needs_undo or state.plan.graph.on_finish is not None


def label(state: RunState, node: Node) -> str:
    return state.graph.label(node)


def _join_inline(state: RunState, index: int) -> bytes | None:
    """A large map's result, if no item's needs fetching."""
    items, ahead = state.nodes[index].item_range, state.graph.encoded.pop(index, ())
    pieces = [done or _encode_part(state, part) for part, done in zip_longest(parts(items), ahead)]
    whole = values.join_list(len(items), pieces) if all(pieces) else None
    return whole if whole and len(whole) <= MAX_VALUE_SIZE else None


def _encode_part(state: RunState, part: range) -> bytes:
    """Empty unless each of these items is gathered as an inline value."""
    items = state.nodes[part.start : part.stop]
    results = [item.result or _gathered_as(state, item) for item in items]
    is_inline = set(map(type, results)) == {bytes}
    return values.encode_piece(cast(list[bytes], results)) if is_inline else b""


def _gathered_as(state: RunState, item: Node) -> Value | None:
    """What stands for an item in its map's result. None if it is unsettled, or fails the map."""
    if item.phase < FIRST_SETTLED:
        return None
    if item.error is None or item.phase is not Phase.FAILED:
        return values.NONE if item.result is None else item.result
    return values.encode_error(item.error) if state.graph.spec(item).collect else None


def _give_up(state: RunState, index: int, raised: tasks.Raised, now: float) -> RunEvent:
    node = state.nodes[index]
    if state.graph.spec(node).retry.blocks and state.fails_the_run(node):
        return events.StepExhausted(now, index, raised.error)
    return events.StepFailed(now, index, raised.error, raised.exception, raised.call)


def _verdict(state: RunState) -> Verdict:
    if state.first_failure is not None:
        failed = state.nodes[state.first_failure]
        step = label(state, failed)
        where = f"step {step!r}" if failed.item is None else f"item {failed.item} of step {step!r}"
        reason = values.storable(f"{where} failed: {failed.error}")
        return Verdict(RunStatus.FAILED, None, reason, step, failed.error, failed.exception)
    result = state.lifecycle.chosen or state.nodes[state.plan.graph.result].result
    return Verdict(RunStatus.COMPLETED, result or values.NONE)
