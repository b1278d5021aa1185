import pytest

from perdure.actors.protocol.errors import BadArgument, RunConflict
from perdure.actors.run.machine import repairs
from perdure.storage.schema import events as e
from tests.actors.run.machine.tools import (
    CANCELLED,
    CHAIN,
    CLEANING_UP,
    ERROR,
    EXPANDED,
    MAP,
    ONE,
    PAIR,
    RETRY,
    SAGA,
    UNDOABLE_MAP,
    answered,
    began,
    decided,
    done,
    failed,
    fold,
    folded,
    opens,
    retries,
    start,
    waits,
)
from tests.actors.tables import table

NOW = 10
KEY = "0/activity/0/pay"
DUE, RUNNING, BACKOFF, LOST, EXHAUSTED = e.AttemptState


def call(state, *, label="pay", until=None, cancelled=False, **counts):
    site, attempts = label and e.Site(label=label), e.Attempts(RETRY, state, error=ERROR, **counts)
    entry = e.Entry(site=site, open=True, attempts=attempts, until=until, cancelled=cancelled)
    return e.EntryChanged(NOW, 0, KEY, entry)


def spent(node):
    return e.StepExhausted(1, node, ERROR)


def settled(node, key=None):
    return e.StepSettled(1, node, b"by hand", key)


IN_DOUBT = start(failed_undo=e.FailedUndo(7, "old", "undo:a"))
UNDOING = [began(0), done(0), began(1), *CLEANING_UP]  # it begins with node 3
UNDOING_ITEMS = [*EXPANDED, began(2), began(3), *CLEANING_UP]  # their undos are nodes 6 and 7

# fmt: off
HOLDS = {
    "a backoff needs nobody": (ONE, [retries(0)], None),
    "a step that has spent its attempts does": (ONE, [spent(0)], "step 'a' failed: ValueError"),
    "an item is named": (MAP, [*EXPANDED, spent(3)], "item 1 of step 'each' failed"),
    "and so is a call": (ONE, [call(EXHAUSTED)], "activity 'pay' failed"),
    "the first comes first": (PAIR, [spent(1), spent(0)], "step 'b'"),
    "the next once that is settled": (PAIR, [spent(1), spent(0), settled(1)], "step 'a'"),
    "not a step that was woken": (ONE, [spent(0), e.StepWoke(1, 0)], None),
    "not a call that was settled": (ONE, [call(EXHAUSTED), settled(0, KEY)], None),
    "or given up on": (ONE, [call(EXHAUSTED), call(EXHAUSTED, cancelled=True)], None),
    "or whose step has ended": (PAIR, [call(EXHAUSTED), done(0)], None),
    "nothing in a run that is decided": (ONE, [spent(0), decided(CANCELLED)], None),
    "a failed undo holds a retry": (ONE, [IN_DOUBT], "'undo:a' of run 'old' failed"),
    "until that is settled": (ONE, [IN_DOUBT, e.RunUnblocked(1, settles_undo=True)], None),
    "but does not hold its clean-up": (ONE, [IN_DOUBT, decided(CANCELLED)], None),
}

FAILED_UNDOS = {
    "a failed step is not one": (SAGA, [failed(0)], None),
    "an undo is": (SAGA, [*UNDOING, failed(3)], "undo:b"),
    "until a person settles it": (SAGA, [*UNDOING, failed(3), settled(3)], None),
    "each must be": (SAGA, [*UNDOING, failed(3), failed(2), settled(2)], "undo:b"),
    "an item's counts": (UNDOABLE_MAP, [*UNDOING_ITEMS, failed(7)], "undo:each"),
}

RESUMES = {
    "each spent step is woken": ([spent(0), spent(1)], [e.StepWoke(NOW, 0), e.StepWoke(NOW, 1)]),
    "a spent call counts from 1 again": (
        [call(EXHAUSTED, attempt=3, losses=2)], [call(DUE, label=None)]),
    "backoffs go on": ([retries(1), call(BACKOFF, until=20)], []),
    "what was settled stays so": ([spent(1), settled(1), call(EXHAUSTED), settled(0, KEY)], []),
}

