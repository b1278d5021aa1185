from collections import deque

import msgspec

from perdure.actors.run.machine.node import Phase
from perdure.actors.run.machine.state import Frozen, RunState
from perdure.storage.schema import events as e
from tests.actors.run.machine.tools import (
    CANCELLED,
    CLEANING_UP,
    COLLECTING,
    COMPLETED,
    DIAMOND,
    EXPANDED,
    MAP,
    ONE,
    PAIR,
    SAGA,
    began,
    cancelled,
    decided,
    done,
    failed,
    fold,
    start,
    waits,
)
from tests.actors.tables import assert_has, table

PAUSED, BLOCKED = e.RunPaused(1), e.RunBlocked(1, "why")
SENT = [e.InputSent(1, "x", b"first"), e.InputSent(1, "x", b"second")]
RECEIVED = e.InputReceived(1, 0, "key", "x")
CALLED = e.EntryRecorded(1, 0, "key", e.Entry(child="c"))
ANSWERED = e.EntryRecorded(1, 0, "key", e.Entry(child="c", verdict=COMPLETED))

# fmt: off
STATES = {
    "a run with a ready node is running": (PAIR, [waits(0)], {"status": "running"}),
    "a run with none is waiting": (ONE, [waits(0)], {"status": "waiting"}),
    "a run that has not begun is queued": (ONE, [start(queued_until=5)], {"status": "queued"}),
    "paused hides queued": (ONE, [start(queued_until=5), PAUSED], {"status": "paused"}),
    "blocked hides paused": (ONE, [PAUSED, BLOCKED], {"status": "blocked"}),
    "a verdict hides blocked": (ONE, [decided(CANCELLED), BLOCKED], {"status": "cancelled"}),
    "input is kept in order": (ONE, SENT, {"inbox": {"x": deque([(1, b"first"), (2, b"second")])}}),
    "the oldest input is received first": (
        ONE, [*SENT, waits(0, "x"), RECEIVED],
        {"inbox": {"x": deque([(2, b"second")])}, "status": "running"}),
    "a name with no input left is forgotten": (ONE, [SENT[0], RECEIVED], {"inbox": {}}),
    "input that a cancelled wait had taken is back in its place": (
        ONE, [*SENT, waits(0, "x"), RECEIVED, cancelled("key")],
        {"inbox": {"x": deque([(1, b"first"), (2, b"second")])}}),
    "a called run is awaited": (
        ONE, [CALLED, waits(0)], {"children": {"c": (0, "key")}, "status": "waiting"}),
    "until it has ended": (
        ONE, [CALLED, waits(0), ANSWERED], {"children": {}, "status": "running"}),
    "the first failure is the one to blame": (PAIR, [failed(1), failed(0)], {"first_failure": 1}),
    "an item's failure is to blame": (MAP, [*EXPANDED, failed(3)], {"first_failure": 3}),
    "unless the map collects errors": (COLLECTING, [*EXPANDED, failed(3)], {"first_failure": None}),
    "an undo's failure is not to blame": (
        SAGA, [began(0), *CLEANING_UP, failed(2)], {"first_failure": None, "needs_undo": True}),
    "a run that completed needs no undo": (SAGA, [decided(COMPLETED)], {"needs_undo": False}),
}

AFTER_SUCCEED = {
    "a step in flight goes on": ([], Phase.READY),
    "it may complete": ([done(2)], Phase.COMPLETED),
    "it may not wait": ([waits(2)], Phase.PASSED_OVER),
    "it may not run again": ([e.StepLost(1, 2, "died", True)], Phase.PASSED_OVER),
}
# fmt: on


@table(STATES)
def test_the_state_is_the_same_folded_and_from_a_snapshot(plan, log, expected):
    state = fold(plan, log)
    assert_has(state, expected)
    assert_has(RunState.thaw(plan, msgspec.msgpack.decode(state.freeze(), type=Frozen)), expected)


@table(AFTER_SUCCEED)
def test_a_chosen_result_passes_over_all_but_the_steps_in_flight(log, phase):
    state = fold(DIAMOND, [done(0), done(1), e.ResultChosen(1, b"v", (2,), 1), *log])
    assert [node.phase for node in state.nodes[2:]] == [phase, Phase.PASSED_OVER]
