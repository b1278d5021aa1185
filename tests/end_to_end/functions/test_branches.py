"""Concurrent branches and races, in async functions and in async steps."""

import asyncio
import contextlib
from datetime import timedelta

import anyio.to_thread
import pytest

from perdure import Queue, Retry, WaitTimeout, Workflow, activity, current, workflow
from perdure.testing import SimulatedSystem
from tests.end_to_end.durable.support import NEVER, closed, reaches, result_of, workflow_of
from tests.support import eventually

HOUR = timedelta(hours=1)


@pytest.fixture(params=["function", "step"])
def define(request):
    def define(body):
        if request.param == "function":
            return workflow(name="body")(body)

        async def step(ctx):
            return await body()

        return workflow_of(step, executor="processes")

    return define


@pytest.fixture(params=[0, 20], ids=["replayed", "parked"])
def warm_up(request):
    """Makes a function's journal long enough, or not, for it to be parked when it waits."""

    calls = request.param

    async def warm_up():
        for _ in range(calls):
            await current().aio.now()

    return warm_up


async def race(*awaitables):
    tasks = [asyncio.ensure_future(each) for each in awaitables]
    done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    for task in pending:
        task.cancel()
    return [(tasks.index(task), task.result()) for task in done]


def test_branches_get_their_own_answers_whatever_order_they_finish_in(system, signals, define):
    @activity
    async def slow(name, seconds):
        await asyncio.sleep(seconds)
        signals.set("ran", name)
        return name

    @activity
    async def key():
        return current().idempotency_key

    async def branch(name, seconds):
        return await slow(name, seconds), await key()

    async def body():
        async with asyncio.TaskGroup() as group:
            tasks = [
                group.create_task(branch(*each)) for each in [("a", 0.4), ("b", 0), ("c", 0.2)]
            ]
        signals.set("seen", results := [task.result() for task in tasks])
        await current().aio.sleep(0)
        return results

    results = result_of(system.start(define(body)))
    assert [name for name, _ in results] == ["a", "b", "c"] and len(dict(results)) == 3
    assert signals.values("seen") == 2 * [str(results)]
    assert signals.values("ran") == ["b", "c", "a"]


def test_a_race_has_the_same_winner_on_every_replay(system, signals):
    @activity
    async def after(seconds):
        await asyncio.sleep(seconds)
        return seconds

    @workflow
    async def racer():
        tasks = [asyncio.ensure_future(after(seconds)) for seconds in (0.3, 0.01, 0.15)]
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        signals.set("won", [task.result() for task in done])
        await asyncio.gather(*tasks)
        await current().aio.sleep(0)
        await current().aio.sleep(0)

    result_of(system.start(racer))
    assert signals.values("won") == 3 * ["[0.01]"]


@pytest.mark.parametrize("other", ["wait", "sleep", "call"])
@pytest.mark.parametrize("work", ["once", "activity"])
def test_a_branch_that_waits_does_not_cut_short_work_in_another(
    system, signals, define, work, other
):
    child = workflow(name="child")(lambda: None)

    async def charge():
        signals.set("charged")
        await asyncio.sleep(0.2)

    async def body():
        ctx = current().aio
        charging = ctx.once("charge", charge) if work == "once" else activity(charge)()
        argument = {"wait": "go", "sleep": 0.05, "call": child}[other]
        await asyncio.gather(charging, getattr(ctx, other)(argument))

    run = system.start(define(body))
    if other == "wait":
        reaches(run, "waiting").send("go")
    result_of(run)
    assert signals.count("charged") == 1


def test_an_answer_reaches_its_branch_while_another_is_still_at_work(system, signals, define):
    @activity
    async def long_job():
        signals.set("working")
        await asyncio.to_thread(signals.wait, "answered")

    async def listen():
        await current().aio.wait("go")
        signals.set("answered")

    async def body():
        await asyncio.gather(long_job(), listen())

    run = system.start(define(body))
    signals.wait("working")
    run.send("go")
    result_of(run)
    assert signals.count("working") == 1


def test_timeouts_sleeps_and_children_run_side_by_side(define, warm_up):
    child = workflow(name="child")(lambda: current().sleep(HOUR))

    async def vote(name):
        with contextlib.suppress(WaitTimeout):
            return await current().aio.wait(name, timeout=HOUR)

    async def body():
        await warm_up()
        ctx = current().aio
        return await asyncio.gather(vote("a"), vote("b"), ctx.sleep(HOUR), ctx.call(child))

    with SimulatedSystem() as system:
        began = system.now
        assert system.start(define(body)).result() == 4 * [None]
        assert (system.now - began) / HOUR == pytest.approx(1, abs=0.01)


def test_a_wait_that_lost_a_race_consumes_no_input(system, warm_up):
    @workflow
    async def racer():
        await warm_up()
        ctx = current().aio
        won = await race(ctx.wait("answer"), ctx.wait("hurry"))
        await ctx.wait("go")
        return won, await ctx.wait("answer")

    run = reaches(system.start(racer), "waiting")
    for name, value in [("hurry", "now"), ("answer", 42), ("go", None)]:
        run.send(name, value)
    assert result_of(run) == ([(1, "now")], 42)


def test_a_call_that_lost_a_race_cancels_its_child(system, warm_up):
    child = workflow(name="child")(lambda: current().wait("never"))

    @workflow
    async def racer():
        await warm_up()
        won = await race(current().aio.call(child), current().aio.wait("enough"))
        await current().aio.wait("go")
        return won

    run = reaches(system.start(racer), "waiting")
    run.send("enough", "stop")
    (called,) = eventually(lambda: list(system.runs(workflow=child)))
    assert closed(called).status == "cancelled"
    run.send("go")
    assert result_of(run) == [(1, "stop")]


