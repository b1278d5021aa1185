"""Steps that read and write one key execute a bounded number of times, however many they are."""

import asyncio
import threading
from collections import Counter

import pytest

from perdure import Queue, Workflow, activity, current, workflow
from tests.support import DEADLINE, eventually


def increment(ctx):
    ctx.effects.put("total", str(int(ctx.kv.get("total") or 0) + 1))


def finish(system, runs, total):
    for run in runs:
        run.result(timeout=DEADLINE)
    assert system.kv.get("total") == b"%d" % total


def test_runs_that_increment_one_key_execute_at_most_three_times_each(open_system, signals):
    visits, system = Workflow("visits"), open_system(workers=6)

    @visits.step
    def visit(ctx):
        signals.set("ran", ctx.run_id)
        increment(ctx)

    finish(system, system.start_many(visits, range(200)), 200)
    assert max(Counter(signals.values("ran")).values()) <= 3


@pytest.mark.parametrize("queue", [None, Queue("some", concurrency=20)], ids=["free", "queued"])
def test_so_do_async_steps_that_all_read_at_once(anywhere, system, queue):
    visits, ran = Workflow("visits"), []

    @visits.step(executor="threads", queue=queue)
    async def visit(ctx):
        ran.append(ctx.run_id)
        ctx.effects.put("total", str(int(await ctx.aio.kv.get("total") or 0) + 1))

    finish(system, system.start_many(visits, range(60)), 60)
    assert 1 < max(Counter(ran).values()) <= 3
    assert "\0" not in system.stats().prometheus()


def test_so_do_the_items_of_a_map(system):
    counting, ran = Workflow("counting"), []
    counting.step(lambda ctx: list(range(60)), name="items", executor="threads")

    @counting.map(over="items", executor="threads")
    def count(ctx, item):
        ran.append(item)
        increment(ctx)

    finish(system, [system.start(counting)], 60)
    assert max(Counter(ran).values()) <= 3


def test_so_do_the_activities_of_plain_functions(anywhere, system):
    ran = []

    @activity
    def count(name):
        ran.append(name)
        increment(current())

    @workflow(executor="threads")
    def visit(number):
        count((number, "in"))
        count((number, "out"))

    finish(system, system.start_many(visit, range(40)), 80)
    assert max(Counter(ran).values()) <= 3


@pytest.mark.parametrize(("runs", "branches"), [(1, 60), (10, 10)])
def test_activities_in_branches_execute_a_linear_number_of_times(system, runs, branches):
    ran = []

    @activity
    async def count(name):
        ran.append(name)
        ctx = current()
        ctx.effects.put("total", str(int(await ctx.aio.kv.get("total") or 0) + 1))

    @workflow(executor="threads")
    async def visit(number):
        await asyncio.gather(*(count((number, branch)) for branch in range(branches)))

    finish(system, system.start_many(visit, range(runs)), runs * branches)
    assert len(ran) <= 3 * runs * branches


def test_steps_that_contest_two_keys_in_either_order_all_finish(system):
    moves = Workflow("moves")

    @moves.step(executor="threads")
    async def move(ctx):
        for key in ("total", "other")[:: 1 if ctx.input % 2 else -1]:
            ctx.effects.put(key, str(int(await ctx.aio.kv.get(key) or 0) + 1))

    finish(system, system.start_many(moves, range(60)), 60)
    assert system.kv.get("other") == b"60"


@pytest.mark.parametrize("ending", ["hangs", "is cancelled"])
def test_a_step_that_has_the_turn_does_not_hold_the_key_for_ever(system, monkeypatch, ending):
    length = 0.05 if ending == "hangs" else 2 * DEADLINE
    monkeypatch.setattr("perdure.actors.dispatch.key_queues.SHORTEST_TURN", length)
    slow, quick, has_read, may_end = Workflow("slow"), Workflow("quick"), [], threading.Semaphore(0)
    quick.step(increment, executor="threads")

    @slow.step(executor="threads")
    def dawdle(ctx):
        increment(ctx)
        has_read.append(True)
        assert may_end.acquire(timeout=DEADLINE)

    run = system.start(slow)
    eventually(lambda: has_read)
    finish(system, [system.start(quick)], 1)
    may_end.release()
    eventually(lambda: len(has_read) == 2)
    if ending == "is cancelled":
        run.cancel()
        may_end.release()
    finish(system, [system.start(quick)], 2)
    may_end.release(2)
    assert run.wait(DEADLINE).status == ("completed" if ending == "hangs" else "cancelled")
    assert system.kv.get("total") == (b"3" if ending == "hangs" else b"2")
