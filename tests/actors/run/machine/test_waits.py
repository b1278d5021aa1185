import pytest

from perdure.actors.protocol.errors import NotWaiting
from perdure.actors.protocol.tasks import OpenCall, Suspended
from perdure.actors.run.machine.waits import (
    listener_for,
    on_cancel,
    on_input,
    on_open,
    on_reopen,
    on_suspend,
    on_time,
)
from perdure.storage.schema import events as e
from tests.actors.run.machine.tools import (
    PAIR,
    RETRY,
    answered,
    cancelled,
    fold,
    folded,
    opens,
    retries,
    waits,
)
from tests.actors.tables import table

NOW = 10
X, X_OR_Y = e.Site(inputs=("x",)), e.Site(inputs=("x", "y"))
SENT_X, SENT_Y = e.InputSent(1, "x", b"v"), e.InputSent(1, "y", b"v")
TOOK_X = [SENT_X, opens("key", "x"), e.InputReceived(1, 0, "key", "x")]
CHOSEN = e.ResultChosen(1, b"chosen", (0,), 1)
FOR_INPUT = Suspended(0, OpenCall("key", X))
RECEIVED, WOKE = e.InputReceived(NOW, 0, "key", "x"), e.StepWoke(NOW, 0)


def changed(**fields):
    return e.EntryChanged(NOW, 0, "key", e.Entry(**fields))


def waiting(*wait):
    return e.StepWaiting(NOW, 0, e.Wait(*wait))


def attempts(state):
    return e.Attempts(RETRY, state, attempt=2)


def activity(state, until=None):
    return e.EntryChanged(1, 0, "key", e.Entry(open=True, attempts=attempts(state), until=until))


OPENED = changed(site=X, open=True)
SUSPENDED = [OPENED, waiting("key", "x")]

# fmt: off
OPENINGS = {
    "a duration becomes a time": ([], OpenCall("key", None, 5), [changed(open=True, until=15)]),
    "a time stays": ([], OpenCall("key", None, at=12), [changed(open=True, until=12)]),
    "one that has passed is answered": (
        [], OpenCall("key", None, at=9), [e.EntryRecorded(NOW, 0, "key", e.Entry())]),
    "a sleep of no time still waits": (
        [], OpenCall("key", None, 0), [changed(open=True, until=NOW)]),
    "a wait of no time polls": (
        [], OpenCall("key", X, 0), [e.EntryRecorded(NOW, 0, "key", e.Entry(site=X))]),
    "and takes what is there": ([SENT_X], OpenCall("key", X, 0), [OPENED, RECEIVED]),
    "of several names it takes the earliest input": (
        [SENT_Y, SENT_X], OpenCall("key", X_OR_Y),
        [changed(site=X_OR_Y, open=True), e.InputReceived(NOW, 0, "key", "y")]),
    "one that comes with a suspension is left": ([], OpenCall("key", X, only_if_answered=True), []),
    "unless it has its input": (
        [SENT_X], OpenCall("key", X, only_if_answered=True), [OPENED, RECEIVED]),
    "a call is opened once": ([opens("key", until=12)], OpenCall("key", None, 5), []),
}

SUSPENSIONS = {
    "a duration becomes a time": (
        [], Suspended(0, OpenCall("key", None, 5)),
        [changed(open=True, until=15), waiting("key", None, 15)]),
    "input under another name is left": ([SENT_Y], FOR_INPUT, SUSPENDED),
    "input that came meanwhile is received": ([SENT_X], FOR_INPUT, [*SUSPENDED, RECEIVED]),
    "an answer that came meanwhile wakes the step": (
        [opens("other"), answered("key")], Suspended(1), [waiting("other"), WOKE]),
    "one that it has seen does not": (
        [opens("other"), answered("key")], Suspended(2), [waiting("other")]),
    "a step that awaits nothing goes on": ([answered("key")], Suspended(1), [waiting(""), WOKE]),
    "so does one with an activity to begin": (
        [opens("key")], Suspended(1, is_due=True), [waiting("key"), WOKE]),
    "of several calls, a wait for input is shown": (
        [opens("sleep", until=12), opens("key", "x")], Suspended(2), [waiting("key", "x")]),
    "after Succeed it gets no input": ([SENT_X, CHOSEN], FOR_INPUT, SUSPENDED),
}

