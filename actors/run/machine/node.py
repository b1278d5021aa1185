"""The state machine of one node: a step, a map's item, an undo or `on_finish`. It is pure.

    PENDING -> READY                 all that it comes after has settled
    READY -> WAITING -> READY        suspended, or between two rounds
    READY -> RETRYING -> READY       a backoff, or the wait for a person once attempts are spent
    READY -> EXPANDED                a map, until its items have settled
    any -> a settled phase           final

A node stays READY while it executes, and when that execution is lost.
"""

from enum import IntEnum

from msgspec import Struct

from perdure.storage.schema import events
from perdure.storage.schema.events import Entry, UndoCall, Wait
from perdure.storage.schema.values import ErrorInfo, Value


class Role(IntEnum):
    """What a node is for."""

    STEP = 0
    UNDO = 1
    FINISH = 2
    CALL_UNDO = 3  # of one call of an activity


UNDOING = Role.UNDO, Role.CALL_UNDO


class Phase(IntEnum):
    """Where a node stands."""

    PENDING = 0
    READY = 1
    WAITING = 2
    RETRYING = 3
    EXPANDED = 4
    # Settled, from here on.
    COMPLETED = 5
    SKIPPED = 6  # it returned Skip
    FAILED = 7
    PASSED_OVER = 8  # it never got its turn
    CANCELLED = 9


# For code that runs for every step: on Python 3.11, `Phase.READY` costs as much as five calls.
PENDING, READY, WAITING, RETRYING = Phase.PENDING, Phase.READY, Phase.WAITING, Phase.RETRYING
EXPANDED, COMPLETED, FAILED = Phase.EXPANDED, Phase.COMPLETED, Phase.FAILED
STEP, UNDO = Role.STEP, Role.UNDO
FIRST_SETTLED = COMPLETED


class Node(Struct, array_like=True, gc=False):
    """The state of one thing that a run executes."""

    step: int
    unmet: int  # parents, or once expanded items, that have yet to settle
    role: Role = Role.STEP
    phase: Phase = Phase.PENDING

    # A map's items are nodes of their own.
    items: tuple[int, int] | None = None  # their range
    map: int | None = None
    item: int | None = None
    argument: Value | None = None

    running: bool = False
    executions: int = 0
    attempt: int = 1
    losses: int = 0
    alone: bool = False
    round: int = 0
    state: Value | None = None
    journal: dict[str, Entry] | None = None
    last_input: Value | None = None
    wait: Wait | None = None
    wait_order: int = 0
    wake_at: float | None = None

    result: Value | None = None
    error: ErrorInfo | None = None
    reason: str | None = None
    worker: str | None = None
    progress: tuple[int | float | None, int | float | None, str | None] | None = None
    started_at: float | None = None
    ended_at: float | None = None
    kept_as: Phase | None = None  # an earlier run settled it so; it does the same in its turn
    exception: bytes | None = None  # its `error` itself
    last_answer: int = 0  # the number of the last change to its journal that lets it go on
    accepted_until: int = 0  # calls recorded up to this change match whatever their arguments
    undo: UndoCall | None = None
    is_exhausted: bool = False
    has_inherited: bool = False

    @property
    def item_range(self) -> range:
        return range(0) if self.items is None else range(*self.items)


def apply(node: Node, event: events.NodeEvent) -> Phase | None:
    """Fold an event into a node, and return the phase that it must now enter, if any."""
    if type(event) is events.StepStarted:  # the commonest two are spared the slower `match`
        node.running, node.worker = True, event.worker
        node.executions += 1
        if node.started_at is None:
            node.started_at = event.at
        return None
    if type(event) is events.StepCompleted or type(event) is events.StepSettled:
        node.result, node.error = event.value, None
        return COMPLETED
    match event:
        case events.StepWoke():
            if node.is_exhausted:
                node.attempt, node.losses, node.is_exhausted = 1, 0, False
            return READY
        case events.StepProgressed():
            if event.call is None:
                node.progress = event.done, event.total, event.note
            return None
        case events.StepSkipped():
            node.reason, node.error = event.reason, None
            return Phase.SKIPPED
        case events.StepFailed():
            node.error, node.exception = event.error, event.exception
            return Phase.FAILED
        case events.StepRetrying():
            node.error, node.wake_at = event.error, event.until
            node.attempt += event.spends_attempt
            return Phase.RETRYING
        case events.StepLost():
            node.reason = event.reason
            node.losses += event.counted
            node.alone |= event.alone
            return Phase.READY
        case events.StepContinued():
            node.state, node.wake_at = event.value, event.until
            node.round += 1
            node.attempt, node.losses, node.journal, node.error = 1, 0, None, None
            return Phase.READY if event.until is None else Phase.WAITING
        case events.StepWaiting():
            node.wait, node.wake_at = event.wait, event.wait.until
            return Phase.WAITING
        case events.StepInherited():
            node.round, node.state, node.has_inherited = event.round, event.value, True
            return None
        case events.StepExhausted():
            node.error, node.is_exhausted = event.error, True
            return Phase.RETRYING
    raise TypeError(f"a node cannot apply {event!r}")
