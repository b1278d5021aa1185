"""Steps that wait for input, and the calls that send it."""

import contextlib

import pytest

from perdure import Continue, NotWaiting, Retry, RunEnded, WaitTimeout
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
)
from tests.support import eventually


def test_a_waiting_step_frees_its_worker_and_runs_again_as_the_same_attempt(open_system, signals):
    def approve(ctx):
        signals.set("attempt", ctx.attempt)
        return ask(ctx)

    system = open_system(workers=1)
    run = system.start(single(approve, executor="processes"))
    info = settled(run)
    assert (info.status, info.steps["only"].status) == ("waiting", "waiting")
    assert info.steps["only"].waiting_for == "answer"
    assert result(system.start(single(echo, "other", executor="processes"), 1)) == 1
    run.send("answer", {"approved": True})
    assert result(run) == {"approved": True}
    assert signals.values("attempt") == ["1", "1"]


def test_a_waiting_run_has_no_actor_and_survives_a_restart(open_system):
    wf = single(ask)
    with open_system(wf) as system:
        settled(system.start(wf, id="r"))
        eventually(lambda: system.stats().actors == 0)
    system = open_system(wf)
    assert (system.run("r").status, system.stats().actors) == ("waiting", 0)
    system.run("r").send("answer", 42)
    assert result(system.run("r")) == 42


@on_each_executor
@pytest.mark.parametrize("caught", [Exception, BaseException])
def test_a_step_is_suspended_even_if_it_swallows_the_interruption(system, caught, executor):
    def careless(ctx):
        with contextlib.suppress(caught):
            return ask(ctx)
        ctx.effects.put("swallowed", "yes")

    run = system.start(single(careless, executor=executor))
    assert settled(run).status == "waiting"
    run.send("answer", "real")
    assert (result(run), system.kv.get("swallowed")) == ("real", None)


def test_input_sent_early_is_kept_in_order_and_by_name(system):
    run = system.start(single(lambda ctx: [ctx.wait(name) for name in ("go", "a", "b", "a")]))
    for name, value in [("a", 1), ("b", 2), ("a", 3), ("a", "spare"), ("go", None)]:
        run.send(name, value)
    assert result(run) == [None, 1, 2, 3]


def test_each_input_is_consumed_by_one_wait(system):
    wf = Quick()
    wf.step(ask, name="a")
    wf.step(ask, name="b")
    run = system.start(wf)
    settled(run)
    run.send("answer", 1)
    assert sorted(step.status for step in settled(run).steps.values()) == ["completed", "waiting"]
    run.send("answer", 2)
    assert {result(run, "a"), result(run, "b")} == {1, 2}


def test_a_retry_sees_the_same_input_and_the_next_round_the_next(system):
    seen = []

    def converse(ctx):
        seen.append(ask(ctx))
        if ctx.attempt == 1:
            fail(ctx)
        return Continue() if ctx.round == 0 else None

    run = system.start(single(converse, retry=AT_ONCE))
    run.send("answer", "one")
    run.send("answer", "two")
    result(run)
    assert seen == ["one", "one", "two", "two"]


def test_a_wait_that_times_out_fails_the_step_with_no_retry(system):
    wf = single(lambda ctx: ctx.wait("answer", timeout=0.05), retry=Retry(delay=HOUR))
    error = failure(system.start(wf)).error
    assert error.type == "WaitTimeout"
    assert "'answer'" in error.message


@pytest.mark.parametrize("timeout", [0, 0.05])
def test_a_wait_that_timed_out_does_so_on_every_rerun(system, timeout):
    def patient(ctx):
        with pytest.raises(WaitTimeout):
            ctx.wait("answer", timeout)
        ctx.wait("go")
        return ctx.wait("answer", timeout)

    run = system.start(single(patient))
    eventually(lambda: run.info().steps["only"].waiting_for == "go")
    run.send("answer", "late")
    run.send("go")
    assert result(run) == "late"


def test_a_poll_never_suspends(system, signals):
    def poll(ctx):
        signals.set("ran")
        with pytest.raises(WaitTimeout):
            ctx.wait("answer", timeout=0)

    result(system.start(single(poll)))
    assert signals.count("ran") == 1


def test_a_waits_deadline_is_not_moved_by_a_restart(open_system):
    wf = single(lambda ctx: ctx.wait("answer", timeout=HOUR))
    with open_system(wf) as system:
        wake_at = reaches(system.start(wf, id="r"), "only", "waiting").wake_at
    assert wake_at is not None
    assert open_system(wf).run("r").info().steps["only"].wake_at == wake_at


def test_a_send_with_an_id_already_seen_does_nothing_even_after_a_restart(open_system):
    wf = single(lambda ctx: [ask(ctx), ask(ctx)])
    with open_system(wf) as system:
        system.start(wf, id="r").send("answer", 1, id="first")
    run = open_system(wf).run("r")
    run.send("answer", "repeat", id="first")
    run.send("answer", 2, id="second")
    assert result(run) == [1, 2]
    run.send("answer", "repeat after the end", id="second")


def test_a_send_to_a_step_reaches_that_step_and_only_while_it_waits(system, signals):
    wf = Quick()
    wf.step(ask, name="a")
    wf.step(ask, name="b")
    wf.step(lambda ctx: hold(ctx, signals) or ask(ctx), name="busy")
    run = system.start(wf)
    reaches(run, "a", "waiting")
    reaches(run, "b", "waiting")
    for name, step in [("answer", "busy"), ("other", "a"), ("answer", "typo")]:
        with pytest.raises(NotWaiting, match=repr(step)):
            run.send(name, "refused", step=step, id="reused")
    run.send("answer", "for b", step="b", id="reused")
    signals.set("go")
    steps = settled(run).steps
    assert (steps["a"].status, steps["busy"].status) == ("waiting", "waiting")
    assert result(run, "b") == "for b"


@pytest.mark.parametrize("step", [echo, fail, ask])
def test_a_send_to_a_decided_run_is_refused(system, step):
    run = system.start(single(step))
    settled(run)
    run.cancel()
    with pytest.raises(RunEnded, match=run.status):
        run.send("answer")


def test_input_for_a_paused_run_waits_for_the_resume(system):
    run = system.start(single(ask))
    settled(run)
    run.pause()
    run.send("answer", 1)
    assert settled(run).status == "paused"
    run.resume()
    assert result(run) == 1


def test_resume_input_is_the_latest_input_that_the_step_received(system):
    run = system.start(single(lambda ctx: [ask(ctx), ask(ctx)]))
    settled(run)
    run.send("unasked", 0)
    assert run.resume_input("only") is None
    for value in (1, "x" * 100_000):
        run.send("answer", value)
        settled(run)
        assert run.resume_input("only") == value
