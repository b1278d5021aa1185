"""What a step is told, and the ways in which it can end."""

import pytest

from perdure import Cancel, Continue, Fail, NoResult, Retry, RunCancelled, Skip, Succeed
from tests.end_to_end.core.tools import (
    AT_ONCE,
    HOUR,
    Quick,
    ask,
    echo,
    fail,
    failure,
    hold,
    on_each_executor,
    reaches,
    result,
    settled,
    single,
    statuses,
)
from tests.support import eventually


@on_each_executor
def test_a_step_knows_its_input_run_name_account_and_attempt(system, executor):
    def look(ctx):
        return ctx.input, ctx.run_id, ctx.step, ctx.account, ctx.attempt, ctx.cancelled

    run = system.start(single(look, executor=executor), {"n": 1}, id="r", account="acme")
    assert result(run) == ({"n": 1}, "r", "only", "acme", 1, False)


def test_each_step_gets_its_own_copy_of_inputs_and_results(system):
    wf = Quick()
    wf.step(echo)
    wf.step(lambda ctx: (ctx.input.clear(), ctx.result(echo).clear()), name="spoil", after=[echo])
    wf.step(lambda ctx: (ctx.input, ctx.result(echo)), name="look", after=["spoil"])
    assert result(system.start(wf, [1])) == ([1], [1])


@on_each_executor
def test_result_reaches_any_ancestor_by_function_or_name(system, executor):
    def nothing(ctx):
        return None

    def last(ctx):
        return ctx.result(echo), ctx.result("echo"), ctx.result(nothing, default="unused")

    wf = Quick(executor=executor)
    wf.step(echo)
    wf.step(nothing, after=[echo])
    wf.step(last, after=[nothing])
    large = "x" * 300_000
    assert result(system.start(wf, large)) == (large, large, None)


@on_each_executor
def test_result_tells_apart_steps_that_one_factory_made(system, executor):
    def constant(value):
        return lambda ctx: value

    one, two = constant(1), constant(2)
    wf = Quick(executor=executor)
    wf.step(one, name="one")
    wf.step(two, name="two")
    wf.step(lambda ctx: (ctx.result(one), ctx.result(two)), name="both", after=[one, two])
    assert result(system.start(wf)) == (1, 2)


@pytest.mark.parametrize("step", ["sibling", "typo", "reader", fail])
def test_reading_a_step_that_is_no_ancestor_fails_at_once(system, step):
    wf = Quick(max_concurrent=1)
    wf.step(echo, name="sibling")
    wf.step(lambda ctx: ctx.result(step, default=0), name="reader", retry=Retry(delay=HOUR))
    assert failure(system.start(wf)).error.type == "StepMisuse"


def test_the_idempotency_key_holds_over_retries_and_restarts(open_system, signals):
    def pay(ctx):
        signals.set("key", ctx.idempotency_key)
        return ask(ctx) if ctx.attempt == 2 else fail(ctx)

    wf = single(pay, retry=AT_ONCE)
    with open_system(wf) as system:
        settled(system.start(wf, id="r"))
    run = open_system(wf).run("r")
    run.send("answer")
    result(run)
    assert len(signals.values("key")) == 3
    assert len(set(signals.values("key"))) == 1


def test_the_idempotency_key_differs_by_run_step_and_round_even_if_an_id_is_reused(system):
    keys = []

    def note(ctx):
        keys.append(ctx.idempotency_key)
        return Continue() if ctx.round == 0 else None

    wf = Quick()
    wf.step(note, name="a")
    wf.step(note, name="b")
    for run_id in ("one", "two", "one"):
        run = system.start(wf, id=run_id)
        settled(run)
        run.delete()
    assert len(set(keys)) == len(keys) == 12


@on_each_executor
def test_progress_shows_while_the_step_runs(system, signals, executor):
    def report(ctx):
        ctx.progress(1, 10)
        ctx.progress(2.5, 10, "a quarter")
        hold(ctx, signals)

    run = system.start(single(report, executor=executor))
    eventually(lambda: (now := run.info().steps["only"].progress) and now.note)
    progress = run.info().steps["only"].progress
    assert (progress.done, progress.total, progress.note) == (2.5, 10, "a quarter")


