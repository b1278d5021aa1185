from msgspec.structs import replace

from perdure.actors.protocol.tasks import BeginActivity, Lost, Raised
from perdure.actors.run.machine.activities import next_label, on_begin, on_loss, on_raise
from perdure.storage.schema import events as e
from perdure.storage.schema.values import ErrorInfo
from tests.actors.run.machine.tools import ERROR, ONE, RETRY, fold, folded
from tests.actors.tables import table

NOW = 10
KEY, OTHER = "0/activity/0/pay", "0/activity/1/pay"
DUE, RUNNING, BACKOFF, LOST, EXHAUSTED = e.AttemptState
SITE = e.Site(label="pay")
DIED = ErrorInfo("StepLost", "died")


def change(state, *, key=KEY, site=None, until=None, policy=RETRY, **counts):
    entry = e.Entry(site=site, open=True, attempts=e.Attempts(policy, state, **counts), until=until)
    return e.EntryChanged(NOW, 0, key, entry)


def fails(error, exception=None):
    return e.EntryRecorded(NOW, 0, KEY, e.Entry(exception, error=error))


def step_lost(*, counted=False, alone=False):
    return e.StepLost(NOW, 0, "died", counted, alone)


BEGAN = change(RUNNING, site=SITE)

# fmt: off
LABELS = {
    "the first call has the activity's name": ([], "pay", "pay"),
    "later calls are counted": ([BEGAN], "pay", "pay#2"),
    "attempts are not": ([BEGAN, change(RUNNING, attempt=2)], "pay", "pay#2"),
    "the count outlasts a round": ([BEGAN, e.StepContinued(1, 0, b"s", None)], "pay", "pay#2"),
    "a step of that name is the first": ([], "a", "a#2"),
}

BEGINNINGS = {
    "the first attempt records the call": ([], True, BEGAN),
    "so does one that may not run yet": ([], False, change(DUE, site=SITE)),
    "but only once": ([change(DUE, site=SITE)], False, None),
    "a later one keeps the counts, and takes today's policy": (
        [change(LOST, site=SITE, attempt=2, losses=1, policy=replace(RETRY, attempts=9))], True,
        change(RUNNING, attempt=2, losses=1)),
}

ERRORS = {
    "the first is retried after the delay": (
        1, Raised(ERROR), change(BACKOFF, attempt=2, error=ERROR, until=11)),
    "the second after twice that": (
        2, Raised(ERROR), change(BACKOFF, attempt=3, error=ERROR, until=12)),
    "the last attempt's is the answer": (3, Raised(ERROR, exception=b"x"), fails(ERROR, b"x")),
    "so is one that is not retryable": (1, Raised(ERROR, retryable=False), fails(ERROR)),
    "RetryAfter needs no attempt": (
        3, Raised(ERROR, retry_after=7), change(BACKOFF, attempt=3, error=ERROR, until=17)),
    "no delay needs no timer": (1, Raised(ERROR, retry_after=0), change(BACKOFF, error=ERROR)),
}

LOSSES = {
    "with no activity running, it is the step's": (
        [change(BACKOFF, site=SITE)], True, [step_lost(counted=True)]),
    "otherwise it is that of each that runs": (
        [BEGAN, change(RUNNING, key=OTHER, site=SITE)], True,
        [*(change(LOST, key=key, losses=1, error=DIED) for key in (KEY, OTHER)), step_lost()]),
    "after the second, the step runs alone": (
        [change(RUNNING, site=SITE, losses=1)], True,
        [change(LOST, losses=2, error=DIED), step_lost(alone=True)]),
    "the last fails the call, and not the step": (
        [change(RUNNING, site=SITE, losses=2)], True,
        [fails(ErrorInfo("StepLost", "it was lost 3 times; the last time, died")),
         step_lost(alone=True)]),
    "a bystander's never does": (
        [change(RUNNING, site=SITE, losses=2)], False,
        [change(LOST, losses=2, error=DIED), step_lost()]),
}
# fmt: on


@table(LABELS)
def test_a_label(log, activity, expected):
    assert next_label(fold(ONE, log), activity) == expected


@table(BEGINNINGS)
def test_a_beginning(log, may_run, expected):
    begin = BeginActivity(KEY, e.Site(), "pay", RETRY)
    assert on_begin(fold(ONE, log), 0, begin, may_run=may_run, now=NOW) == expected


@table(ERRORS)
def test_an_error(attempt, raised, expected):
    attempts = e.Attempts(RETRY, RUNNING, attempt)
    assert on_raise(fold(ONE), 0, KEY, attempts, raised, bytes, NOW) == expected


@table(LOSSES)
def test_a_loss(log, counted, expected):
    state = fold(ONE, log)
    assert folded(state, on_loss(state, 0, Lost("died", counted), NOW)) == expected
