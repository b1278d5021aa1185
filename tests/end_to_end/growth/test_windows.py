"""Only the first of a large run's ready nodes have executions, whatever they wait for."""

import asyncio
import re

import pytest

from perdure import Continue, Queue, Workflow, activity, current
from perdure.actors.dispatch.tracker import TaskTracker
from perdure.actors.run import windows
from perdure.testing import SimulatedSystem
from tests.end_to_end.dispatch.conftest import shrink
from tests.support import DEADLINE, eventually

ITEMS, WINDOW = 200, 8
DAILY = Queue("daily", rate=1, per=86_400)


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr("perdure.actors.run.windows.WINDOW", WINDOW)


def mapping(item, items=ITEMS, **options):
    built = Workflow("map")
    built.step(lambda ctx: list(range(items)), name="numbers")
    built.map(item, over="numbers", name="item", **options)
    return built


@activity(queue=DAILY)
def rated(value):
    return value


def test_items_that_wait_for_an_activitys_queue_have_few_executions(anywhere, monkeypatch):
    offer, held = TaskTracker.offer, []

    def counted(tracker, execution, *arguments, **options):
        offer(tracker, execution, *arguments, **options)
        held.append(len(tracker.owned_by(execution.owner)))

    monkeypatch.setattr(TaskTracker, "offer", counted)
    with SimulatedSystem() as system:
        run = system.start(mapping(lambda ctx, value: rated(value) if value % 2 else value))
        system.advance(1)
        assert run.info().steps["item"].items == {"completed": 101, "pending": 99}
        ready = 'perdure_workflow_steps_ready{workflow="map",queue="daily"} 99\n'
        assert ready in system.stats().prometheus()
        run.pause()
        run.resume()
        assert run.result() == list(range(ITEMS))
    assert max(held) <= 5 * WINDOW


def test_they_go_on_after_a_restart(anywhere, open_system):
    def calling(queue):
        call = activity(queue=queue, name="rated")(lambda value: value)
        return mapping(lambda ctx, value: call(value), items=40)

    with open_system() as system:
        system.start(calling(DAILY), id="map")
        eventually(lambda: 'queue="daily"} 39\n' in system.stats().prometheus())

    run = open_system(calling(Queue("daily", concurrency=2))).run("map")
    assert run.result(timeout=DEADLINE) == list(range(40))


@activity(queue=DAILY)
async def slow(value):
    return value


def test_a_deferred_item_leaves_the_queue_when_another_branch_has_its_answer(anywhere):
    async def race(ctx, value):
        branches = [asyncio.create_task(each) for each in (slow(value), current().aio.sleep(60))]
        await asyncio.wait(branches, return_when=asyncio.FIRST_COMPLETED)
        for branch in branches:
            branch.cancel()

    with SimulatedSystem() as system:
        run = system.start(mapping(race, items=40))
        system.advance(61)
        assert (run.status, system.stats().steps_ready) == ("completed", 0)


def test_items_that_loop_do_not_keep_their_windows_turn():
    ended = []
    looping = mapping(lambda ctx, value: None if ended or ctx.round == 20 else Continue(), items=40)
    other = Workflow.sequence("other", [lambda ctx: ended.append(True)])
    looping.step(lambda ctx: ctx.spawn(other), name="starter", after="numbers")
    with SimulatedSystem([other]) as system:
        (run := system.start(looping)).wait()
        rounds = sum(event.kind == "step_continued" for event in run.history())
    assert 0 < rounds <= 3 * 40


def test_items_reach_an_activitys_queue_in_their_order():
    served = []

    @activity(queue=DAILY)
    async def serve(value):
        served.append(value)

    async def item(ctx, value):
        await serve(value)

    with SimulatedSystem() as system:
        system.start(mapping(item)).result()
    assert served == list(range(ITEMS))


def test_items_that_wake_together_neither_starve_another_run_nor_seem_to_wait_for_ever():
    queue = Queue("slow", rate=1, per=4)  # so 40 items take 160 s
    polling = mapping(lambda ctx, value: Continue(delay=60 - clock() % 60), items=40, queue=queue)
    other = Workflow("other")
    other.step(lambda ctx: None, name="only", queue=queue)
    with SimulatedSystem() as system:

        def clock():
            return system.now.timestamp()

        system.start(polling)
        system.advance(1000)
        age = re.search(
            r"\nperdure_oldest_ready_step_age_seconds (.*)", system.stats().prometheus()
        )
        assert 0 < float(age[1]) <= 160
        run = system.start(other)
        system.advance(170)
        assert run.status == "completed"


