"""A run's decisions about the attempts of its steps' activities. As in `decide`, they are pure.

An activity runs inside its caller's execution, but has attempts, backoffs and losses of its own.
"""

import zlib
from collections.abc import Callable

from msgspec.structs import replace

from perdure.actors.protocol import tasks
from perdure.actors.protocol.journal_keys import label_of
from perdure.actors.run.machine import decide
from perdure.actors.run.machine.decide import Events, backoff
from perdure.actors.run.machine.state import RunState
from perdure.storage.schema import events
from perdure.storage.schema.events import Attempts, AttemptState, Entry, RunEvent
from perdure.storage.schema.values import ErrorInfo, Value, storable


def next_label(state: RunState, activity: str) -> str:
    """A step of the same name counts as the first call, so that no two share a label."""
    return label_of(activity, state.labels.get(activity, 0) + (activity in state.plan.position))


def on_begin(
    state: RunState, index: int, begin: tasks.BeginActivity, *, may_run: bool, now: float
) -> events.EntryChanged | None:
    """Record that an attempt begins or, without `may_run`, at least that the call was made."""
    entry = state.journals.entry(index, begin.key)
    if entry is not None and not may_run:
        return None
    attempts = (
        entry.attempts if entry and entry.attempts else Attempts(begin.policy, AttemptState.DUE)
    )
    if may_run:
        attempts = replace(attempts, policy=begin.policy, state=AttemptState.RUNNING)
    site = None if entry else replace(begin.site, label=next_label(state, begin.activity))
    return events.EntryChanged(
        now, index, begin.key, Entry(site=site, open=True, attempts=attempts)
    )


def running(state: RunState, index: int) -> dict[str, Attempts]:
    """A node's activities that are in the middle of an attempt, by key."""
    return {
        key: entry.attempts
        for key, entry in state.journals.awaited(index)
        if entry.attempts is not None and entry.attempts.state is AttemptState.RUNNING
    }


def on_raise(
    state: RunState,
    index: int,
    key: str,
    attempts: Attempts,
    raised: tasks.Raised,
    stow: Callable[[bytes], Value],
    now: float,
) -> RunEvent:
    policy, attempt = attempts.policy, attempts.attempt
    if raised.retry_after is not None:
        delay = raised.retry_after
    elif raised.retryable and attempt < policy.attempts:
        seed = state.lifecycle.start.nonce + f"{index}/{key}/{attempt}".encode()
        delay, attempt = backoff(policy, attempt, zlib.crc32(seed) / 2**32), attempt + 1
    elif blocked := _blocked(state, index, key, attempts, raised.error, now):
        return blocked
    else:
        exception = None if raised.exception is None else stow(raised.exception)
        return events.EntryRecorded(now, index, key, Entry(exception, error=raised.error))
    attempts = replace(attempts, state=AttemptState.BACKOFF, attempt=attempt, error=raised.error)
    entry = Entry(open=True, attempts=attempts, until=now + delay if delay else None)
    return events.EntryChanged(now, index, key, entry)


def on_call_lost(
    state: RunState, index: int, key: str, attempts: Attempts, lost: tasks.Lost, now: float
) -> RunEvent:
    crashes, losses = attempts.policy.crashes, attempts.losses + lost.counted
    if lost.counted and losses >= crashes:
        message = storable(f"it was lost {crashes} times; the last time, {lost.reason}")
        error = ErrorInfo("StepLost", message)
        blocked = _blocked(state, index, key, attempts, error, now)
        return blocked or events.EntryRecorded(now, index, key, Entry(error=error))
    error = ErrorInfo("StepLost", storable(lost.reason))
    attempts = replace(attempts, state=AttemptState.LOST, losses=losses, error=error)
    return events.EntryChanged(now, index, key, Entry(open=True, attempts=attempts))


def on_loss(state: RunState, index: int, lost: tasks.Lost, now: float) -> Events:
    """An execution was lost. If activities were running, the loss is theirs, not their step's."""
    if calls := running(state, index):
        alone = lost.alone or (lost.counted and any(each.losses for each in calls.values()))
        for key, attempts in calls.items():
            yield on_call_lost(state, index, key, attempts, lost, now)
        lost = tasks.Lost(lost.reason, counted=False, alone=alone)
    yield from decide.on_loss(state, index, lost, now)


def _blocked(
    state: RunState, index: int, key: str, attempts: Attempts, error: ErrorInfo, now: float
) -> events.EntryChanged | None:
    """The event by which a call that has spent its attempts waits for a person, if it does."""
    if not attempts.policy.blocks or state.lifecycle.verdict is not None:
        return None
    attempts = replace(attempts, state=AttemptState.EXHAUSTED, error=error)
    return events.EntryChanged(now, index, key, Entry(open=True, attempts=attempts))
