import asyncio
import itertools
import os
import signal
import sys
import threading

import pytest

from perdure import Continue, StepMisuse, Workflow
from tests.end_to_end.durable.support import QUICKLY, failure_of, result_of, workflow_of


def test_later_attempts_and_resumptions_get_the_first_result_back(system, signals, form):
    wf = Workflow("memo")

    def draw(label, *, name):
        signals.set("drawn")
        return f"{label} {name} {os.urandom(8).hex()}"

    @wf.step(retry=QUICKLY)
    @form
    async def step(ctx):
        signals.set("seen", await ctx.aio.once("ticket", draw, "ticket", name="keyword"))
        await ctx.aio.once("nothing", signals.set, "nothing")
        await ctx.aio.sleep(0)
        if ctx.attempt == 1:
            raise OSError("try again")

    result_of(system.start(wf))
    first, *later = signals.values("seen")
    assert first.startswith("ticket keyword ") and later == [first, first]
    assert signals.count("drawn") == signals.count("nothing") == 1


def test_each_run_step_item_and_round_has_a_memo_of_its_own(system):
    wf, numbers = Workflow("scopes"), itertools.count()

    @wf.step(executor="threads")
    def rounds(ctx):
        drawn = [*(ctx.state or []), ctx.once("number", next, numbers)]
        return drawn if ctx.round else Continue(drawn)

    @wf.map(over=rounds, executor="threads")
    def items(ctx, item):
        return item, ctx.once("number", next, numbers)

    pairs = result_of(system.start(wf)) + result_of(system.start(wf))
    assert sorted(itertools.chain(*pairs)) == list(range(8))


def test_a_function_that_raised_is_called_again(system, signals, form):
    wf = Workflow("flaky")

    def fetch():
        signals.set("fetch")
        return 1 / (signals.count("fetch") - 1)

    @wf.step(retry=QUICKLY)
    @form
    async def step(ctx):
        return await ctx.aio.once("fetch", fetch), ctx.attempt

    assert result_of(system.start(wf)) == (1.0, 2)


def test_a_memo_is_a_copy_whatever_its_size(system):
    wf, kept = Workflow("copies"), [b"x" * 2**20]

    @wf.step(executor="threads")
    def step(ctx):
        memo = ctx.once("list", lambda: kept)
        memo.append("changed")
        ctx.sleep(0)
        return memo

    assert result_of(system.start(wf)) == [b"x" * 2**20, "changed"]
    assert len(kept) == 1


def test_async_functions_can_be_gathered_and_nested(system, signals):
    wf = Workflow("gather")

    async def square(n):
        signals.set("squared", n)
        await asyncio.sleep(0.01 * (3 - n))
        return n * n

    @wf.step
    async def step(ctx):
        async def squares():
            return await asyncio.gather(*(ctx.aio.once(f"n{n}", square, n) for n in range(3)))

        first = await ctx.aio.once("all", squares)
        await ctx.aio.sleep(0)
        return first

    assert result_of(system.start(wf)) == [0, 1, 4]
    assert signals.count("squared") == 3


def test_a_memo_outlives_its_worker(system, signals, form):
    wf = Workflow("killed")

    @wf.step
    @form
    async def step(ctx):
        pid = await ctx.aio.once("pid", os.getpid)
        if pid == os.getpid():
            signals.set("killed", pid)
            os.kill(pid, signal.SIGKILL)
        return pid

    assert [str(result_of(system.start(wf)))] == signals.values("killed")


def test_after_a_host_is_killed_only_the_unfinished_function_is_called_again(
    crashing_host, signals
):
    host = crashing_host("""
        wf = Workflow("pay")
        workflows, begin = [wf], lambda system: system.start(wf, id="run")

        @wf.step
        def step(ctx):
            ctx.once("reserve", signals.set, "reserve")
            ctx.once("charge", hang_once, "charge")
            return ctx.attempt
    """)
    host.kill_at("charge")
    assert host.finish() == "1"
    assert (signals.count("reserve"), signals.count("charge")) == (1, 2)


def test_a_long_journal_replays_in_order(system):
    wf, numbers = Workflow("long"), itertools.count()

    @wf.step(executor="threads")
    def step(ctx):
        drawn = [ctx.once(f"n{i}", next, numbers) for i in range(300)]
        ctx.sleep(0)
        return drawn

    assert result_of(system.start(wf)) == list(range(300))


