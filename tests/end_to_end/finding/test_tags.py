"""Giving a run tags: at its start, from its own code, and as a child."""

import asyncio

import pytest

from perdure import Continue, Retry, RunFailed, StepMisuse, activity, current, workflow
from perdure.testing import context, crash_actor
from tests.end_to_end.core.tools import AT_ONCE, Quick, result, settled, single
from tests.end_to_end.finding.tools import found

FULL = {f"tag {number}": "x" for number in range(16)}


def test_a_run_is_found_by_all_of_the_given_pairs(client):
    client.start("echoes", id="a", tags={"order": "17", "shop": "north"})
    client.start_many("echoes", [1, 2], ids=["b", "c"], tags={"order": "170", "shop": "north"})
    client.start("echoes", id="d")
    assert found(client, tags={"order": "17"}) == ["a"]
    assert found(client, tags={"shop": "north"}) == ["c", "b", "a"]
    assert found(client, tags={"shop": "north", "order": "170"}) == ["c", "b"]
    assert found(client, tags={"shop": "17"}) == found(client, tags={"order1": "7"}) == []
    assert found(client, tags={}) == ["d", "c", "b", "a"]
    assert client.run("a").info(steps=False).tags == {"order": "17", "shop": "north"}
    assert client.run("d").info().tags == {}


@pytest.mark.parametrize(
    ("tags", "error", "message"),
    [
        (FULL | {"one": "more"}, ValueError, "at most 16 tags"),
        ({"order": 17}, TypeError, "the tag 'order' must be of type str"),
        ({17: "order"}, TypeError, "a tag's name"),
        ({"order": ""}, ValueError, "must not be empty"),
        ({"a\0b": "c"}, ValueError, "NUL"),
        ({"order": "x" * 129}, ValueError, "128"),
        (["order"], TypeError, "must map names"),
    ],
)
def test_bad_tags_are_refused_and_start_nothing(simulated, tags, error, message):
    wf = single(print)
    with pytest.raises(error, match=message):
        simulated.start(wf, tags=tags)
    with pytest.raises(error, match=message):
        simulated.start_many(wf, [1], tags=tags)
    with pytest.raises(error, match=message):
        simulated.runs(tags=tags)
    assert simulated.count() == 0


def test_neither_a_callers_dict_nor_a_repeated_start_changes_a_runs_tags(client):
    tags = {"order": "17"}
    run = client.start("asks", id="r", tags=tags)
    tags["order"] = run.info().tags["order"] = "18"
    assert client.start("asks", id="r", tags=tags) == run
    run.send("answer")
    assert settled(run).tags == {"order": "17"}


def test_a_steps_tags_commit_with_its_outcome(simulated, form):
    async def step(ctx):
        await ctx.aio.tag(stage=f"attempt {ctx.attempt}", **{f"only {ctx.attempt}": "x"})
        if ctx.attempt == 1:
            raise ValueError
        await ctx.aio.wait("go")

    run = simulated.start(single(form(step), retry=AT_ONCE), id="r", tags={"stage": "new"})
    assert run.wait().tags == {"stage": "new"}
    run.send("go")
    assert run.wait().tags == {"stage": "attempt 2", "only 2": "x"}
    assert found(simulated, tags={"stage": "new"}) == []
    assert found(simulated, tags={"stage": "attempt 2"}) == ["r"]
    [event] = [event for event in run.history() if event.kind == "run_tagged"]
    assert event.details == {"tags": {"stage": "attempt 2", "only 2": "x"}}


@pytest.mark.parametrize("executor", ["threads", "processes"])
def test_a_function_tags_at_the_call_and_a_replay_does_not_tag_again(open_system, executor):
    @activity
    def pack():
        current().tag(stage="packed")

    @workflow(executor=executor)
    def order():
        current().tag(stage="new", self="allowed")
        current().wait("paid")
        pack()
        current().wait("sent")

    system = open_system(order)
    run = system.start(order, id="r")
    assert settled(run).tags == {"stage": "new", "self": "allowed"}
    run.send("paid")
    assert settled(run).tags["stage"] == "packed"
    system.close()
    system = open_system(order)
    system.run("r").send("sent")
    result(system.run("r"))
    assert found(system, tags={"stage": "packed"}) == ["r"]
    assert [event.kind for event in system.run("r").history()].count("run_tagged") == 2


