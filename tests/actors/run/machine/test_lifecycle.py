from perdure.actors.run.machine.lifecycle import Lifecycle
from perdure.storage.schema import events as e
from tests.actors.run.machine.tools import CANCELLED, decided, start
from tests.actors.tables import assert_has, table

# Each run starts at time 0 with a timeout of 10, at once or else queued until the time given.
# fmt: off
LOGS = {
    "a run begins as it starts": (None, [], {"began_at": 0, "wake_at": 10, "may_dispatch": True}),
    "a queued run has no deadline yet": (5, [], {"wake_at": None, "may_dispatch": False}),
    "the deadline counts from the beginning": (
        5, [e.RunBegan(6)], {"wake_at": 16, "may_dispatch": True}),
    "a pause stops dispatch and the deadline": (
        None, [e.RunPaused(2)], {"held": True, "wake_at": None, "may_dispatch": False}),
    "so does a block": (
        None, [e.RunBlocked(2, "why")], {"blocked": "why", "wake_at": None, "may_dispatch": False}),
    "the time of a pause is given back": (
        None, [e.RunPaused(2), e.RunResumed(5)], {"wake_at": 13, "may_dispatch": True}),
    "a pause and a block that overlap count once": (
        None, [e.RunPaused(2), e.RunBlocked(3, "why"), e.RunResumed(4), e.RunUnblocked(7)],
        {"wake_at": 15}),
    "a clock that was set back takes no time away": (
        None, [e.RunPaused(5), e.RunResumed(2)], {"wake_at": 10}),
    "a pause counts only from the beginning": (
        5, [e.RunPaused(1), e.RunBegan(6), e.RunResumed(8)], {"wake_at": 18}),
    "time behind a gate is given back": (
        None, [e.DeadlineMoved(10, 3, 4)], {"wake_at": 13, "gated_for": 4}),
    "a verdict ends a pause, the deadline and dispatch": (
        None, [e.RunPaused(1), decided(CANCELLED, by=2)],
        {"held": False, "wake_at": None, "may_dispatch": False, "ended_early_by": 2}),
    "a chosen result does not decide the run": (
        None, [e.ResultChosen(1, b"v", (), 2)],
        {"chosen": b"v", "ended_early_by": 2, "verdict": None}),
    "clean-up is dispatched": (
        None, [decided(CANCELLED), e.CleanupBegan(2)], {"may_dispatch": True}),
    "closing ends a block": (
        None, [decided(CANCELLED), e.RunBlocked(2, "why"), e.RunClosed(3)],
        {"closed_at": 3, "blocked": None}),
}

BEGINNINGS = {
    "not before its time": ([], 4, False),
    "at its time": ([], 5, True),
    "not twice": ([e.RunBegan(5)], 6, False),
    "not once it is decided": ([decided(CANCELLED)], 6, False),
}
# fmt: on


def life_after(log, queued_until):
    lifecycle = Lifecycle.begin(start(queued_until=queued_until), 10)
    for event in log:
        lifecycle.apply(event)
    return lifecycle


@table(LOGS)
def test_the_life_cycle_follows_its_events(queued_until, log, expected):
    assert_has(life_after(log, queued_until), expected)


@table(BEGINNINGS)
def test_a_queued_run_may_begin(log, now, expected):
    assert life_after(log, 5).may_begin(now) is expected