@on_each_executor
def test_an_async_step_has_the_blocking_calls_as_awaitables(system, executor):
    async def gather(ctx):
        pairs = [pair async for pair in ctx.aio.kv.scan()]
        value = await ctx.aio.kv.get("k")
        return await ctx.aio.result("write"), value, pairs, await ctx.aio.wait("answer")

    wf = Quick(executor=executor)
    wf.step(lambda ctx: ctx.effects.put("k", "v") or 1, name="write")
    wf.step(gather, after=["write"])
    run = system.start(wf)
    assert settled(run).status == "waiting"
    run.send("answer", 2)
    assert result(run) == (1, b"v", [(b"k", b"v")], 2)


@on_each_executor
def test_continue_runs_the_next_round_with_its_state_and_fresh_attempts(system, executor):
    def loop(ctx):
        if ctx.attempt == 1:
            fail(ctx)
        seen = [*(ctx.state or ["none"]), (ctx.round, ctx.attempt)]
        return Continue(seen) if ctx.round < 2 else seen

    wf = single(loop, retry=Retry(attempts=2, delay=0), executor=executor)
    assert result(system.start(wf)) == ["none", (0, 2), (1, 2), (2, 2)]


def test_a_delayed_round_holds_no_worker_and_survives_a_restart(open_system):
    wf = single(lambda ctx: ctx.state or Continue("kept", delay=0.3))
    with open_system(wf) as system:
        run = system.start(wf, id="r")
        eventually(lambda: run.info().steps["only"].round == 1)
    run = open_system(wf).run("r")
    assert result(run) == "kept"
    assert (run.info().ended_at - run.info().started_at).total_seconds() >= 0.299


def test_skip_lets_dependents_run_and_leaves_no_result(system):
    def carry_on(ctx):
        with pytest.raises(NoResult, match="default="):
            ctx.result("optional")
        return ctx.result("optional", default="without")

    wf = Quick()
    wf.step(lambda ctx: Skip("not needed"), name="optional")
    wf.step(carry_on, after=["optional"])
    run = system.start(wf)
    assert result(run) == "without"
    skipped = run.info().steps["optional"]
    assert (skipped.status, skipped.reason) == ("skipped", "not needed")
    with pytest.raises(NoResult):
        result(run, "optional")


def test_a_run_whose_result_step_is_skipped_gives_none(system):
    assert result(system.start(single(lambda ctx: Skip()))) is None


def racing_a_shortcut(signals, ending):
    wf = Quick()
    wf.step(lambda ctx: hold(ctx, signals) or ending, name="running")
    wf.step(ask)
    wf.step(lambda ctx: signals.wait("cut") and Succeed("first"), name="shortcut")
    wf.step(fail, name="below", after=["shortcut"])
    return wf


def take_the_shortcut(system, signals, ending):
    run = system.start(racing_a_shortcut(signals, ending))
    reaches(run, "running", "running")
    reaches(run, "ask", "waiting")
    signals.set("cut")
    reaches(run, "shortcut", "completed")
    assert run.status == "running"
    signals.set("go")
    return run


def test_the_first_succeed_wins_and_only_running_steps_finish(system, signals):
    run = take_the_shortcut(system, signals, Succeed("second"))
    assert result(run) == "first"
    assert statuses(run) == {
        "running": "completed",
        "ask": "skipped",
        "shortcut": "completed",
        "below": "skipped",
    }


def test_succeed_does_not_hide_the_failure_of_a_running_step(system, signals):
    assert failure(take_the_shortcut(system, signals, Fail("no"))).step == "running"


def test_fail_fails_the_step_with_no_retry(system):
    run = system.start(single(lambda ctx: Fail("out of stock"), retry=Retry(delay=HOUR)))
    assert failure(run).error.message == "out of stock"


def test_cancel_from_a_step_cancels_the_run(system):
    wf = Quick()
    wf.step(lambda ctx: Cancel("withdrawn"), name="first")
    wf.step(echo, after=["first"])
    run = system.start(wf)
    with pytest.raises(RunCancelled) as caught:
        result(run)
    assert (caught.value.reason, statuses(run)["echo"]) == ("withdrawn", "cancelled")
    assert run.cancel() is False


@pytest.mark.parametrize("ending", [Skip, Fail, Cancel])
def test_a_reason_must_be_text(ending):
    with pytest.raises(TypeError, match="reason"):
        ending(RuntimeError("not text"))


def test_a_delay_must_be_a_duration():
    with pytest.raises(ValueError, match="delay"):
        Continue(delay=-1)
