import asyncio
import os
import time

import pytest

from perdure import Fail, RunCancelled, RunFailed, RunNotFound, Workflow
from tests.end_to_end.durable.support import (
    QUICKLY,
    closed,
    failure_of,
    reaches,
    result_of,
    workflow_of,
)
from tests.support import eventually, is_alive


@workflow_of
def double(ctx):
    return 2 * ctx.input


@workflow_of
def approval(ctx):
    return ctx.wait("answer")


def waiting_child(system, run):
    (name,) = run.info().steps
    return reaches(system.run(eventually(lambda: run.info().steps[name].child)), "waiting")


def test_calls_nest_with_one_worker(open_system, form):
    wf = Workflow("factorial")

    @wf.step
    @form
    async def multiply(ctx):
        return ctx.input * await ctx.aio.call(wf, ctx.input - 1) if ctx.input else 1

    system = open_system(wf, workers=1)
    assert result_of(system.start(wf, 10)) == 3628800
    assert [run.status for run in system.runs()] == ["completed"] * 11


def test_each_call_starts_one_child_however_often_its_step_runs(open_system, form):
    wf = Workflow("parent")

    @wf.step(retry=QUICKLY)
    @form
    async def step(ctx):
        results = [await ctx.aio.call(double, n) for n in (1, 2)]
        results.append(await ctx.aio.call("double", b"x" * 2**20, name="by name"))
        if ctx.attempt == 1:
            raise OSError("try again")
        return results

    system = open_system(double)
    assert result_of(system.start(wf)) == [2, 4, b"x" * 2**21]
    assert len(list(system.runs(workflow=double))) == 3


@pytest.mark.parametrize("executor", ["processes", "threads"])
def test_gathered_calls_run_side_by_side(open_system, executor):
    async def parent(ctx):
        return await asyncio.gather(*(ctx.aio.call(approval, n, name=f"{n}") for n in range(3)))

    system = open_system(approval)
    run = system.start(workflow_of(parent, executor=executor))
    eventually(lambda: len(list(system.runs(workflow=approval, status="waiting"))) == 3)
    for child in system.runs(workflow=approval):
        child.send("answer", child.history()[0].value.load() + 10)
    assert result_of(run) == [10, 11, 12]


def test_children_inherit_the_account(open_system):
    @workflow_of
    def child(ctx):
        ctx.effects.put(ctx.input, ctx.account)

    @workflow_of
    def parent(ctx):
        ctx.call(child, "called")
        return ctx.spawn(child, "spawned")

    system = open_system(child)
    spawned = result_of(system.start(parent, account="acme"))
    result_of(system.run(spawned, account="acme"))
    assert dict(system.kv.scan(account="acme")) == {b"called": b"acme", b"spawned": b"acme"}


def test_a_failed_child_raises_in_its_parent_which_may_catch_it(open_system):
    def parent(ctx):
        try:
            ctx.call(double, None)
        except RunFailed as failed:
            if ctx.input == "catch":
                return failed.step, failed.error.type
            raise

    wf, system = workflow_of(parent, retry=QUICKLY), open_system(double)
    assert result_of(system.start(wf, "catch")) == ("double", "TypeError")
    run = system.start(wf)
    assert "failed in step 'double': TypeError" in failure_of(run).error.message
    assert run.info().steps["parent"].attempt == 1


def test_a_cancelled_child_raises_in_its_parent(open_system):
    @workflow_of
    def parent(ctx):
        try:
            ctx.call(approval)
        except RunCancelled as cancelled:
            return cancelled.reason

    system = open_system(approval)
    run = system.start(parent)
    waiting_child(system, run).cancel("not needed")
    assert result_of(run) == "not needed"


def test_called_children_are_cancelled_with_their_parent_and_spawned_ones_go_on(open_system):
    @workflow_of
    def middle(ctx):
        ctx.call(approval)

    wf = Workflow("parent")
    wf.step(lambda ctx: ctx.spawn(approval), name="spawn", executor="threads")
    wf.step(lambda ctx: ctx.call(middle), name="call", after="spawn", executor="threads")
    system = open_system(approval, middle)
    run = system.start(wf)
    eventually(lambda: len(list(system.runs(status="waiting"))) == 4)
    spawned = system.run(run.result("spawn"))

    run.cancel()
    eventually(lambda: len(list(system.runs(status="cancelled"))) == 3)
    spawned.send("answer", "still here")
    assert result_of(spawned) == "still here"