HURRIES = {
    "a step's backoff ends": ([retries(1)], [e.StepWoke(NOW, 1)]),
    "so does a call's, which keeps its count": (
        [call(BACKOFF, attempt=2, until=20)], [call(DUE, label=None, attempt=2)]),
    "sleeps go on": ([opens("0/sleep/0/", until=20), waits(1, until=20)], []),
    "so does the delay of a round": ([e.StepContinued(1, 0, b"state", 20)], []),
    "what is spent stays so": ([spent(1), call(EXHAUSTED)], []),
}

UNSETTLED = {
    "a ready step": (CHAIN, [], "a", None, (0, None)),
    "an item": (MAP, EXPANDED, "each", 1, (3, None)),
    "a map that has no items yet": (MAP, [done(0)], "each", None, (1, None)),
    "an open call": (ONE, [call(RUNNING)], "pay", None, (0, KEY)),
    "an undo whose turn is to come": (SAGA, UNDOING, "undo:a", None, (2, None)),
    "an undo that has failed": (SAGA, [*UNDOING, failed(3)], "undo:b", None, (3, None)),
    "an item's undo": (UNDOABLE_MAP, UNDOING_ITEMS, "undo:each", 1, (7, None)),
}

REFUSALS = {
    "an unknown name": (ONE, [], "typo", None, BadArgument, "has no step"),
    "a call that was not made": (ONE, [call(RUNNING)], "pay#2", None, BadArgument, "no activity"),
    "a call with its answer": (
        ONE, [call(RUNNING), answered(KEY)], "pay", None, RunConflict, "has ended"),
    "a step that is to come": (CHAIN, [], "b", None, RunConflict, "not been reached"),
    "a step of a queued run": (
        ONE, [start(queued_until=9)], "a", None, RunConflict, "not been reached"),
    "a step that has failed": (PAIR, [failed(0)], "a", None, RunConflict, "has ended"),
    "an item that is to come": (MAP, [], "each", 0, RunConflict, "not been reached"),
    "an item that there is not": (MAP, EXPANDED, "each", 2, BadArgument, "has no item"),
    "a whole map": (MAP, EXPANDED, "each", None, BadArgument, "which of its items"),
    "an item of a step": (ONE, [], "a", 0, BadArgument, "not a map"),
    "an undo that is done": (SAGA, [*UNDOING, done(3)], "undo:b", None, RunConflict, "has ended"),
    "the undo of a step that has none": (
        UNDOABLE_MAP, UNDOING_ITEMS, "undo:a", None, BadArgument, "has no step"),
}
# fmt: on


@table(HOLDS)
def test_what_needs_a_person(plan, log, expected):
    hold = repairs.hold_of(fold(plan, log))
    assert hold is None if expected is None else hold.reason.startswith(expected)


@table(FAILED_UNDOS)
def test_a_failed_undo(plan, log, expected):
    assert repairs.failed_undo(fold(plan, log)) == expected


@table(RESUMES)
def test_a_resume(log, expected):
    state = fold(PAIR, log)
    assert folded(state, repairs.on_resume(state, NOW)) == expected
    assert repairs.hold_of(state) is None


@table(HURRIES)
def test_retry_now(log, expected):
    state = fold(PAIR, log)
    assert folded(state, repairs.on_retry_now(state, NOW)) == expected


@table(UNSETTLED)
def test_what_may_be_completed_by_hand(plan, log, label, item, expected):
    assert repairs.find_unsettled(fold(plan, log), label, item) == expected


@table(REFUSALS)
def test_what_may_not(plan, log, label, item, error, message):
    with pytest.raises(error, match=message):
        repairs.find_unsettled(fold(plan, log), label, item)
