from perdure.actors.run.machine.readiness import Readiness
from perdure.storage.schema import events as e
from tests.actors.run.machine.tools import (
    CANCELLED,
    CHAIN,
    CLEANING_UP,
    COMPLETED,
    DIAMOND,
    EXPANDED,
    FINISHING,
    MAP,
    PAIR,
    SAGA,
    UNDOABLE_MAP,
    began,
    decided,
    done,
    failed,
    fold,
    graph,
    retries,
    skipped,
    start,
    step,
    waits,
)
from tests.actors.tables import table

BOTH_RAN = [began(0), done(0), began(1), failed(1), *CLEANING_UP]
SAGA_WITH_FINISH = graph(step("a", undoable=True), on_finish=step("on_finish"))

# fmt: off
PHASES = {
    "only roots are ready at first": (DIAMOND, [], "ready pending pending pending"),
    "a result readies the children": (DIAMOND, [done(0)], "completed ready ready pending"),
    "a step waits for all its parents": (
        DIAMOND, [done(0), done(1)], "completed completed ready pending"),
    "a skip counts as a result": (
        DIAMOND, [done(0), done(1), skipped(2)], "completed completed skipped ready"),
    "a failure passes over all below it, and only those": (
        DIAMOND, [done(0), failed(1)], "completed failed ready passed_over"),
    "a settled node stays as it is": (PAIR, [done(0), e.StepWoke(1, 0)], "completed ready"),
    "a verdict cancels what has not settled": (
        CHAIN, [done(0), decided(CANCELLED)], "completed cancelled cancelled"),
    "a inherited step does not run": (
        CHAIN, [start(inherited={0: e.Inherited(b"v")})], "completed ready pending"),
    "a inherited step still waits for its turn": (
        CHAIN, [start(inherited={1: e.Inherited(skipped=True)})], "ready pending pending"),
    "and settles when that comes": (
        CHAIN, [start(inherited={1: e.Inherited(skipped=True)}), done(0)],
        "completed skipped ready"),
    "a map's items are nodes": (MAP, EXPANDED, "completed expanded ready ready"),
    "a inherited item does not run": (
        MAP, [start(inherited={1: e.Inherited(items={0: b"v"})}), *EXPANDED],
        "completed expanded completed ready"),
    "undo begins with the last step": (SAGA, BOTH_RAN, "completed failed pending ready"),
    "undo goes on past an undo that fails": (
        SAGA, [*BOTH_RAN, failed(3)], "completed failed ready failed"),
    "a step that never began is not undone": (
        SAGA, [began(0), done(0), *CLEANING_UP], "completed cancelled ready passed_over"),
    "only the items that began are undone": (
        UNDOABLE_MAP, [*EXPANDED, began(3), *CLEANING_UP],
        "completed cancelled cancelled cancelled pending expanded ready"),
    "on_finish waits for every undo": (
        SAGA_WITH_FINISH, [began(0), *CLEANING_UP], "cancelled ready pending"),
    "on_finish follows the last undo": (
        SAGA_WITH_FINISH, [began(0), *CLEANING_UP, done(1)], "cancelled completed ready"),
    "a run that completed has on_finish and no undo": (
        FINISHING, [done(0), decided(COMPLETED), e.CleanupBegan(1)], "completed ready"),
}

INDEXES = {
    "the longest waiting listens first": (
        PAIR, [waits(1, "x"), waits(0, "x")], {"listeners": {"x": [1, 0]}, "asleep": 0}),
    "a node that woke listens no more": (
        PAIR, [waits(0, "x"), e.StepWoke(1, 0)], {"listeners": {}, "ready": {0, 1}}),
    "the earliest timer is next": (
        PAIR, [waits(0, until=9), retries(1, 5)], {"timer": (5, 1), "asleep": 2, "ready": set()}),
    "the timer of a node that woke is dropped": (
        PAIR, [waits(0, until=9), retries(1, 5), e.StepWoke(1, 1)], {"timer": (9, 0), "asleep": 1}),
    "a map is not gathered while an item is out": (
        MAP, [*EXPANDED, done(2)], {"gathered": [], "unsettled": 2}),
    "a map is gathered however its items settled": (
        MAP, [*EXPANDED, done(2), failed(3)], {"gathered": [1], "unsettled": 1}),
    "an empty map is gathered at once": (
        MAP, [done(0), e.MapExpanded(1, 1, [])], {"gathered": [1]}),
}
# fmt: on


@table(PHASES)
def test_each_node_is_in_its_phase(plan, log, phases):
    assert [node.phase.name.lower() for node in fold(plan, log).nodes] == phases.split()


@table(INDEXES)
def test_the_indexes_are_the_same_live_and_restored(plan, log, expected):
    live = fold(plan, log).graph
    for readiness in (live, Readiness.restore(plan, live.nodes)):
        found = {
            "ready": set(readiness.ready),
            "listeners": {name: list(nodes) for name, nodes in readiness.listeners.items()},
            "asleep": readiness.asleep,
            "timer": readiness.next_timer(),
            "gathered": list(readiness.gathered),
            "unsettled": readiness.unsettled,
        }
        assert {name: found[name] for name in expected} == expected
