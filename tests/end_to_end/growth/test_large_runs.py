"""No turn of the engine does work in proportion to a large run's size."""

import threading

import pytest

import perdure
from perdure import Queue, Workflow
from perdure.actors.run.machine.readiness import Readiness
from perdure.storage.schema import values
from perdure.testing import SimulatedSystem
from tests.support import DEADLINE, eventually

ITEMS = 3000
HOUR = 3600
FEW = 1500  # events, of more than twice `ITEMS`


def count_to(ctx):
    return list(range(ctx.input))


def all_but_last(ctx, value):
    return ctx.wait("go") if value == ctx.input - 1 else value


def same(ctx, value):
    return value


def mapping(item=all_but_last, **options):
    built = Workflow("map")
    built.step(count_to)
    built.map(item, over=count_to, name="item", **options)
    return built


def test_a_large_map_is_run_read_and_loaded_again_a_part_at_a_time(
    open_system, directory, turns, monkeypatch
):
    monkeypatch.setattr("perdure.actors.run.log.MANY_NODES", ITEMS)
    monkeypatch.setattr("perdure.actors.run.machine.items.ITEMS_PER_PART", 700)
    with open_system() as system:
        system.start(mapping(), ITEMS, id="map").wait(timeout=DEADLINE)
    assert turns.most("offered") <= 600

    run = open_system(mapping()).run("map")
    turns.clear()
    history = run.history()
    assert [event.number for event in history] == list(range(1, len(history) + 1))
    assert {event.item for event in history if event.kind == "step_completed"} >= {0, ITEMS - 2}
    assert turns.total("folded") == len(history)  # each page went on from the last
    assert [each.at for each in run.history(after=2500, limit=2000)] == [
        each.at for each in history[2500:4500]
    ]
    with perdure.connect(directory) as client:
        assert len(client.run("map").history()) == len(history)
    assert run.info().steps["item"].items == {"completed": ITEMS - 1, "waiting": 1}
    assert len(run.result("count_to")) == ITEMS
    run.send("go", -1)
    assert run.result(timeout=DEADLINE) == [*range(ITEMS - 1), -1]
    assert turns.most("folded") <= FEW


def test_a_large_map_is_read_a_part_at_a_time_for_its_retry(system, turns, monkeypatch):
    monkeypatch.setattr("perdure.actors.run.machine.items.ITEMS_PER_PART", 700)
    (run := system.start(mapping(), ITEMS)).wait(timeout=DEADLINE)
    turns.clear()
    with pytest.raises(perdure.RunNotClosed):
        run.retry()
    assert turns.total("folded") == 0
    run.cancel()
    turns.clear()
    retry = run.retry()
    assert retry.wait(DEADLINE).steps["item"].items == {"completed": ITEMS - 1, "waiting": 1}
    retry.send("go", -1)
    assert retry.result(timeout=DEADLINE) == [*range(ITEMS - 1), -1]
    assert turns.most("folded") <= FEW and turns.total("offered") <= 3


def last_one_sleeps(ctx, value):
    if value == ctx.input - 1:
        ctx.sleep(HOUR)
    return value


def test_a_large_map_is_read_a_part_at_a_time_for_its_timer(turns, monkeypatch):
    monkeypatch.setattr("perdure.actors.run.log.MANY_NODES", ITEMS)
    monkeypatch.setattr("perdure.actors.run.actor.LARGE_RUN", 2 * ITEMS)  # so it is let go
    with SimulatedSystem() as system:
        run = system.start(mapping(last_one_sleeps), ITEMS)
        system.advance(1)
        turns.clear()
        assert run.result() == list(range(ITEMS))
    assert turns.total("folded") > 2 * ITEMS and turns.most("folded") <= FEW