def test_an_activity_that_lost_a_race_is_not_run_again(system, signals, warm_up):
    @activity(name="endless")
    async def endless():
        signals.set("began")
        await asyncio.Event().wait()

    @workflow
    async def racer():
        await warm_up()
        won = await race(endless(), current().aio.sleep(0.1))
        await current().aio.sleep(0)
        return won

    run = system.start(racer)
    assert result_of(run) == [(1, None)]
    assert signals.count("began") == 1 and run.info().steps["endless"].status == "cancelled"


def test_an_error_in_a_task_group_replays_as_it_was_caught(system, signals, warm_up):
    @activity(retry=NEVER)
    async def fails():
        await asyncio.sleep(0.05)
        raise KeyError("no")

    @workflow
    async def grouped():
        await warm_up()
        try:
            async with asyncio.TaskGroup() as group:
                group.create_task(fails())
                group.create_task(current().aio.wait("never"))
        except* KeyError:
            signals.set("caught")
        await current().aio.sleep(0)
        return "went on"

    assert result_of(system.start(grouped)) == "went on" and signals.count("caught")


def test_a_backoff_in_one_branch_lets_the_others_go_on():
    order = []

    @activity(retry=Retry(attempts=2, delay=600))
    async def work(name, fails):
        if fails and current().attempt == 1:
            raise OSError
        order.append(name)

    async def steady():
        await work("first", False)
        await current().aio.sleep(60)
        await work("second", False)

    @workflow
    async def both():
        await asyncio.gather(work("flaky", True), steady())

    with SimulatedSystem() as system:
        system.start(both).result()
    assert order == ["first", "second", "flaky"]


def test_a_semaphore_bounds_a_wide_fan_out_over_a_restart(open_system, signals):
    @activity
    async def square(number):
        signals.set("ran", number)
        return number**2

    @workflow
    async def fan_out():
        limit = asyncio.Semaphore(4)

        async def one(number):
            async with limit:
                if number == 20:
                    await current().aio.wait("go")
                return await square(number)

        return await asyncio.gather(*map(one, range(40)))

    with open_system(fan_out) as system:
        reaches(system.start(fan_out, id="wide"), "waiting")
    run = open_system(fan_out).run("wide")
    run.send("go")
    assert result_of(run) == [number**2 for number in range(40)] and signals.count("ran") == 40


def test_an_error_that_a_step_caught_from_once_replays_within_its_attempt(system, signals):
    graph = Workflow("orders")

    def card():
        signals.set("tried")
        if signals.count("tried") == 1:
            raise ValueError("declined")
        return "card"

    @graph.step(retry=Retry(attempts=2, delay=0))
    def pay(ctx):
        try:
            branch = ctx.once("card", card)
        except ValueError as error:
            branch = str(error)
        signals.set("branch", branch)
        ctx.sleep(0)
        if ctx.attempt == 1:
            raise OSError("forget the error")

    result_of(system.start(graph))
    assert signals.values("branch") == ["declined", "declined", "card"]


def test_a_further_once_under_the_name_of_one_that_raised_tries_again(system, signals):
    def flaky():
        signals.set("tried")
        return 1 / (signals.count("tried") // 3)

    def poll(ctx):
        while True:
            with contextlib.suppress(ZeroDivisionError):
                return ctx.once("poll", flaky)
            ctx.sleep(0)

    assert result_of(system.start(workflow_of(poll))) == 1 and signals.count("tried") == 3


@pytest.mark.parametrize("runs", [1, 30], ids=["in memory", "in the backlog"])
def test_a_branch_that_waits_for_a_queue_does_not_hold_up_the_end_of_a_race(runs, monkeypatch):
    monkeypatch.setattr("perdure.actors.dispatch.tracker.MOST_LOADED", 4)

    @activity(name="scarce", queue=Queue("scarce", rate=1, per=3600))
    async def scarce():
        return "served"

    @workflow(name="impatient")
    async def impatient():
        racers = map(asyncio.ensure_future, (scarce(), current().aio.sleep(5)))
        (winner,), _ = await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
        return winner.result()

    with SimulatedSystem() as system:
        assert system.start(impatient).result() == "served"
        system.start_many([impatient.bind()] * runs)
        system.advance(10)
        assert system.count(status="completed") == 1 + runs


def test_a_function_keeps_its_turn_in_a_queue_while_another_branch_goes_on():
    served = []

    @activity(name="scarce", queue=Queue("scarce", rate=1, per=60))
    async def scarce(name):
        served.append(name)

    @workflow(name="restless")
    async def restless():
        call = asyncio.ensure_future(scarce("restless"))
        while not call.done():
            await current().aio.sleep(7)

    with SimulatedSystem() as system:
        system.start(scarce, "first").result()
        system.start(restless)
        system.advance(1)
        system.start(scarce, "last").result()
    assert served == ["first", "restless", "last"]


def test_a_replay_may_await_a_librarys_own_thread_between_its_calls():
    @activity
    async def double(number):
        return 2 * number

    @workflow
    async def body():
        await anyio.to_thread.run_sync(sum, range(1_000_000))
        return await double(1) + await current().aio.wait("more")

    with SimulatedSystem() as system:
        run = system.start(body)
        run.wait()
        run.send("more", 1)
        assert run.result() == 3
