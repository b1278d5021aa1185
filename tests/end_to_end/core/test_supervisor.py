"""A crashed actor is rebuilt from the log, and takes no other with it."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure import Continue, Retry, RunNotFound
from perdure.testing import crash_actor
from tests.end_to_end.core.tools import (
    HOUR,
    Quick,
    ask,
    echo,
    fail,
    hold,
    kinds,
    on_each_executor,
    reaches,
    result,
    settled,
    single,
)
from tests.support import eventually

FRAGILE = Retry(attempts=1, crashes=1)


@on_each_executor
@pytest.mark.parametrize("actor", ["run/r", "fences"])
def test_a_step_in_flight_is_fenced_off_and_runs_again_at_no_cost(system, signals, actor, executor):
    def work(ctx):
        execution = signals.count("began") + 1
        ctx.effects.put(f"execution {execution}", "")
        hold(ctx, signals)
        return execution, ctx.attempt

    wf = Quick(executor=executor)
    wf.step(lambda ctx: signals.set("settled"), name="first")
    wf.step(work, after=["first"], retry=FRAGILE)
    run = system.start(wf, id="r")
    signals.wait("began")
    crash_actor(system, actor)
    signals.wait("began", 2)
    signals.set("go")
    assert (result(run), signals.count("settled")) == ((2, 1), 1)
    assert list(system.kv.scan()) == [(b"execution 2", b"")]
    assert system.stats().actor_restarts == 1


def test_a_crash_of_one_run_or_of_the_purge_queue_disturbs_no_other_run(system, signals):
    wf = single(lambda ctx: hold(ctx, signals))
    bystander = system.start(wf)
    token = system.fences.issue("w", "a")
    system.start(single(ask, "other"), id="victim")
    signals.wait("began")
    crash_actor(system, "run/victim")
    crash_actor(system, "purges")
    signals.set("go")
    result(bystander)
    assert signals.count("began") == 1
    system.fences.accept("w", "a", token)


def test_a_rebuilt_run_is_as_it_was(system):
    wf = Quick()
    wf.step(echo)
    wf.step(fail, retry=Retry(delay=HOUR))
    wf.step(lambda ctx: [ctx.wait("late"), ctx.wait("early")], name="listener")
    run = system.start(wf, id="r")
    run.send("early", 1)
    for step, status in [("echo", "completed"), ("fail", "retrying"), ("listener", "waiting")]:
        reaches(run, step, status)
    run.pause()
    before = run.info(), kinds(run)
    crash_actor(system, "run/r")
    assert (run.info(), kinds(run)) == before
    run.resume()
    run.send("late", 2)
    reaches(run, "listener", "completed")
    assert result(run, "listener") == [2, 1]


def test_crashing_a_finished_run_changes_nothing(system):
    run = system.start(single(echo), id="r")
    before = settled(run), kinds(run)
    for _ in range(12):
        crash_actor(system, "run/r")
    assert (run.info(), kinds(run)) == before


def test_messages_around_a_crash_are_all_kept(system):
    def collect(ctx):
        received = [*(ctx.state or []), ask(ctx)]
        return received if len(received) == 60 else Continue(received)

    def send(number):
        run.send("answer", number)
        if number % 10 == 0:
            crash_actor(system, "run/r")

    run = system.start(single(collect, retry=FRAGILE), id="r")
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(send, range(60)))
    assert sorted(result(run)) == list(range(60))


def test_a_run_that_keeps_crashing_is_blocked_until_it_is_resumed(system, signals):
    run = system.start(single(lambda ctx: hold(ctx, signals), retry=FRAGILE), id="r")
    eventually(lambda: crash_actor(system, "run/r") or run.status == "blocked")
    info = settled(run)
    assert (info.status, "crash" in info.reason) == ("blocked", True)
    assert result(system.start(single(echo, "other"), "unharmed")) == "unharmed"
    signals.set("go")
    run.resume()
    assert settled(run).status == "completed"


@pytest.mark.parametrize(
    ("error", "name"), [(RunNotFound, "run/none"), (ValueError, "janitor"), (TypeError, None)]
)
def test_only_an_actor_that_exists_can_be_crashed(system, error, name):
    with pytest.raises(error):
        crash_actor(system, name)
    assert system.stats().actor_restarts == 0