def test_deferred_items_count_once_however_often_they_wake_and_not_once_settled():
    async def item(ctx, value):
        async def beat():
            while value == 30:
                await ctx.aio.sleep(60)

        await asyncio.gather(slow(value), beat())

    with SimulatedSystem() as system:
        run = system.start(mapping(item, items=40))
        system.advance(630)
        assert system.stats().steps_ready == 39
        run.complete_step("item", None, item=35)
        assert system.stats().steps_ready == 38


def test_a_map_is_split_without_waiting_for_its_items_queue():
    built = mapping(lambda ctx, value: value, queue=DAILY, items=3 * WINDOW)
    for name in "xy":
        built.step(lambda ctx: None, name=name, after="numbers", queue=DAILY)
    built.step(lambda ctx: ctx.sleep(5) or [], name="none")
    built.map(lambda ctx, value: value, over="none", name="empty", queue=DAILY)
    with SimulatedSystem() as system:
        run = system.start(built)
        system.advance(10)
        assert run.info().steps["empty"].status == "completed"


def test_a_run_with_very_many_ready_items_stays_loaded_in_a_crowd(monkeypatch, work):
    shrink(monkeypatch, loaded=0)
    monkeypatch.setattr("perdure.actors.run.machine.items.ITEMS_PER_PART", 2 * WINDOW)
    monkeypatch.setattr("perdure.actors.run.actor.LARGE_RUN", 2 * ITEMS)  # else it lingers
    with SimulatedSystem() as system:
        system.start(mapping(lambda ctx, value: rated(value))).result()
    assert work["folded"] <= 10 * ITEMS


def counting(begun, ahead):
    """An item that increments one key, and notes how many have begun but not committed."""

    async def count(ctx, value):
        begun.add(value)
        total = int(await ctx.aio.kv.get("total") or 0)
        ahead.append(len(begun) - total)
        ctx.effects.put("total", str(total + 1))

    return count


def test_a_map_holds_back_its_own_items_while_many_wait_for_a_key(anywhere):
    begun, ahead, beside = set(), [], []

    async def other(ctx, value):
        beside.append(len(begun))

    built = mapping(counting(begun, ahead))
    built.step(lambda ctx: list(range(20)), name="more", after="numbers")
    built.map(other, over="more")
    with SimulatedSystem() as system:
        system.start(built).wait()
        assert system.kv.get("total") == b"%d" % ITEMS
    assert WINDOW < max(ahead) <= 8 * WINDOW
    assert len(beside) == 20 and max(beside) < ITEMS / 2


def test_a_map_that_is_held_back_for_a_key_stays_so_in_a_crowd(monkeypatch):
    shrink(monkeypatch, loaded=0)
    begun, ahead = set(), []

    with SimulatedSystem() as system:
        system.start(mapping(counting(begun, ahead), queue=Queue("slow", rate=50, per=1))).wait()
        assert system.kv.get("total") == b"%d" % ITEMS
    assert WINDOW < max(ahead) <= 5 * WINDOW


def test_maps_that_contest_one_key_all_finish(anywhere, system):
    async def count(ctx, value):
        ctx.effects.put("total", str(int(await ctx.aio.kv.get("total") or 0) + 1))

    for run in system.start_many(mapping(count, items=60, executor="threads"), range(4)):
        run.result(timeout=DEADLINE)
    assert system.kv.get("total") == b"240" and system.stats().actor_restarts == 0


def test_very_many_ready_items_are_sorted_into_windows_over_several_turns(turns, monkeypatch):
    monkeypatch.setattr("perdure.actors.run.offers.OFFERS_PER_TURN", 20)
    defer = windows.defer
    monkeypatch.setattr(
        windows,
        "defer",
        lambda run, ready: turns[-1].update(sorted=len(ready)) or defer(run, ready),
    )
    with SimulatedSystem() as system:
        run = system.start(mapping(lambda ctx, value: value, queue=DAILY))
        system.advance(1)
        run.pause()
        run.resume()
        system.advance(1)
        assert system.stats().steps_ready == ITEMS - 1
        assert run.result() == list(range(ITEMS))
    assert turns.most("sorted") <= 3 * 20