@pytest.mark.parametrize("room", ["in memory", "on disk"])
def test_a_large_map_that_was_ready_is_read_a_part_at_a_time_after_a_restart(
    open_system, turns, monkeypatch, room
):
    monkeypatch.setattr("perdure.actors.run.log.MANY_NODES", ITEMS)
    with open_system() as system:
        run = system.start(mapping(same, queue=Queue("q", rate=ITEMS - 1, per=HOUR)), ITEMS)
        eventually(lambda: system.stats().steps_completed == ITEMS)
        if room == "on disk":
            monkeypatch.setattr("perdure.actors.dispatch.tracker.MOST_LOADED", 0)
            run.pause()
            run.resume()
    turns.clear()
    assert open_system(mapping(same)).run(run.id).result(timeout=DEADLINE) == list(range(ITEMS))
    assert turns.total("folded") > 2 * ITEMS and turns.most("folded") <= FEW


def test_closing_waits_for_a_map_whose_nodes_are_being_made(open_system, monkeypatch):
    monkeypatch.setattr("perdure.actors.run.machine.items.ITEMS_PER_PART", 1)
    began, prepare = threading.Event(), Readiness.prepare_items
    monkeypatch.setattr(Readiness, "prepare_items", lambda *given: began.set() or prepare(*given))
    with open_system() as system:
        system.start(mapping(), ITEMS, id="map")
        assert began.wait(DEADLINE)
    kinds = {event.kind for event in open_system().run("map").history()}
    assert "map_expanded" in kinds and "step_lost" not in kinds


@pytest.mark.parametrize("room", ["in memory", "on disk"])
def test_items_that_wait_count_as_ready_through_a_pause_and_a_restart(
    open_system, monkeypatch, room
):
    if room == "on disk":
        monkeypatch.setattr("perdure.actors.dispatch.tracker.MOST_LOADED", 0)
    with open_system() as system:
        run = system.start(mapping(queue=Queue("daily", rate=1, per=86_400)), 300, id="map")
        eventually(lambda: system.stats().steps_ready == 299)
        run.pause()
        assert system.stats().steps_ready == 0
        run.resume()
        eventually(lambda: system.stats().steps_ready == 299)

    run = open_system(mapping()).run("map")
    run.send("go", -1)
    assert run.result(timeout=DEADLINE) == [*range(299), -1]


def test_starts_from_many_threads_are_spread_over_turns(system, turns):
    job = Workflow.sequence("job", [lambda ctx: None])
    system.register(job)
    threads = [threading.Thread(target=system.start_many, args=(job, range(250))) for _ in range(6)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()

    assert (turns.total("created"), turns.most("created")) == (1500, 250)


@pytest.mark.parametrize("odd_one", [7, b"x" * 100_000], ids=["inline", "in a blob"])
@pytest.mark.parametrize("part", [3, 20])
def test_a_large_maps_result_is_encoded_a_part_at_a_time(turns, monkeypatch, part, odd_one):
    monkeypatch.setattr("perdure.actors.run.machine.items.ITEMS_PER_PART", part)
    encode = values.encode_piece
    monkeypatch.setattr(values, "encode_piece", lambda x: turns[-1].update(["parts"]) or encode(x))
    with SimulatedSystem() as system:
        run = system.start(mapping(lambda ctx, value: odd_one if value == 7 else value), 192)
        assert run.result() == [*range(7), odd_one, *range(8, 192)]
    assert turns.total("parts") >= 192 // part - 1 and turns.most("parts") <= 2


@pytest.mark.parametrize("failing", [0, 1], ids=["the last returns", "the last fails"])
def test_so_is_one_with_failed_and_skipped_items(turns, monkeypatch, failing):
    def item(ctx, value):
        if value == 191:
            ctx.sleep(HOUR)
        if value % 2 == failing:
            raise ValueError(value)
        return perdure.Skip() if value % 3 == 0 else value

    def gathered():
        once = perdure.Retry(attempts=1)
        with SimulatedSystem() as system:
            run = system.start(mapping(item, on_error="collect", retry=once), 192)
            return [repr(each) for each in run.result()]

    in_one_turn = gathered()
    monkeypatch.setattr("perdure.actors.run.machine.items.ITEMS_PER_PART", 20)
    encode = values.encode_piece
    monkeypatch.setattr(values, "encode_piece", lambda x: turns[-1].update(["parts"]) or encode(x))
    assert gathered() == in_one_turn
    assert turns.total("parts") == 10 and turns.most("parts") <= 2
