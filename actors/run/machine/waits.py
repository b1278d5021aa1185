"""A run's decisions about suspensions, input and time. As in `decide`, they are pure."""

from collections.abc import Collection

from msgspec.structs import replace

from perdure.actors.protocol import tasks
from perdure.actors.protocol.errors import NotWaiting
from perdure.actors.run.machine.decide import Events
from perdure.actors.run.machine.node import Phase
from perdure.actors.run.machine.state import RunState
from perdure.storage.schema import events
from perdure.storage.schema.events import AttemptState, Entry, Wait
from perdure.storage.schema.values import Value


def on_open(state: RunState, index: int, call: tasks.OpenCall, now: float) -> Events:
    """Record a wait or a sleep, and answer it if it need not wait."""
    if state.journals.entry(index, call.key) is not None:
        return
    until = call.at if call.delay is None else now + call.delay
    inputs = call.site.inputs if call.site else ()
    has_input = any(name in state.inbox for name in inputs)
    # A wait with no time polls. A sleep of no time still lets other steps go first.
    is_over = until is not None and (until < now or (until == now and bool(inputs)))
    if is_over and not has_input:
        yield events.EntryRecorded(now, index, call.key, Entry(site=call.site))
    elif has_input or not call.only_if_answered:
        entry = Entry(site=call.site, open=True, until=None if has_input else until)
        yield events.EntryChanged(now, index, call.key, entry)
        yield from _take_input(state, index, call.key, inputs, now)


def on_suspend(state: RunState, index: int, suspended: tasks.Suspended, now: float) -> Events:
    node, opening = state.nodes[index], suspended.opening
    if opening is not None and state.journals.entry(index, opening.key) is None:
        until = opening.at if opening.delay is None else now + opening.delay
        entry = Entry(site=opening.site, open=True, until=until)
        yield events.EntryChanged(now, index, opening.key, entry)
    wait = _shown(state.journals.awaited(index))
    yield events.StepWaiting(now, index, wait)
    if node.phase is not Phase.WAITING:
        return
    # An answer may have come while the step was on its way out.
    if node.last_answer > suspended.seen or suspended.is_due or not wait.key:
        yield events.StepWoke(now, index)
    if opening is not None and opening.site is not None:
        yield from _take_input(state, index, opening.key, opening.site.inputs, now)


def on_cancel(state: RunState, index: int, key: str, now: float) -> Events:
    """The caller has given up on a call. Input that it had taken, unseen, goes to the next wait."""
    entry = state.journals.entry(index, key)
    if entry is None or entry.cancelled:
        return
    attempts = entry.attempts
    if attempts is not None and attempts.state is AttemptState.RUNNING:
        attempts = replace(attempts, state=AttemptState.DUE)
    kept = Entry(open=True) if entry.input is not None else stored(entry)
    yield events.EntryChanged(now, index, key, replace(kept, attempts=attempts, cancelled=True))
    if entry.input is not None and (wait := next(state.journals.listeners(entry.input[0]), None)):
        yield events.InputReceived(now, *wait, entry.input[0])


def on_reopen(state: RunState, index: int, key: str, now: float) -> Events:
    entry = state.journals.entry(index, key)
    if entry is not None and entry.cancelled:
        yield events.EntryChanged(now, index, key, replace(stored(entry), cancelled=False))
        if entry.open and entry.site is not None:
            yield from _take_input(state, index, key, entry.site.inputs, now)


def listener_for(state: RunState, name: str, step: str | None) -> tuple[int, str] | None:
    """The node and key of the wait that gets input sent under `name` now."""
    for index, key in state.journals.listeners(name):
        if step is None or state.graph.spec(state.nodes[index]).name == step:
            return index, key
    if step is not None:
        raise NotWaiting(
            f"step {step!r} is not waiting for {name!r} now; send it without `step` to have it kept"
        )
    return None


def on_input(name: str, value: Value, listener: tuple[int, str] | None, now: float) -> Events:
    yield events.InputSent(now, name, value)
    if listener is not None:
        yield events.InputReceived(now, *listener, name)


def on_time(state: RunState, now: float) -> Events:
    """End the sleeps, timeouts and backoffs that are due."""
    while (due := state.journals.next_timer()) is not None and due[0] <= now:
        _, index, key = due
        entry = state.journals.entry(index, key)
        if entry is None or entry.attempts is None:
            yield events.EntryRecorded(now, index, key, Entry())
        else:
            attempts = replace(entry.attempts, state=AttemptState.DUE)
            yield events.EntryChanged(now, index, key, Entry(open=True, attempts=attempts))
    while (timer := state.graph.next_timer()) is not None and timer[0] <= now:
        yield events.StepWoke(now, timer[1])


def stored(entry: Entry) -> Entry:
    """An entry as an event holds it: without what the fold adds or keeps."""
    return replace(entry, site=None, input=None, born=0, order=0)


def _take_input(
    state: RunState, index: int, key: str, names: Collection[str], now: float
) -> Events:
    """Give an open wait the earliest input that is kept under any of `names`."""
    kept = [name for name in names if name in state.inbox]
    if kept and (entry := state.journals.entry(index, key)) is not None and entry.open:
        earliest = min(kept, key=lambda name: state.inbox[name][0][0])
        yield events.InputReceived(now, index, key, earliest)


def _shown(awaited: list[tuple[str, Entry]]) -> Wait:
    """What a suspended step is shown to wait for: input, if it waits for any."""
    for key, entry in awaited:
        if entry.site is not None and entry.site.inputs:
            return Wait(key, entry.site.inputs[0], entry.until)
    return Wait(awaited[0][0], None, awaited[0][1].until) if awaited else Wait("")
