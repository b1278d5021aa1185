import contextlib
import time
from datetime import date, timedelta

import pytest

from perdure import WaitTimeout, Workflow
from perdure.testing import context
from tests.end_to_end.durable.support import NEVER, QUICKLY, closed, reaches, result_of
from tests.support import eventually

DAY = 86400


def test_a_sleeping_step_frees_its_worker_and_wakes_on_time(open_system, clock, form):
    wf = Workflow("trial")

    @wf.step
    @form
    async def step(ctx):
        await ctx.aio.sleep(timedelta(days=ctx.input))
        return ctx.attempt

    system = open_system(wf, workers=1)
    run = reaches(system.start(wf, 30), "waiting")
    assert run.info().steps["step"].wake_at.date() == date(2031, 1, 31)
    assert system.stats().steps_running == 0

    clock.advance(30 * DAY - 60)
    assert result_of(system.start(wf, 0)) == 1
    assert run.status == "waiting"
    clock.advance(60)
    assert result_of(run) == 1


def test_a_restart_neither_shortens_nor_restarts_a_sleep(open_system, clock):
    wf = Workflow("trial")
    wf.step(lambda ctx: ctx.sleep(10 * DAY), name="step", executor="threads")
    with open_system() as system:
        reaches(system.start(wf, id="run"), "waiting")
    clock.advance(9 * DAY)
    with open_system(wf) as system:
        step = system.run("run").info().steps["step"]
        assert (step.status, step.wake_at.day) == ("waiting", 11)
    clock.advance(DAY)
    assert result_of(open_system(wf).run("run")) is None


def test_each_sleep_of_a_loop_is_slept_once_even_over_retries(system, clock):
    wf = Workflow("reminders")

    @wf.step(executor="threads", retry=QUICKLY)
    def step(ctx):
        woken = []
        for i in range(3):
            ctx.sleep(DAY)
            woken.append(ctx.once(f"day {i}", clock.now))
        if ctx.attempt == 1:
            raise OSError("try again")
        return woken

    began, run = clock.now(), system.start(wf)
    for day in range(2, 5):
        until_asleep(run, day)
        clock.advance(DAY)
    assert result_of(run) == pytest.approx([began + n * DAY for n in (1, 2, 3)], abs=60)


def until_asleep(run, day):
    def wakes_on_that_day():
        wake_at = run.info().steps["step"].wake_at
        return wake_at is not None and wake_at.day == day

    eventually(wakes_on_that_day)


def test_a_step_that_swallows_its_suspension_sleeps_all_the_same(system, clock, signals, form):
    wf = Workflow("greedy")

    @wf.step
    @form
    async def step(ctx):
        with contextlib.suppress(BaseException):
            await ctx.aio.sleep(DAY)
        ctx.effects.put("after", "yes")
        await ctx.aio.once("after", signals.set, "after")

    run = reaches(system.start(wf), "waiting")
    assert (system.kv.get("after"), signals.count("after")) == (None, 0)
    clock.advance(DAY)
    result_of(run)
    assert (system.kv.get("after"), signals.count("after")) == (b"yes", 1)


def test_a_sleep_does_not_count_against_the_timeout_of_its_step(system, clock):
    wf = Workflow("patient")
    wf.step(lambda ctx: ctx.sleep(DAY) or ctx.attempt, name="step", timeout=60, executor="threads")
    run = reaches(system.start(wf), "waiting")
    clock.advance(DAY)
    assert result_of(run) == 1


def test_a_run_that_is_cancelled_in_its_sleep_closes_at_once(system):
    wf = Workflow("trial")
    wf.step(lambda ctx: ctx.sleep(DAY), name="step", executor="threads")
    run = reaches(system.start(wf), "waiting")
    assert run.cancel()
    assert closed(run).info().steps["step"].status == "cancelled"


def test_a_sleep_lasts_its_time_on_the_real_clock(system):
    wf = Workflow("nap")

    @wf.step(executor="threads")
    def step(ctx):
        began = ctx.once("began", time.time)
        ctx.sleep(0.1)
        return time.time() - began

    assert result_of(system.start(wf)) >= 0.1


def test_a_sleep_outlives_a_killed_host(crashing_host, signals):
    host = crashing_host("""
        from tests.support import eventually

        wf = Workflow("trial")
        workflows = [wf]

        @wf.step
        def step(ctx):
            ctx.sleep(0, name="short")
            ctx.sleep(86400, name="long")

        def begin(system):
            run = system.start(wf, id="run")
            step = lambda: run.info().steps["step"]
            tomorrow = lambda at: at and at.timestamp() > time.time() + 3600 and at
            signals.set("asleep", eventually(lambda: tomorrow(step().wake_at)))
            return run
    """)
    host.kill_at("asleep")
    host.kill_at("asleep", 2)
    before, after = signals.values("asleep")
    assert before == after


def test_a_sleep_until_a_deadline_survives_its_replay(system, clock, signals):
    def remind(ctx):
        ctx.sleep(-1 if signals.count("past") else DAY)
        ctx.sleep(DAY)  # this must not be taken for the first

    run = system.start(Workflow.sequence("remind", [remind], retry=NEVER))
    reaches(run, "waiting")
    signals.set("past")
    first = run.info().steps["remind"].wake_at
    clock.advance(DAY)
    eventually(lambda: run.info().steps["remind"].wake_at not in (None, first))
    clock.advance(DAY)
    assert result_of(run) is None


def test_a_negative_sleep_goes_straight_on_and_stays_over(system, signals, form):
    async def overdue(ctx):
        signals.set("ran")
        await ctx.aio.sleep(timedelta(days=-1) if ctx.attempt == 1 else DAY)
        if ctx.attempt == 1:
            raise OSError

    assert (
        result_of(system.start(Workflow.sequence("late", [form(overdue)], retry=QUICKLY))) is None
    )
    assert signals.count("ran") == 2


def take_what_came(ctx):
    ctx.sleep(-1)
    ctx.wait("go")
    first = ctx.wait("vote", timeout=-1)
    with pytest.raises(WaitTimeout):
        ctx.wait("vote", timeout=timedelta.min)
    return first


def test_a_wait_with_a_negative_timeout_takes_only_what_has_come(system):
    run = system.start(Workflow.sequence("votes", [take_what_came], retry=NEVER))
    run.send("vote", "yes")
    run.send("go")
    assert result_of(run) == "yes"
    assert take_what_came(context(inputs={"go": None, "vote": "yes"})) == "yes"
