"""Functions that stay in their workers while they wait."""

import os
import signal
import threading

import psutil
import pytest

from perdure import PurgeOrder, Retry, activity, current, workflow
from perdure._step.journal import PARK_FROM
from perdure.testing import SimulatedSystem
from tests.end_to_end.durable.support import closed, reaches, result_of
from tests.support import eventually


@pytest.fixture(params=["plain", "async"])
def parks(request, signals):
    """Makes a function that waits twice with a long journal, and signals how it is unwound."""

    @activity
    def never():
        signals.set("recorded in clean-up")

    def clean_up(error):
        signals.set("unwound", isinstance(error, Exception))
        try:
            never()
        except BaseException:
            signals.set("refused")

    def plain():
        signals.set("top", os.getpid())
        for _ in range(PARK_FROM):
            current().now()
        try:
            return current().wait("a"), current().wait("b")
        except BaseException as error:
            clean_up(error)
            raise

    async def on_a_loop():
        signals.set("top", os.getpid())
        for _ in range(PARK_FROM):
            await current().aio.now()
        try:
            return await current().aio.wait("a"), await current().aio.wait("b")
        except BaseException as error:
            clean_up(error)
            raise

    def make(**options):
        return workflow(name="parks", **options)(plain if request.param == "plain" else on_a_loop)

    return make


def park(run):
    """Have the run take its first input, and wait for the second."""
    reaches(run, "waiting").send("a", 1)
    eventually(lambda: sum(event.kind == "step_waiting" for event in run.history()) == 2)
    return run


@pytest.mark.parametrize("executor", ["processes", "threads"])
@pytest.mark.parametrize("form", ["plain", "async"])
def test_a_loop_runs_each_turn_about_once(system, signals, executor, form):
    child = workflow(name="child", executor=executor)(lambda turn: turn)

    @activity
    def thread():
        return threading.current_thread().name

    def plain():
        for turn in range(30):
            signals.set("turn")
            current().sleep(0), current().call(child, turn), current().wait("go")
        return thread()

    async def on_a_loop():
        ctx = current().aio
        for turn in range(30):
            signals.set("turn")
            await ctx.sleep(0), await ctx.call(child, turn), await ctx.wait("go")
        return thread()

    function = plain if form == "plain" else on_a_loop
    run = system.start(workflow(name="loop", executor=executor)(function))
    for _ in range(30):
        run.send("go")
    assert result_of(run) != "perdure-function"
    assert signals.count("turn") < 150  # a replay at each wait would make it over 900


def test_a_parked_function_holds_no_slot(open_system, signals, parks):
    system = open_system(workers=1)
    runs = [park(system.start(parks())) if not i else park(system.start("parks")) for i in range(3)]
    tops = signals.count("top")
    for run in runs:
        run.send("b", 2)
        assert result_of(run) == (1, 2)
    assert signals.count("top") == tops


def test_losing_a_parked_function_costs_nothing(system, signals, parks):
    run = park(system.start(parks(retry=Retry(attempts=1, crashes=1))))
    os.kill(pid := int(signals.values("top")[-1]), signal.SIGKILL)
    eventually(lambda: not psutil.pid_exists(pid))
    run.send("b", 2)
    assert result_of(run) == (1, 2)


@pytest.mark.parametrize("executor", ["processes", "threads"])
@pytest.mark.parametrize("cause", ["cancel", "register", "purge"])
def test_dropping_unwinds_it_and_records_nothing(system, signals, parks, cause, executor):
    run = park(system.start(parks(executor=executor), account="ada"))
    before = signals.count("refused")
    if cause == "cancel":
        run.cancel()
        closed(run)
    elif cause == "register":
        system.register(parks(executor=executor))
    else:
        system.purges.enqueue(PurgeOrder("ada", 1)).result(timeout=30)
    signals.wait("refused", before + 1)
    assert set(signals.values("unwound")) == {"False"}
    if cause == "register":
        run.send("b", 2)
        assert result_of(run) == (1, 2)
    assert not signals.count("recorded in clean-up")


def test_the_cache_is_bounded_and_an_evicted_function_is_replayed(monkeypatch, system, parks):
    monkeypatch.setattr("perdure.actors.dispatch.parked.MOST_PARKED", 2)
    system.register(parks(executor="threads"))
    runs = [park(system.start("parks")) for _ in range(5)]
    eventually(lambda: sum(each.name == "perdure-function" for each in threading.enumerate()) <= 2)
    for run in runs:
        run.send("b", 2)
    assert [result_of(run) for run in runs] == 5 * [(1, 2)]


def test_a_simulated_system_gives_the_same_result_and_leaves_no_thread(parks):
    with SimulatedSystem([parks()]) as system:
        finished, left = system.start("parks"), system.start("parks")
        for run in finished, left:
            run.wait()
            run.send("a", 1)
            run.wait()
        finished.send("b", 2)
        assert finished.result() == (1, 2)
