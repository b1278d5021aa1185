"""A run's news for its children and its caller takes no long turn, and is never lost."""

import pytest

import perdure
from perdure import RunCancelled, StorageError, Workflow
from perdure.actors.run.deferred_wakes import DeferredWakes
from perdure.actors.run.instance import RunInstance
from perdure.storage.backends.lmdb.backend import DirectoryBackend
from tests.support import DEADLINE, eventually

ITEMS = 400
PAGE = 50  # events
FEW = 600  # events in a turn; the map's log has several times as many

leaf = Workflow.sequence("leaf", [lambda ctx: ctx.wait("go")])


def call_leaf(ctx, value):
    return ctx.call(leaf, value)


def calling():
    built = Workflow("map")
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
        patch.setattr(DeferredWakes, "_wake_all", lambda _: (yield))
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
    assert middle.info().closed_at and system.run("top").info().closed_at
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
        patch.setattr(DeferredWakes, "add", lambda *_: None)
        (middle,) = system.runs(workflow="map")
        middle.cancel(kill=kill)
        assert system.count(workflow="leaf", status="waiting") == ITEMS
        with pytest.raises(TimeoutError):  # so whoever has its outcome can also retry it
            middle.result(timeout=0)

    monkeypatch.setattr(RunInstance, "cancel_children", lambda *a: kills.add(a[2]) or cancel(*a))
    system = reopen()
    eventually(lambda: system.run(middle.id).info().closed_at)
    assert (system.count(workflow="leaf", status="cancelled"), kills) == (ITEMS, {kill})


def test_a_childs_cancel_returns_once_its_caller_knows(reopen):
    child = next(reopen().runs(workflow="leaf"))
    assert child.cancel() and child.info().closed_at


@pytest.mark.parametrize("workflow", ["top", "leaf"])
def test_with_no_host_nothing_is_left_for_later(reopen, directory, monkeypatch, workflow):
    monkeypatch.setattr(DeferredWakes, "add", lambda *_: None)  # as if the process had exited
    with perdure.connect(directory) as client:
        (run := next(client.runs(workflow=workflow))).cancel()
        assert run.info().closed_at
        assert client.count(status="cancelled") == (ITEMS + 2 if workflow == "top" else 1)


def test_a_parent_of_many_can_be_cancelled_and_deleted_on_a_full_disk(reopen, monkeypatch):
    system, commit, spent = reopen(), DirectoryBackend.commit, []
    (middle,) = system.runs(workflow="map")

    def commit_on_reserve(backend, batch):
        if not spent:
            raise StorageError("the disk is full")
        commit(backend, batch)

    monkeypatch.setattr(DirectoryBackend, "commit", commit_on_reserve)
    monkeypatch.setattr(DirectoryBackend, "spend_reserve", lambda _: spent.append(True))
    monkeypatch.setattr(DirectoryBackend, "has_room", lambda _: False)
    assert middle.cancel() and spent
    middle.delete()
    assert system.count(workflow="leaf", status="cancelled") == ITEMS
