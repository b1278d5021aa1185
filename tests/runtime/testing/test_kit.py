"""The test kit, as a user's tests use it."""

import asyncio
import threading
from datetime import UTC, datetime, timedelta
from unittest import mock

import pytest

from perdure import (
    Continue,
    NoResult,
    Queue,
    ReservedKey,
    Retry,
    RunCancelled,
    RunFailed,
    RunNotFound,
    StepMisuse,
    SystemClosed,
    WaitTimeout,
    Workflow,
)
from perdure.testing import SimulatedSystem, context, crash_actor
from tests.test_docs import code_of

NEW_YEAR = datetime(2030, 1, 1, tzinfo=UTC)
MONTH = timedelta(days=30)


def pay(amount):
    raise AssertionError("the real payment service was reached")


def workflow(*steps, name="flow", **options):
    return Workflow.sequence(name, steps, **options)


def asks(ctx):
    return ctx.wait("answer")


def elapsed(system):
    return (system.now - NEW_YEAR).total_seconds()


@pytest.fixture
def system():
    with SimulatedSystem(now=NEW_YEAR) as system:
        yield system


def test_a_month_long_wait_ends_at_once(system):
    def remind(ctx):
        try:
            return ctx.wait("paid", timeout=MONTH)
        except WaitTimeout:
            return "overdue"

    assert system.start(workflow(remind)).result() == "overdue"
    assert elapsed(system) == MONTH.total_seconds()


def test_a_patch_reaches_plain_and_async_steps(system):
    def plain(ctx):
        return pay(1)

    async def awaited(ctx):
        await ctx.aio.sleep(MONTH)
        return await ctx.aio.result(plain) + await ctx.aio.once("pay", pay, 2)

    with mock.patch(f"{__name__}.pay", side_effect=lambda amount: 10 * amount):
        assert system.start(workflow(plain, awaited)).result() == 30


def test_plain_steps_run_on_the_tests_thread_whichever_executor_they_name(system):
    flow = workflow(lambda ctx: threading.get_ident(), executor="gpu")
    assert system.start(flow).result() == threading.get_ident()


def test_a_change_runs_no_step_and_a_read_runs_those_that_are_ready(system):
    order = []
    flow = workflow(lambda ctx: order.append(ctx.input))
    paused = system.start(flow, "paused")
    paused.pause()
    system.start(flow, "low")
    last = system.start(flow, "high", priority=1)
    assert order == []
    assert (last.status, paused.status) == ("completed", "paused")
    assert order == ["high", "low"]
    assert system.now == NEW_YEAR


def test_advancing_fires_each_timer_at_its_own_time(system):
    seen = []
    system.schedule("daily", workflow(lambda ctx: seen.append(system.now.day)), "0 6 * * *")
    sleeper = system.start(workflow(lambda ctx: ctx.sleep(timedelta(days=3)), name="sleeper"))
    system.advance(timedelta(days=2))
    assert (seen, sleeper.status) == ([1, 2], "waiting")
    system.advance(timedelta(days=1))
    assert (seen, sleeper.status) == ([1, 2, 3], "completed")
    assert elapsed(system) == 3 * 86400


def test_backoffs_and_rates_take_simulated_time(system):
    def flaky(ctx):
        return 1 / (ctx.attempt == 3)

    system.start(workflow(flaky, retry=Retry(delay=10, jitter=0))).result()
    assert elapsed(system) == 30
    limited = workflow(lambda ctx: None, name="limited", queue=Queue("api", rate=1, per=100))
    system.start_many(limited, range(3))[-1].result()
    assert elapsed(system) == 230


def test_a_waits_timeout_is_simulated_too(system):
    with pytest.raises(TimeoutError, match="after 3600 s"):
        system.start(workflow(asks)).result(timeout=3600)
    assert elapsed(system) == 3600


@pytest.mark.parametrize("cron", [None, "* * * * *"])
def test_a_wait_that_nothing_can_end_says_why(system, cron):
    if cron:
        system.schedule("tick", workflow(lambda ctx: None, name="tick"), cron)
    child = workflow(asks, name="child")
    system.register(child)
    parent = system.start(workflow(lambda ctx: ctx.call(child)))
    with pytest.raises(TimeoutError, match=r"nothing can end.*waits for input 'answer'"):
        parent.result()
    next(system.runs(workflow=child)).send("answer", 42)
    assert parent.result() == 42


def test_a_paused_run_is_named_when_it_holds_up_another(system):
    flow = workflow(asks)
    system.start(flow, id="first", serial_key="k").pause()
    with pytest.raises(TimeoutError, match="run 'first' is paused"):
        list(system.start(flow, serial_key="k").stream())


def test_a_long_sleep_outlasts_a_busy_schedule(system):
    system.schedule("tick", workflow(lambda ctx: None, name="tick"), "* * * * *")
    system.start(workflow(lambda ctx: ctx.sleep(600 * 60 + 1))).result()
    assert system.stats().runs["completed"] == 601


def test_a_run_that_polls_for_ever_is_given_up(system, monkeypatch):
    monkeypatch.setattr("perdure._testing.transport.MOST_SKIPS", 50)
    with pytest.raises(TimeoutError, match="after 50 timers"):
        system.start(workflow(lambda ctx: Continue(delay=60))).result()


def test_a_loop_that_never_rests_does_not_stop_the_clock(system, monkeypatch):
    monkeypatch.setattr("perdure._testing.transport.STEPS_PER_SECOND", 20)
    run = system.start(workflow(lambda ctx: Continue(), timeout=5))
    assert run.status == "running"
    with pytest.raises(RunFailed, match="WorkflowTimeout"):
        run.result()


