"""A run's news for its children and its caller takes no long turn, and is never lost."""

import pytest

import perdure
from perdure import RunCancelled, Workflow
from perdure.actors.run.instance import RunInstance
from perdure.actors.run.registry import RunRegistry
from tests.support import DEADLINE, eventually

ITEMS = 400
PAGE = 50  # events
FEW = 600  # events in a turn; the map's log has several times as many

leaf = Workflow.sequence("leaf", [lambda ctx: ctx.wait("go")])


def call_leaf(ctx, value):
    return ctx.call(leaf, value)


def calling(on_finish=None):
    built = Workflow("map", on_finish=on_finish)
    numbers = built.step(lambda ctx: list(range(ctx.input)), name="numbers")
    built.map(call_leaf, over=numbers, name="item")
    return built


top = Workflow.sequence("top", [lambda ctx: ctx.call("map", ctx.input)])


@pytest.fixture
def reopen(open_system, monkeypatch):
    """Opens a store in which `top` has called a map, whose items all wait for their children."""
    monkeypatch.setattr("perdure.actors.run.log.MANY_NODES", ITEMS)
    monkeypatch.setattr("perdure.actors.run.log.EVENTS_PER_PAGE", PAGE)
    with open_system(calling(), leaf) as system:
        system.start(top, ITEMS, id="top")
        eventually(lambda: system.count(status="waiting") == ITEMS + 2)
    return lambda **options: open_system(top, calling(), leaf, **options)


def test_a_childs_end_has_its_large_caller_read_a_part_at_a_time(reopen, turns):
    system = reopen(retention=0)  # so a result that is not passed on at once would be lost
    leaves = list(system.runs(workflow="leaf"))
    turns.clear()
    leaves[0].send("go", 7)
    eventually(lambda: system.stats().steps_completed == 2)
    assert turns.total("folded") > 2 * FEW and turns.most("folded") <= FEW

    for each in leaves[1:]:
        each.send("go", 7)
    eventually(lambda: system.count() == 0)
    assert system.stats().steps_failed == 0


def test_children_that_wait_for_their_caller_end_after_a_restart(reopen, monkeypatch):
    with monkeypatch.context() as patch, reopen() as system:
        patch.setattr(RunRegistry, "_load_and_wake", lambda *_: (yield))
        for each in (leaves := list(system.runs(workflow="leaf"))):
            each.send("go", 7)
        eventually(lambda: system.stats().steps_completed == ITEMS)
        with pytest.raises(TimeoutError):
            leaves[0].result(timeout=0)

    assert reopen().run("top").result(timeout=DEADLINE) == [7] * ITEMS


def test_a_cancel_goes_down_a_tree_a_part_at_a_time(reopen, turns):
    system = reopen()
    turns.clear()
    assert system.run("top").cancel()
    (middle,) = system.runs(workflow="map")
    middle.wait(timeout=DEADLINE)
    eventually(lambda: middle.info().closed_at)

    assert system.count(status="cancelled") == ITEMS + 2
    assert turns.most("folded") <= FEW
    assert not [each for each in middle.history() if "cancels" in each.kind]
    with pytest.raises(RunCancelled, match=f"its parent run {middle.id!r} ended"):
        next(system.runs(workflow="leaf")).result()


@pytest.mark.parametrize("kill", [False, True])
def test_cancelling_goes_on_after_a_restart(reopen, monkeypatch, kill):
    cancel, kills = RunInstance.cancel_children, set()
    with monkeypatch.context() as patch, reopen() as system:
        patch.setattr(RunInstance, "cancel_children", lambda *_: 0)
        (middle,) = system.runs(workflow="map")
        middle.cancel(kill=kill)
        assert system.count(workflow="leaf", status="waiting") == ITEMS
        assert middle.info().closed_at is None

    monkeypatch.setattr(RunInstance, "cancel_children", lambda *a: kills.add(a[2]) or cancel(*a))
    system = reopen()
    eventually(lambda: system.run(middle.id).info().closed_at)
    assert (system.count(workflow="leaf", status="cancelled"), kills) == (ITEMS, {kill})


def test_a_cancel_with_no_host_reaches_every_child(reopen, directory):
    with perdure.connect(directory) as client:
        client.run("top").cancel()
        eventually(lambda: client.count(status="cancelled") == ITEMS + 2)