def test_killing_a_parent_kills_the_running_step_of_its_child(open_system, signals):
    def hangs(ctx):
        signals.set("pid", os.getpid())
        time.sleep(600)

    child = workflow_of(hangs, executor="processes")
    run = open_system(child).start(workflow_of(lambda ctx: ctx.call(child)))
    (pid,) = signals.wait("pid")
    run.cancel(kill=True)
    eventually(lambda: not is_alive(int(pid)))


def test_a_child_is_cancelled_when_its_parent_runs_out_of_time(open_system, clock):
    wf = Workflow("parent", timeout=60)
    wf.step(lambda ctx: ctx.call(approval), name="step", executor="threads")
    system = open_system(approval)
    run = system.start(wf)
    child = waiting_child(system, run)
    clock.advance(60)
    assert failure_of(run).error.type == "WorkflowTimeout"
    assert closed(child).status == "cancelled"


def test_a_child_whose_workflow_is_not_registered_is_blocked_until_it_is(system):
    run = system.start(workflow_of(lambda ctx: ctx.call(double, 21)))
    (child,) = eventually(lambda: list(system.runs(status="blocked")))
    assert "'double' is not registered" in child.info().reason
    system.register(double)
    assert result_of(run) == 42


def test_the_result_of_a_child_outlives_the_child(open_system):
    @workflow_of
    def parent(ctx):
        return ctx.call(double, b"x" * 2**20), ctx.wait("go")

    system = open_system(double)
    run = system.start(parent)
    run.wait()
    (child,) = system.runs(workflow=double)
    child.delete()
    run.send("go")
    assert result_of(run) == (b"x" * 2**21, None)
    assert list(system.runs(workflow=double)) == []


def test_a_spawn_commits_with_its_step_or_not_at_all(open_system, signals, form):
    wf = Workflow("spawner")

    @wf.step(retry=QUICKLY)
    @form
    async def step(ctx):
        ids = [ctx.spawn(double, ctx.attempt), ctx.spawn("double", 10)]
        signals.set("id", ids[0])
        if ctx.attempt == 1:
            raise OSError("try again")
        await ctx.aio.wait("go")
        return ids

    system = open_system(double)
    run = system.start(wf)
    run.wait()
    with pytest.raises(RunNotFound):
        system.run(signals.values("id")[0])

    run.send("go")
    ids = result_of(run)
    assert [result_of(system.run(id)) for id in ids] == [4, 20]
    assert signals.values("id") == [ids[0]] * 3
    assert len(list(system.runs(workflow=double))) == 2


def test_a_step_that_returns_fail_still_spawns(open_system):
    @workflow_of
    def parent(ctx):
        return Fail(ctx.spawn(double, 4))

    system = open_system(double)
    assert result_of(system.run(failure_of(system.start(parent)).error.message)) == 8


def test_each_item_of_a_map_has_children_of_its_own(open_system):
    wf = Workflow("fan")
    wf.step(lambda ctx: [1, 2, 3], name="numbers", executor="threads")
    wf.map(lambda ctx, n: ctx.call(double, n), name="doubles", over="numbers", executor="threads")
    assert result_of(open_system(double).start(wf)) == [2, 4, 6]


def test_children_start_once_though_their_host_is_killed(crashing_host, signals):
    host = crashing_host("""
        child, parent = Workflow("child"), Workflow("parent")
        workflows = [child, parent]

        @child.step
        def work(ctx):
            signals.set(ctx.input, ctx.run_id)
            if ctx.input == "called":
                hang_once("in the child")
            return "done"

        @parent.step
        async def step(ctx):
            ctx.spawn(child, "spawned")
            result = await ctx.aio.call(child, "called")
            hang_once("in the parent")
            return result

        def begin(system):
            run = system.start(parent, id="run")
            run.result()
            print([child.result() for child in system.runs(workflow="child")])
            return run
    """)
    host.kill_at("in the child")
    host.kill_at("in the parent")
    assert signals.count("spawned") == 0
    assert host.finish().splitlines() == ["['done', 'done']", "done"]
    first, second = signals.values("called")
    assert first == second and signals.count("spawned") == 1