def test_the_branches_of_an_async_function_each_tag(simulated):
    @activity
    async def label(name):
        await current().aio.tag(**{f"by {name}": "activity"})

    @workflow
    async def order():
        async def branch(name):
            await current().aio.wait(name)
            await current().aio.tag(**{name: "done"})
            await label(name)

        await asyncio.gather(branch("a"), branch("b"))

    run = simulated.start(order, id="r")
    run.send("b")
    assert run.wait().tags == {"b": "done", "by b": "activity"}
    simulated.register(order)  # which drops the parked function
    run.send("a")
    run.result()
    assert run.info().tags == {"a": "done", "b": "done", "by a": "activity", "by b": "activity"}


def test_an_activity_that_fails_leaves_no_tag(simulated):
    @activity(retry=Retry(attempts=1))
    def charge():
        current().tag(charged="yes")
        raise ValueError

    run = simulated.start(single(lambda ctx: charge()))
    assert (run.wait().status, run.info().tags) == ("failed", {})


@pytest.mark.parametrize("kind", ["step", "function"])
def test_a_17th_tag_raises_at_the_call_and_changes_nothing(simulated, kind):
    def body():
        with pytest.raises(ValueError, match="at most 16 tags"):
            current().tag(**{"tag 0": "lost", "one": "more"})
        current().wait("go")
        current().tag(**{"tag 1": "changed"})

    wf = single(lambda ctx: body()) if kind == "step" else workflow(body)
    run = simulated.start(wf, tags=FULL)
    run.wait()
    simulated.register(wf)
    run.send("go")
    run.result()
    assert run.info().tags == FULL | {"tag 1": "changed"}


def test_a_step_whose_room_for_a_tag_was_taken_meanwhile_fails_with_no_effect(system, signals):
    def slow(ctx):
        ctx.tag(slow="x")
        ctx.effects.put("key", "value")
        signals.set("tagged")
        signals.wait("go")

    def quick(ctx):
        signals.wait("tagged")
        ctx.tag(quick="x")

    wf, tags = Quick(), dict(list(FULL.items())[1:])
    wf.step(slow)
    wf.step(quick)
    run = system.start(wf, tags=tags)
    result(run, "quick")
    signals.set("go")
    with pytest.raises(RunFailed, match="at most 16 tags"):
        result(run)
    assert (run.info().tags, system.kv.get("key")) == (tags | {"quick": "x"}, None)


@pytest.mark.parametrize("kind", ["step", "function"])
def test_a_tag_inside_once_is_refused(simulated, kind):
    def body():
        with pytest.raises(StepMisuse, match=r"inside ctx\.once"):
            current().once("memo", current().tag, a="b")

    run = simulated.start(single(lambda ctx: body()) if kind == "step" else workflow(body))
    run.result()
    assert run.info().tags == {}


def test_tags_outlast_a_snapshot_and_a_crash(simulated):
    def loop(ctx):
        if ctx.round == 0:
            ctx.tag(first="round")
        if ctx.round < 300:
            return Continue(None)
        ctx.tag(last=ctx.wait("go"))

    run = simulated.start(single(loop), id="r", tags={"from": "start"})
    run.wait()
    crash_actor(simulated, "run/r")
    run.send("go", "too")
    assert run.wait().tags == {"from": "start", "first": "round", "last": "too"}


def test_a_retry_keeps_the_tags_that_its_run_ended_with(simulated):
    wf = Quick()
    wf.step(lambda ctx: ctx.tag(added="later"), name="first")
    wf.step(lambda ctx: 1 / 0, name="second", after="first")
    run = simulated.start(wf, id="r", tags={"order": "17"})
    run.wait()
    assert run.retry(id="again").info().tags == {"order": "17", "added": "later"}
    assert found(simulated, tags={"added": "later"}) == ["again", "r"]


def test_code_outside_any_run_may_tag():
    assert activity(lambda: current().tag(a="b") or "done")() == "done"
    with pytest.raises(TypeError, match="the tag 'a'"):
        context().tag(a=1)