def test_a_once_that_is_given_up_on_leaves_the_rest_of_the_step_free(system):
    wf = Workflow("impatient")

    @wf.step
    async def times_out(ctx):
        try:
            async with asyncio.timeout(0.01):
                await ctx.aio.once("slow", asyncio.sleep, 60)
        except TimeoutError:
            ctx.effects.put("timed out", "yes")

    @wf.step(after=times_out)
    def exits(ctx):
        try:
            ctx.once("exit", sys.exit)
        except SystemExit:
            ctx.effects.put("exited", "yes")

    result_of(system.start(wf))
    assert dict(system.kv.scan()) == {b"exited": b"yes", b"timed out": b"yes"}


OTHER = Workflow("other")
OTHER.step(lambda ctx: None, name="nothing", executor="threads")

INSIDE_ONCE = {
    "an effect": lambda ctx: ctx.effects.put("key", "value"),
    "ctx.spawn": lambda ctx: ctx.spawn(OTHER),
    "ctx.call": lambda ctx: ctx.call(OTHER),
    "ctx.sleep": lambda ctx: ctx.sleep(0),
    "ctx.wait": lambda ctx: ctx.wait("input"),
}


def test_effects_spawns_and_suspending_inside_once_are_refused_and_not_retried(open_system, form):
    wf = Workflow("misuse")

    @wf.step(retry=QUICKLY)
    @form
    async def step(ctx):
        await ctx.aio.once("outer", INSIDE_ONCE[ctx.input], ctx)

    system = open_system(wf, OTHER, workers=1)
    for what in INSIDE_ONCE:
        run = system.start(wf, what)
        error = failure_of(run).error
        assert error.type == StepMisuse.__name__
        assert f"{what} inside ctx.once" in error.message
        assert run.info().steps["step"].attempt == 1
    assert list(system.kv.scan()) == list(system.runs(workflow=OTHER)) == []


def once_twice(ctx):
    for _ in range(2):
        ctx.once("same", int)


def sleep_twice(ctx):
    for _ in range(2):
        ctx.sleep(0, name="same")


def call_twice(ctx):
    for _ in range(2):
        ctx.call(OTHER, name="same")


async def once_in_both_forms(ctx):
    ctx.once("same", int)
    await ctx.aio.once("same", int)


def async_function_without_await(ctx):
    ctx.once("nap", asyncio.sleep, 0)


def result_that_will_not_pickle(ctx):
    ctx.once("lock", threading.Lock)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (once_twice, "ctx.once got the name 'same' twice"),
        (sleep_twice, "ctx.sleep got the name 'same' twice"),
        (call_twice, "ctx.call got the name 'same' twice"),
        (once_in_both_forms, "ctx.once got the name 'same' twice"),
        (async_function_without_await, "use await ctx.aio.once"),
        (result_that_will_not_pickle, "the result of once('lock') cannot be pickled"),
        (lambda ctx: ctx.call("unknown"), "no workflow named 'unknown'"),
        (lambda ctx: ctx.spawn("unknown"), "no workflow named 'unknown'"),
    ],
)
def test_misuse_gets_a_clear_error_and_is_not_retried(open_system, step, message):
    wf = Workflow("misuse")
    wf.step(step, name="step", retry=QUICKLY, executor="threads")
    run = open_system(OTHER).start(wf)
    assert message in failure_of(run).error.message
    assert run.info().steps["step"].attempt == 1


def test_a_bad_argument_is_refused_at_the_call(system):
    @workflow_of
    def step(ctx):
        with pytest.raises(ValueError, match="name must not be empty"):
            ctx.once("", int)
        with pytest.raises(TypeError, match="fn must be callable, not int"):
            ctx.once("called too soon", 42)
        with pytest.raises(ValueError, match="must be finite and from 0"):
            ctx.sleep(float("nan"))
        with pytest.raises(TypeError, match="must be a number, not str"):
            ctx.sleep("1h")
        for start in (ctx.call, ctx.spawn):
            with pytest.raises(TypeError, match="must be of type Workflow"):
                start(print)
        return ctx.once("called too soon", int, "42")

    assert result_of(system.start(step)) == 42
