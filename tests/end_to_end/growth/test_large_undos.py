"""A large map's undos are made a part at a time, which changes nothing that can be seen."""

import pytest

from perdure import NonRetryable, Workflow, connect
from perdure.actors.run.deferred_wakes import DeferredWakes
from perdure.actors.run.machine import items
from perdure.testing import SimulatedSystem
from tests.support import DEADLINE

ITEMS, PART = 120, 10


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(items, "ITEMS_PER_PART", PART)


def fail(ctx):
    raise NonRetryable("undo it")


def record_undo(ctx, value):
    ctx.effects.put(f"undone/{ctx.step}/{value}", "")


def maps(*, chained=False, undo=record_undo, last=fail):
    built = Workflow("maps")
    built.step(lambda ctx: list(range(ITEMS)), name="numbers")
    built.map(lambda ctx, value: value, name="a", over="numbers", undo=undo)
    built.map(lambda ctx, value: value, name="b", over="a" if chained else "numbers", undo=undo)
    built.step(last, name="last", after=["a", "b"])
    return built


def waiting_maps(**options):
    return maps(last=lambda ctx: ctx.wait("never"), **options)


def undone(info):
    return [info.cleanup[f"undo:{name}"].items for name in "ab"]


ALL_UNDONE = [{"completed": ITEMS}] * 2


@pytest.fixture
def turns(turns, monkeypatch):
    """Also counts the undos that are made."""
    check = items.was_dispatched
    monkeypatch.setattr(items, "was_dispatched", lambda n: turns[-1].update(["made"]) or check(n))
    return turns


@pytest.mark.parametrize("chained", [False, True])
def test_no_turn_makes_more_than_a_few_parts(open_system, turns, monkeypatch, chained):
    system = open_system()
    run = system.start(maps(chained=chained), id="maps")
    info, history = run.wait(DEADLINE), list(map(repr, run.history()))
    assert undone(info) == ALL_UNDONE and len(list(system.kv.scan("undone/"))) == 2 * ITEMS
    assert turns.total("made") >= 2 * ITEMS and turns.most("made") <= 3 * PART

    system.close()
    monkeypatch.setattr(items, "ITEMS_PER_PART", 3 * ITEMS)
    run = open_system().run("maps")
    assert (run.info(), list(map(repr, run.history()))) == (info, history)


@pytest.mark.parametrize("part", [PART, 3 * ITEMS])
@pytest.mark.parametrize("chained", [False, True])
def test_a_maps_items_are_undone_from_the_last(monkeypatch, chained, part):
    monkeypatch.setattr(items, "ITEMS_PER_PART", part)
    seen = []
    with SimulatedSystem() as system:
        system.start(maps(chained=chained, undo=lambda ctx, value: seen.append(value))).wait()
    assert seen == 2 * list(reversed(range(ITEMS)))


def test_news_from_many_children_makes_no_more_parts(turns):
    leaf = Workflow.sequence("leaf", [lambda ctx: ctx.wait("never")])
    built = waiting_maps()
    built.step(lambda ctx: list(range(30)), name="few")
    built.map(lambda ctx, value: ctx.call(leaf), name="calls", over="few")
    with SimulatedSystem([leaf]) as system:
        run = system.start(built)
        system.advance(1)
        run.cancel()
        assert undone(run.wait()) == ALL_UNDONE
    assert turns.most("made") <= 3 * PART


def test_small_maps_share_a_part(turns):
    built = Workflow("small")
    built.step(lambda ctx: [0], name="one")
    for number in range(5 * PART):
        built.map(lambda ctx, value: value, name=f"map{number}", over="one", undo=record_undo)
    built.step(fail, after=[f"map{number}" for number in range(5 * PART)])
    with SimulatedSystem() as system:
        system.start(built).wait()
    assert turns.most("made") >= PART // 2


def test_undos_go_on_from_the_last_after_loading_a_snapshot(open_system, signals, monkeypatch):
    monkeypatch.setattr("perdure.actors.run.log.FEWEST_EVENTS_PER_SNAPSHOT", 4)
    monkeypatch.setattr("perdure.actors.run.log.SNAPSHOT_BYTES_PER_EVENT", 10**6)

    def undo(ctx, value):
        if value == ITEMS // 2:
            signals.set("half-way")
            signals.wait("go on")

    built = maps(chained=True, undo=undo)
    system = open_system(workers=1)
    system.start(built, id="maps")
    signals.wait("half-way")
    system.close(0)
    signals.set("go on")
    (run := open_system(built, workers=1).run("maps")).wait(DEADLINE)
    order = [e.item for e in run.history() if (e.kind, e.step) == ("step_completed", "undo:b")]
    order.remove(ITEMS // 2)  # which was interrupted
    assert len(order) == ITEMS - 1 and order == sorted(order, reverse=True)


def test_a_run_stays_loaded_while_its_undos_are_made(monkeypatch):
    with SimulatedSystem() as system:
        run = system.start(waiting_maps())
        run.wait()
        monkeypatch.setattr("perdure.actors.run.actor.LARGE_RUN", 10 * ITEMS)  # else it lingers
        run.cancel()
        assert undone(run.wait()) == ALL_UNDONE


@pytest.mark.parametrize("host", ["closes", "is absent"])
def test_undoing_begins_after_a_restart(open_system, directory, monkeypatch, host):
    with monkeypatch.context() as patch:
        patch.setattr(DeferredWakes, "add", lambda *_: None)
        with open_system() as system:
            (run := system.start(waiting_maps(), id="maps")).wait(DEADLINE)
            if host == "closes":
                assert run.cancel() and not run.info().cleanup
        with connect(directory) as client:
            assert client.run("maps").cancel() == (host == "is absent")

    assert undone(open_system(waiting_maps()).run("maps").wait(DEADLINE)) == ALL_UNDONE


def test_what_a_cancelled_step_waited_for_is_neither_shown_nor_woken_while_undos_run():
    built = maps(undo=lambda ctx, value: ctx.sleep(60), last=lambda ctx: ctx.wait("go", timeout=30))
    with SimulatedSystem() as system:
        run = system.start(built)
        system.advance(1)
        assert run.info().steps["last"].waiting_for == "go"
        run.cancel()
        last = (info := run.wait()).steps["last"]
        kinds = [event.kind for event in run.history() if event.step == "last"]
    assert (last.status, last.waiting_for, last.wake_at) == ("cancelled", None, None)
    assert undone(info) == ALL_UNDONE and kinds == ["step_started", "step_waiting"]