def test_another_runs_step_may_end_a_wait(system):
    waiting = system.start(workflow(asks))

    def answer(ctx):
        ctx.sleep(MONTH)
        waiting.send("answer", waiting.status)

    system.start(workflow(answer, name="answerer"))
    assert waiting.result() == "waiting"


def test_a_step_that_advances_the_clock_can_time_out(system):
    flow = Workflow("slow")
    flow.step(lambda ctx: system.advance(31), timeout=30, retry=Retry(attempts=1))
    with pytest.raises(RunFailed, match="StepTimeout"):
        system.start(flow).result()


def test_an_async_step_that_hangs_can_be_killed(system, monkeypatch):
    monkeypatch.setattr("perdure._testing.transport.PATIENCE", 0.05)
    began = threading.Event()

    async def hangs(ctx):
        began.set()
        await asyncio.Event().wait()

    run = system.start(workflow(hangs))
    assert run.status == "running" and began.wait(30)
    run.cancel("enough", kill=True)
    with pytest.raises(RunCancelled):
        run.result()
    assert run.wait().closed_at is not None


def test_an_async_test_awaits_every_call_and_its_other_tasks_go_on(system):
    def uses_its_own_loop(ctx):
        ctx.emit(asyncio.run(asyncio.sleep(0, "plain")))

    async def main():
        run = await system.aio.start(workflow(uses_its_own_loop, asks))

        async def answer():
            await asyncio.sleep(0.01)
            await run.aio.send("answer", 42)

        result, _ = await asyncio.gather(run.aio.result(), answer())
        return result, [output.value async for output in run.aio.stream()]

    assert asyncio.run(main()) == (42, ["plain"])


def test_a_purge_calls_its_hooks_and_erases():
    runner, release = mock.Mock(return_value=None), mock.Mock(return_value=None)
    with SimulatedSystem(purge_runner=runner, gate_release=release) as system:
        system.start(workflow(lambda ctx: ctx.effects.put("k", "v")), account="acme").result()
        job = system.purge("acme", compact=True)
        assert job.result().runs_erased == 1
        assert system.kv.get("k", account="acme") is None
        assert runner.call_args.args[0].account == "acme"
        release.assert_called_once_with("acme", job.id)


def test_retention_follows_the_simulated_clock():
    with SimulatedSystem(retention=MONTH) as system:
        run = system.start(workflow(lambda ctx: 1))
        system.advance(MONTH - timedelta(seconds=1))
        assert run.result() == 1
        system.advance(2)
        with pytest.raises(RunNotFound):
            run.result()


def test_a_crashed_actor_comes_back(system):
    run = system.start(workflow(asks), id="r")
    run.wait()
    crash_actor(system, "run/r")
    run.send("answer", 1)
    assert (run.result(), system.stats().actor_restarts) == (1, 1)


def test_ctrl_c_in_a_step_reaches_the_test(system):
    def interrupted(ctx):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        system.start(workflow(interrupted)).result()


def test_bad_arguments_and_a_closed_system_are_refused(system, tmp_path):
    with pytest.raises(ValueError, match="time zone"):
        SimulatedSystem(now=datetime(2030, 1, 1))
    with pytest.raises(ValueError, match="duration"):
        system.advance(-1)
    with pytest.raises(ValueError, match="no files"):
        system.backup(tmp_path)
    system.close()
    for call in (system.stats, lambda: system.advance(1)):
        with pytest.raises(SystemClosed):
            call()


def test_a_context_feeds_a_step_and_records_what_it_did():
    child = workflow(asks, name="child")

    def step(ctx):
        ctx.sleep(MONTH)
        ctx.effects.put("total", str(int(ctx.kv.get("total")) + ctx.input))
        for key, _ in ctx.kv.scan("old/"):
            ctx.effects.delete(key)
        ctx.emit("halfway")
        ctx.spawn(child, 7)
        return ctx.result(asks), ctx.wait("address"), ctx.call(child), ctx.once("n", abs, ctx.state)

    ctx = context(
        input=2,
        results={asks: "asked", child: "called"},
        inputs={"address": "1 Main St"},
        kv={"total": "40", "old/1": "x"},
        state=-5,
    )
    assert step(ctx) == ("asked", "1 Main St", "called", 5)
    assert ctx.written == {b"total": b"42", b"old/1": None}
    assert (ctx.emitted, ctx.spawned) == (["halfway"], [("child", 7)])


def test_a_context_serves_async_steps_and_repeated_input():
    async def step(ctx):
        await ctx.aio.sleep(60)
        return [await ctx.aio.wait("vote"), await ctx.aio.wait("vote"), await ctx.aio.result("a")]

    ctx = context(results={"a": 3}, inputs=[("vote", 1), ("vote", 2)])
    assert asyncio.run(step(ctx)) == [1, 2, 3]


def test_a_context_says_what_the_test_left_out_and_checks_like_a_real_one():
    ctx = context()
    with pytest.raises(StepMisuse, match="give it in `inputs`"):
        ctx.wait("address")
    with pytest.raises(StepMisuse, match="give its result in `results`"):
        ctx.call("child")
    with pytest.raises(WaitTimeout):
        ctx.wait("address", timeout=MONTH)
    with pytest.raises(NoResult):
        ctx.result("earlier")
    with pytest.raises(ReservedKey):
        ctx.effects.put("workflow/x", "")


def test_the_examples_in_the_manual_run(hosts):
    examples = code_of("docs/testing.md")
    assert examples
    for example in examples:
        hosts.run(example)
