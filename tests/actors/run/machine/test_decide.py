from msgspec.structs import replace

from perdure.actors.protocol.tasks import Ending, Lost, Raised, Returned
from perdure.actors.run.machine.decide import (
    backoff,
    next_in_lifecycle,
    on_deadline,
    on_gathered,
    on_loss,
    on_raise,
    on_return,
)
from perdure.storage.schema import events as e
from perdure.storage.schema.values import NONE, ErrorInfo, encode_error, encode_list
from tests.actors.run.machine.tools import (
    CANCELLED,
    CLEANING_UP,
    COLLECTING,
    COMPLETED,
    ERROR,
    EXPANDED,
    FAILED,
    FINISHING,
    MAP,
    ONE,
    PAIR,
    RETRY,
    SAGA,
    TIMED,
    began,
    decided,
    done,
    failed,
    fold,
    folded,
    graph,
    retries,
    skipped,
    start,
    step,
)
from tests.actors.tables import table

NOW = 10
RESULT = e.StepCompleted(NOW, 0, b"v")
CHOSEN = e.ResultChosen(1, b"chosen", (0,), 1)
LOSS = e.StepLost(1, 0, "died", True)
TIMEOUT = ErrorInfo("WorkflowTimeout", "the run outlasted its timeout of 10 s")
TIMED_OUT = e.RunDecided(NOW, e.Verdict(e.RunStatus.FAILED, reason=str(TIMEOUT), error=TIMEOUT))
FAIL_FAST = graph(step("a"), step("b"), fail_fast=True)


def completes(result):
    return e.RunDecided(NOW, e.Verdict(e.RunStatus.COMPLETED, result))


def fails(where, name):
    reason = f"{where} failed: ValueError: declined"
    return e.RunDecided(NOW, e.Verdict(e.RunStatus.FAILED, None, reason, name, ERROR))


# fmt: off
RETURNS = {
    "a value completes the step": ([], Ending.DONE, 0, [RESULT]),
    "Continue begins a round": ([], Ending.CONTINUE, 0, [e.StepContinued(NOW, 0, b"v", None)]),
    "its delay counts from now": ([], Ending.CONTINUE, 5, [e.StepContinued(NOW, 0, b"v", 15)]),
    "Skip skips": ([], Ending.SKIP, 0, [e.StepSkipped(NOW, 0, "stop")]),
    "Fail is not retried": ([], Ending.FAIL, 0, [e.StepFailed(NOW, 0, ErrorInfo("Fail", "stop"))]),
    "Cancel decides the run": ([], Ending.CANCEL, 0, [RESULT, e.RunDecided(NOW, CANCELLED, by=0)]),
    "but not a second time": ([decided(FAILED)], Ending.CANCEL, 0, [RESULT]),
    "Succeed chooses the result": (
        [], Ending.SUCCEED, 0, [RESULT, e.ResultChosen(NOW, b"v", (1,), 0)]),
    "but only the first": ([CHOSEN], Ending.SUCCEED, 0, [RESULT]),
}

ERRORS = {
    "the first is retried after the delay": (
        0, Raised(ERROR), e.StepRetrying(NOW, 0, ERROR, 11, True)),
    "the second after twice that": (1, Raised(ERROR), e.StepRetrying(NOW, 0, ERROR, 12, True)),
    "the last attempt's fails the step": (2, Raised(ERROR), e.StepFailed(NOW, 0, ERROR)),
    "one that is not retryable fails it at once": (
        0, Raised(ERROR, retryable=False), e.StepFailed(NOW, 0, ERROR)),
    "RetryAfter needs no attempt": (
        2, Raised(ERROR, retry_after=7), e.StepRetrying(NOW, 0, ERROR, 17, False)),
}

BACKOFFS = {
    "grows by the factor": ({}, 4, 0.5, 8),
    "stops at the longest": ({}, 9, 0.5, 60),
    "survives an overflow": ({"factor": 2.0}, 5000, 0.5, 60),
    "stays zero through an overflow": ({"factor": 2.0, "delay": 0}, 5000, 0.5, 0),
    "is shortened by jitter": ({"jitter": 0.5}, 4, 0, 4),
    "is lengthened by jitter": ({"jitter": 0.5}, 4, 1, 12),
    "but not past the longest": ({"jitter": 0.5}, 9, 1, 60),
}

LOSSES = {
    "the first runs again": (0, True, e.StepLost(NOW, 0, "died", True, False)),
    "the second runs alone": (1, True, e.StepLost(NOW, 0, "died", True, True)),
    "the last fails the step": (
        2, True,
        e.StepFailed(NOW, 0, ErrorInfo("StepLost", "it was lost 3 times; the last time, died"))),
    "a bystander's never does": (2, False, e.StepLost(NOW, 0, "died", False, False)),
}

