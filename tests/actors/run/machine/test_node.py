from perdure.actors.run.machine.node import Node, Phase, apply
from perdure.storage.schema import events as e
from tests.actors.run.machine.tools import ERROR
from tests.actors.tables import assert_has, table

WAIT = e.Wait("key", "answer", 9)
USED = {"attempt": 2, "losses": 1, "journal": {"key": e.Entry()}, "error": ERROR}

# fmt: off
EVENTS = {
    "a start is counted and changes no phase": (
        {}, e.StepStarted(5, 0, "w"),
        None, {"running": True, "worker": "w", "executions": 1, "started_at": 5}),
    "a second start keeps the time of the first": (
        {"executions": 1, "started_at": 1}, e.StepStarted(5, 0, "w"),
        None, {"executions": 2, "started_at": 1}),
    "progress changes no phase": (
        {}, e.StepProgressed(5, 0, 1, 2, "half"), None, {"progress": (1, 2, "half")}),
    "a result clears an earlier attempt's error": (
        USED, e.StepCompleted(5, 0, b"v"), Phase.COMPLETED, {"result": b"v", "error": None}),
    "a skip has a reason and no result": (
        USED, e.StepSkipped(5, 0, "why"),
        Phase.SKIPPED, {"reason": "why", "result": None, "error": None}),
    "a failure keeps its error": ({}, e.StepFailed(5, 0, ERROR), Phase.FAILED, {"error": ERROR}),
    "a retry spends an attempt and keeps the journal": (
        USED, e.StepRetrying(5, 0, ERROR, 9, True),
        Phase.RETRYING, USED | {"attempt": 3, "wake_at": 9}),
    "a retry that the step asked for spends none": (
        {}, e.StepRetrying(5, 0, ERROR, 9, False), Phase.RETRYING, {"attempt": 1}),
    "a loss spends a crash and no attempt": (
        {}, e.StepLost(5, 0, "died", True),
        Phase.READY, {"losses": 1, "attempt": 1, "reason": "died"}),
    "a bystander's loss spends nothing": (
        {}, e.StepLost(5, 0, "died", False), Phase.READY, {"losses": 0}),
    "a loss can make a node run alone": (
        {}, e.StepLost(5, 0, "died", True, True), Phase.READY, {"alone": True}),
    "a node that runs alone stays so": (
        {"alone": True}, e.StepLost(5, 0, "died", True), Phase.READY, {"alone": True}),
    "a new round keeps only its state": (
        USED, e.StepContinued(5, 0, b"s", None),
        Phase.READY,
        {"round": 1, "state": b"s", "attempt": 1, "losses": 0, "journal": None, "error": None}),
    "a delayed round waits": ({}, e.StepContinued(5, 0, b"s", 9), Phase.WAITING, {"wake_at": 9}),
    "a suspension waits until its time": (
        {}, e.StepWaiting(5, 0, WAIT), Phase.WAITING, {"wait": WAIT, "wake_at": 9}),
    "waking makes it ready": ({}, e.StepWoke(5, 0), Phase.READY, {}),
}
# fmt: on


@table(EVENTS)
def test_an_event_changes_a_node_and_names_its_next_phase(before, event, phase, after):
    node = Node(0, 0, phase=Phase.READY, **before)
    assert apply(node, event) is phase
    assert_has(node, after)
