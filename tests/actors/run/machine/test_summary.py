from msgspec.structs import replace

from perdure.actors.run.machine.summary import summarise
from perdure.storage.schema import events as e
from perdure.storage.schema.records import BacklogPlace, Route, RunRecord
from tests.actors.run.machine.tools import (
    CLEANING_UP,
    FAILED,
    FINISHING,
    ONE,
    PAIR,
    TIMED,
    decided,
    done,
    fold,
    retries,
    start,
    waits,
)
from tests.actors.tables import assert_has, table

NEW = RunRecord(1, "id", "flow", None, 0, 0, e.RunStatus.RUNNING, active=True)
ACTIVE = {"active": True, "stalled": False}  # opening the store revives it
AT_REST = {"active": False, "stalled": False}
STALLED = {"active": False, "stalled": True}  # it cannot go on unaided

# The time is 2. The third cell says whether a step is executing.
# fmt: off
RECORDS = {
    "a ready step makes a run active": (ONE, [], False, ACTIVE | {"status": "running"}),
    "a backoff is a timer": (ONE, [retries(0, 5)], False, AT_REST | {"wake_at": 5}),
    "a wait for input stalls it": (ONE, [waits(0, "x")], False, STALLED | {"status": "waiting"}),
    "unless another step sleeps": (PAIR, [waits(0, "x"), waits(1, until=5)], False, AT_REST),
    "a pause stalls it": (ONE, [e.RunPaused(1)], False, STALLED),
    "but not while a step executes": (ONE, [e.RunPaused(1)], True, ACTIVE),
    "a block gives its reason": (ONE, [e.RunBlocked(1, "why")], False, STALLED | {"reason": "why"}),
    "a delay is a timer": (ONE, [start(queued_until=5)], False, AT_REST | {"wake_at": 5}),
    "a delay that is over is none": (ONE, [start(queued_until=1)], False, {"wake_at": None}),
    "the deadline wakes it if that comes first": (TIMED, [retries(0, 50)], False, {"wake_at": 10}),
    "or else the step's timer": (TIMED, [retries(0, 5)], False, {"wake_at": 5}),
    "with no clean-up the verdict shows at once": (
        ONE, [decided(FAILED)], False, ACTIVE | {"verdict": FAILED, "reason": "it broke"}),
    "clean-up holds the verdict back": (
        FINISHING, CLEANING_UP, False, ACTIVE | {"status": "failed", "verdict": None}),
    "blocked clean-up stays active": (
        FINISHING, [*CLEANING_UP, e.RunBlocked(1, "why")], False,
        {"active": True, "stalled": True}),
    "a closed run is at rest": (
        FINISHING, [*CLEANING_UP, done(1), e.RunClosed(2)], False,
        AT_REST | {"verdict": FAILED, "closed_at": 2}),
}
# fmt: on


@table(RECORDS)
def test_the_record_follows_the_state_and_is_then_left_alone(plan, log, executing, expected):
    state = fold(plan, log)
    record = summarise(NEW, state, executing=executing, now=2)
    assert_has(record, expected)
    assert summarise(record, state, executing=executing, now=2) is record


def test_a_run_that_could_be_replayed_leaves_quarantine():
    assert summarise(replace(NEW, quarantined=True), fold(ONE), executing=False, now=2) == NEW


def test_a_record_that_lags_behind_a_running_run_is_brought_up_to_date():
    place = BacklogPlace(Route("flow", "flow", "a", False, True, None), 0, 1, (0,))
    for lag in ({"active": False}, {"wake_at": 9}, {"tags": {"a": "b"}}, {"backlog": (place,)}):
        assert summarise(replace(NEW, **lag), fold(ONE), executing=True, now=2) == NEW
    waiting = summarise(NEW, fold(ONE), executing=False, now=2, backlog=(place,))
    assert_has(waiting, {"active": False, "backlog": (place,)})