DEADLINES = {
    "fails the run on time": ([], 0, False, [TIMED_OUT]),
    "does not come early": ([e.DeadlineMoved(1, 1, 0)], 0, False, []),
    "stands still in a pause": ([e.RunPaused(1)], 0, False, []),
    "moves by the time behind a gate": ([], 4, False, [e.DeadlineMoved(NOW, 4, 4)]),
    "but not by such time before the start": ([start(gated_for=4)], 4, False, [TIMED_OUT]),
    "stays ahead while the gate is closed": ([], 0, True, [e.DeadlineMoved(NOW, 1, 1)]),
}

GATHERINGS = {
    "results keep the items' order": (
        MAP, [done(3, b"2"), done(2, b"1")], e.StepCompleted(NOW, 1, encode_list([b"1", b"2"]))),
    "a skipped item gives None": (
        MAP, [skipped(2), done(3, b"2")], e.StepCompleted(NOW, 1, encode_list([NONE, b"2"]))),
    "a failed item fails the map": (MAP, [done(2), failed(3)], e.StepFailed(NOW, 1, ERROR)),
    "unless it collects errors": (
        COLLECTING, [done(2, b"1"), failed(3)],
        e.StepCompleted(NOW, 1, encode_list([b"1", encode_error(ERROR)]))),
}

NEXT = {
    "nothing while a step is unsettled": (PAIR, [done(0)], False, None),
    "the result step's value completes the run": (
        PAIR, [done(1, b"b"), done(0, b"a")], False, completes(b"b")),
    "a skipped result step gives None": (ONE, [skipped(0)], False, completes(NONE)),
    "a chosen result comes first": (PAIR, [done(1), CHOSEN, done(0)], False, completes(b"chosen")),
    "a failure lets other steps finish": (PAIR, [failed(0)], False, None),
    "and then fails the run": (PAIR, [failed(0), done(1)], False, fails("step 'a'", "a")),
    "fail_fast does not wait": (FAIL_FAST, [failed(0)], True, fails("step 'a'", "a")),
    "a failed item is named": (
        MAP, [*EXPANDED, done(2), failed(3), failed(1)], False,
        fails("item 1 of step 'each'", "each")),
    "a decided run closes": (ONE, [decided(CANCELLED)], False, e.RunClosed(NOW)),
    "but not while a step executes": (ONE, [decided(CANCELLED)], True, None),
    "and not twice": (ONE, [decided(CANCELLED), e.RunClosed(1)], False, None),
    "a failed run is undone": (SAGA, [decided(FAILED)], False, e.CleanupBegan(NOW)),
    "a completed run is not": (SAGA, [decided(COMPLETED)], False, e.RunClosed(NOW)),
    "on_finish follows any verdict": (FINISHING, [decided(COMPLETED)], False, e.CleanupBegan(NOW)),
    "clean-up keeps the run open": (SAGA, [began(0), *CLEANING_UP], False, None),
    "until it has settled": (SAGA, [began(0), *CLEANING_UP, done(2)], False, e.RunClosed(NOW)),
}
# fmt: on


@table(RETURNS)
def test_a_return(log, ending, delay, expected):
    state, returned = fold(PAIR, log), Returned(b"v", ending, reason="stop", delay=delay)
    assert folded(state, on_return(state, 0, returned, b"v", (1,), NOW)) == expected


@table(ERRORS)
def test_an_error(earlier, raised, expected):
    assert on_raise(fold(ONE, [retries(0), e.StepWoke(1, 0)] * earlier), 0, raised, NOW) == expected


@table(BACKOFFS)
def test_a_backoff(policy, attempt, chance, seconds):
    assert backoff(replace(RETRY, **policy), attempt, chance) == seconds


def test_jitter_differs_by_node_and_is_the_same_on_replay():
    plan = graph(*(step(name, retry=replace(RETRY, jitter=0.5)) for name in "ab"))
    times = [on_raise(fold(plan), node, Raised(ERROR), NOW).until for node in (0, 0, 1)]
    assert times[0] == times[1] != times[2]


@table(LOSSES)
def test_a_loss(earlier, counted, expected):
    assert list(on_loss(fold(ONE, [LOSS] * earlier), 0, Lost("died", counted), NOW)) == [expected]


@table(DEADLINES)
def test_the_deadline(log, gated_for, gated, expected):
    state = fold(TIMED, log)
    assert folded(state, on_deadline(state, gated_for, gated, NOW)) == expected


@table(GATHERINGS)
def test_gathering_a_map(plan, log, expected):
    assert on_gathered(fold(plan, EXPANDED + log), 1, bytes, bytes, NOW) == expected


def test_a_map_whose_results_are_too_large_together_fails():
    state, half = fold(MAP, [*EXPANDED, done(2), done(3)]), bytes(2**25 + 1)
    assert on_gathered(state, 1, lambda value: half, bytes, NOW).error.type == "ValueTooLarge"


@table(NEXT)
def test_what_follows_from_the_state_alone(plan, log, executing, expected):
    assert next_in_lifecycle(fold(plan, log), executing=executing, now=NOW) == expected
