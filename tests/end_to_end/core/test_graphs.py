"""Which steps run, when, and how many at once."""

import asyncio
import random
import threading
import time

import pytest

from perdure import ThreadExecutor, Workflow
from tests.end_to_end.core.tools import (
    Quick,
    ask,
    echo,
    fail,
    failure,
    hold,
    let_others_run,
    on_each_executor,
    reaches,
    result,
    settled,
    single,
    statuses,
)
from tests.support import DEADLINE, eventually


@on_each_executor
def test_branches_run_side_by_side_and_their_join_sees_every_result(system, signals, executor):
    def branch(ctx):
        signals.set("branch")
        signals.wait("branch", 3)
        return ctx.step * ctx.result("root")

    wf = Quick(executor=executor)
    wf.step(lambda ctx: 2, name="root")
    for name in "abc":
        wf.step(branch, name=name, after=["root"])
    wf.step(lambda ctx: "".join(map(ctx.result, "abc")), name="join", after=list("abc"))
    assert result(system.start(wf)) == "aabbcc"


def test_a_step_starts_once_its_own_parents_are_done_and_no_sooner(system, signals):
    wf = Quick()
    wf.step(lambda ctx: hold(ctx, signals), name="slow")
    wf.step(echo, name="quick")
    wf.step(echo, name="next", after=["quick"])
    wf.step(echo, name="join", after=["slow", "next"])
    run = system.start(wf)
    reaches(run, "next", "completed")
    let_others_run(system)
    assert statuses(run)["join"] == "pending"
    signals.set("go")
    assert settled(run).status == "completed"


def test_max_concurrent_bounds_each_run_on_its_own(system, signals):
    wf = Quick(max_concurrent=2)
    for number in range(6):
        wf.step(lambda ctx: hold(ctx, signals), name=f"step{number}")
    runs = system.start_many(wf, [1, 2])
    signals.wait("began", 4)
    let_others_run(system)
    assert system.stats().steps_running == signals.count("began") == 4
    signals.set("go")
    assert [settled(run).status for run in runs] == ["completed"] * 2


def failing_beside_a_slow_branch(signals, **options):
    wf = Quick(**options)
    wf.step(lambda ctx: hold(ctx, signals), name="slow")
    wf.step(lambda ctx: signals.wait("began") and fail(ctx), name="broken")
    wf.step(echo, name="below", after=["broken"])
    wf.step(echo, name="further", after=["below", "slow"])
    wf.step(echo, name="beside", after=["slow"])
    return wf


def test_steps_below_a_failure_are_skipped_while_other_branches_finish(system, signals):
    run = system.start(failing_beside_a_slow_branch(signals), "done")
    reaches(run, "broken", "failed")
    assert run.status == "running"
    signals.set("go")
    assert failure(run).step == "broken"
    assert statuses(run) == {
        "slow": "completed",
        "broken": "failed",
        "below": "skipped",
        "further": "skipped",
        "beside": "completed",
    }
    assert result(run, "beside") == "done"


def test_fail_fast_ends_the_run_at_its_first_failure(system, signals):
    run = system.start(failing_beside_a_slow_branch(signals, fail_fast=True))
    assert failure(run).step == "broken"
    steps = settled(run).steps
    assert (steps["slow"].status, steps["beside"].started_at) == ("cancelled", None)


def test_a_run_is_not_completed_just_because_its_result_step_is(system, signals):
    wf = Quick(result=echo)
    wf.step(echo)
    wf.step(lambda ctx: hold(ctx, signals) or fail(ctx), name="straggler")
    run = system.start(wf, "early")
    reaches(run, "echo", "completed")
    with pytest.raises(TimeoutError):
        run.result(timeout=0)
    signals.set("go")
    assert failure(run).step == "straggler"


def test_the_result_of_a_step_comes_as_soon_as_it_completes(system):
    wf = Quick()
    wf.step(lambda ctx: time.sleep(0.1) or "a quote", name="quote")
    wf.step(ask, after=["quote"])
    assert result(system.start(wf), "quote") == "a quote"


@on_each_executor
def test_higher_priority_goes_first_and_equals_go_in_order(open_system, signals, executor):
    system = open_system(workers=1, executors={"threads": ThreadExecutor(1)})
    system.start(single(lambda ctx: hold(ctx, signals), "blocker", executor=executor))
    signals.wait("began")
    wf = single(lambda ctx: signals.set("order", ctx.input), executor=executor)
    for name, priority in [("low", -1), ("first", 0), ("high", 5), ("second", 0), ("top", 9)]:
        system.start(wf, name, priority=priority)
    signals.set("go")
    assert signals.wait("order", 5) == ["top", "high", "first", "second", "low"]


def test_a_chain_far_deeper_than_the_recursion_limit_runs_and_is_skipped(system):
    wf = Quick()
    wf.step(lambda ctx: 1 / ctx.input, name="0")
    for number in range(1, 1_500):
        wf.step(lambda ctx: ctx.result("0"), name=str(number), after=[str(number - 1)])
    assert result(system.start(wf, 2)) == 0.5
    broken = system.start(wf, 0)
    assert failure(broken).error.type == "ZeroDivisionError"
    assert list(statuses(broken).values()) == ["failed"] + ["skipped"] * 1_499


def test_a_wide_fan_out_joins_every_result(system):
    names = [str(number) for number in range(2_000)]
    wf = Workflow("wide")
    for name in names:
        wf.step(lambda ctx: int(ctx.step), name=name)
    wf.step(lambda ctx: sum(map(ctx.result, names)), name="join", after=names)
    assert result(system.start(wf)) == sum(range(2_000))


def test_a_layered_graph_of_async_steps_respects_every_edge(system):
    async def work(ctx):
        began = time.monotonic()
        await asyncio.sleep(random.Random(ctx.step).uniform(0, 0.03))
        return began, time.monotonic()

    chance, parents, above = random.Random(7), {}, []
    for depth, width in enumerate([20, 60, 5, 40, 1, 30]):
        layer = [f"{depth}.{place}" for place in range(width)]
        parents |= {name: chance.sample(above, min(len(above), 4)) for name in layer}
        above = layer
    wf = Workflow("layers")
    for name in chance.sample(list(parents), len(parents)):
        wf.step(work, name=name, after=parents[name])
    run = system.start(wf)
    assert settled(run).status == "completed"
    times = {e.step: e.value.load() for e in run.history() if e.kind == "step_completed"}
    assert all(times[p][1] <= times[name][0] for name in parents for p in parents[name])


def test_async_steps_share_one_worker(open_system, signals):
    async def meet(ctx):
        signals.set("here")
        while signals.count("here") < 50:
            await asyncio.sleep(0.01)

    runs = open_system(workers=1).start_many(single(meet, executor="processes"), range(50))
    assert len({settled(run).steps["only"].worker for run in runs}) == 1
    assert {run.status for run in runs} == {"completed"}


def test_a_step_on_a_thread_uses_the_hosts_live_objects(system):
    release = threading.Event()
    run = system.start(single(lambda ctx: release.wait(DEADLINE)))
    eventually(lambda: statuses(run) == {"only": "running"})
    release.set()
    assert result(run) is True