CANCELS = {
    "a call that was never recorded is left": ([], []),
    "a sleep keeps its time": (
        [opens("key", until=12)], [changed(open=True, until=12, cancelled=True)]),
    "a call is cancelled once": ([opens("key"), cancelled("key")], []),
    "a running activity is due again": (
        [activity(e.AttemptState.RUNNING)],
        [changed(open=True, attempts=attempts(e.AttemptState.DUE), cancelled=True)]),
    "an answer is kept": ([answered("key")], [changed(value=b"value", cancelled=True)]),
    "but input is given back": (TOOK_X, [changed(open=True, cancelled=True)]),
    "to the next wait, if there is one": (
        [*TOOK_X, opens("next", "x", node=1)],
        [changed(open=True, cancelled=True), e.InputReceived(NOW, 1, "next", "x")]),
}

REOPENINGS = {
    "a call that is not cancelled is left": ([opens("key", "x")], []),
    "a cancelled one waits again": ([opens("key", "x"), cancelled("key")], [changed(open=True)]),
    "and takes the input that came meanwhile": (
        [opens("key", "x"), cancelled("key"), SENT_X], [changed(open=True), RECEIVED]),
}

INPUTS = {
    "is kept if nobody waits for it": ([waits(0, "y")], None, []),
    "goes to the longest waiting": ([waits(1, "x"), waits(0, "x")], None, [1]),
    "goes to the step that it names": ([waits(1, "x"), waits(0, "x")], "a", [0]),
    "goes to a step that is still executing": ([opens("key", "x")], None, [0]),
    "passes a cancelled wait by": ([opens("key", "x"), cancelled("key"), waits(1, "x")], None, [1]),
}

TIMERS = {
    "nothing happens early": ([retries(0, 11), opens("key", until=11, node=1)], []),
    "a backoff ends on time": ([retries(0, 10)], [WOKE]),
    "the end of a wait is recorded": (
        [retries(0, 9), waits(1, "x", 8)], [e.EntryRecorded(NOW, 1, "key", e.Entry()), WOKE]),
    "the waits of one step end earliest first": (
        [opens("late", until=9), opens("early", until=8)],
        [e.EntryRecorded(NOW, 0, key, e.Entry()) for key in ("early", "late")]),
    "an activity is due after its backoff": (
        [activity(e.AttemptState.BACKOFF, until=9)],
        [changed(open=True, attempts=attempts(e.AttemptState.DUE))]),
}
# fmt: on


@table(OPENINGS)
def test_opening_a_call(log, call, expected):
    state = fold(PAIR, log)
    assert folded(state, on_open(state, 0, call, NOW)) == expected


@table(SUSPENSIONS)
def test_a_suspension(log, suspended, expected):
    state = fold(PAIR, log)
    assert folded(state, on_suspend(state, 0, suspended, NOW)) == expected


@table(CANCELS)
def test_cancelling_a_call(log, expected):
    state = fold(PAIR, log)
    assert folded(state, on_cancel(state, 0, "key", NOW)) == expected


@table(REOPENINGS)
def test_opening_a_call_again(log, expected):
    state = fold(PAIR, log)
    assert folded(state, on_reopen(state, 0, "key", NOW)) == expected


@table(INPUTS)
def test_an_input(log, to_step, receivers):
    state = fold(PAIR, log)
    assert folded(state, on_input("x", b"v", listener_for(state, "x", to_step), NOW)) == [
        e.InputSent(NOW, "x", b"v"),
        *(e.InputReceived(NOW, node, "key", "x") for node in receivers),
    ]


def test_input_for_a_step_that_is_not_waiting_is_refused():
    with pytest.raises(NotWaiting):
        listener_for(fold(PAIR, [waits(1, "x")]), "x", "a")


@table(TIMERS)
def test_a_timer(log, expected):
    state = fold(PAIR, log)
    assert folded(state, on_time(state, NOW)) == expected
