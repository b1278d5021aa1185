"""`Retry(exhausted="block")`, and `retry_now`."""

import asyncio
import os
import signal
from datetime import timedelta

import pytest

from perdure import Fail, NonRetryable, Retry, RunCancelled, Workflow, activity, current, workflow
from tests.end_to_end.durable.support import closed, reaches, result_of
from tests.support import eventually

BLOCK = Retry(attempts=2, delay=0, exhausted="block")
KINDS = ["step", "item", "activity", "activity in a step", "async activity", "background job"]


def running(kind, work, retry, **options):
    """A workflow that does `work`, under the name "charge", in one of the ways that there are."""
    graph = Workflow("order")
    charge = activity(name="charge", retry=retry, **options)(work)
    match kind:
        case "step":
            graph.step(lambda ctx: work(), name="charge", retry=retry, **options)
        case "item":
            graph.step(lambda ctx: [0], name="list")
            graph.map(lambda ctx, _: work(), name="charge", over="list", retry=retry, **options)
            graph.step(lambda ctx: ctx.result("charge")[0], name="first", after=["charge"])
        case "activity in a step":
            graph.step(lambda ctx: charge(), name="step")
        case "activity":
            return workflow(name="order")(lambda: charge())
        case "background job":
            return charge
        case "async activity":

            @activity(name="charge", retry=retry, **options)
            async def charge():
                return work()

            async def order():
                return (await asyncio.gather(charge(), current().aio.now()))[0]

            return workflow(name="order")(order)
    return graph


@pytest.mark.parametrize("kind", KINDS)
def test_spent_attempts_block_the_run_until_a_resume_gives_fresh_ones(open_system, signals, kind):
    def work():
        signals.set("tries", f"{current().attempt} {current().idempotency_key}")
        if signals.count("tries") < 6:
            raise ConnectionError("the bank is down")
        return "receipt"

    wf = running(kind, work, BLOCK, undo=lambda *_: signals.set("undone"))
    with open_system(wf) as system:
        info = system.start(wf, id="one").wait()
    assert info.status == "blocked" and "ConnectionError: the bank is down" in info.reason
    assert kind == "item" or info.steps["charge"].error.type == "ConnectionError"

    system = open_system(wf)
    system.register(wf)
    run = system.run("one")
    assert run.wait().status == "blocked" and signals.count("tries") == 2
    run.resume()
    assert run.wait().status == "blocked" and signals.count("tries") == 4
    run.resume()
    assert result_of(run) == "receipt" and not signals.count("undone")
    attempts, keys = zip(*map(str.split, signals.values("tries")), strict=True)
    assert attempts == 3 * ("1", "2") and len(set(keys)) == 1


@pytest.mark.parametrize("kind", ["step", "activity"])
def test_spent_crashes_and_non_retryable_block_too(system, signals, kind):
    def work():
        signals.set("tries")
        if signals.count("tries") == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        if signals.count("tries") == 2:
            raise NonRetryable("no such card")

    run = system.start(running(kind, work, Retry(crashes=1, exhausted="block")))
    assert "StepLost" in run.wait().reason
    run.resume()
    assert "no such card" in run.wait().reason
    run.resume()
    assert result_of(run) is None


def test_fail_a_collected_item_and_clean_up_do_not_block(simulated):
    graph = Workflow("order")
    graph.step(lambda ctx: [0], name="list", undo=lambda ctx: 1 / 0, retry=BLOCK)
    graph.map(lambda ctx, item: 1 / item, name="map", over="list", retry=BLOCK, on_error="collect")
    graph.step(lambda ctx: Fail("no"), name="last", after=["map"], retry=BLOCK)
    run = simulated.start(graph)
    assert run.wait().closed_at and run.status == "failed"
    assert {(each.step, each.undo) for each in run.failures()} == {
        ("map", False),
        ("last", False),
        ("list", True),
    }


def test_no_caller_sees_the_error_and_a_cancel_cleans_up(simulated):
    undone = []
    child = running("activity", lambda: 1 / 0, BLOCK, undo=undone.append)
    parent = simulated.start(workflow(name="parent")(lambda: child()))
    simulated.advance(3600)
    (blocked,) = simulated.runs(status="blocked")
    assert parent.status == "waiting" and not undone
    blocked.cancel()
    assert blocked.wait().closed_at and undone == [None]
    assert (
        parent.wait().status == "failed"
        and parent.failures()[0].error.type == RunCancelled.__name__
    )


def test_a_run_stays_blocked_until_each_of_its_spent_steps_is_dealt_with(system, signals):
    graph = Workflow("order")

    def work(ctx):
        signals.set("began")
        signals.wait("began", 2)
        raise NonRetryable(ctx.step)

    for name in "ab":
        graph.step(work, name=name, retry=BLOCK)
    graph.step(lambda ctx: ctx.result("a") + ctx.result("b"), name="sum", after=["a", "b"])
    run = system.start(graph)
    first, second = sorted("ab", key=lambda name: f"step {name!r}" not in run.wait().reason)
    run.complete_step(first, 1)
    assert f"step {second!r}" in run.wait().reason
    run.complete_step(second, 2)
    assert result_of(run) == 3


def test_time_spent_blocked_does_not_count_against_the_timeout(simulated):
    charge = activity(name="charge", retry=BLOCK)(lambda: 1 / 0)
    run = simulated.start(workflow(name="order", timeout=60)(lambda: charge()))
    simulated.advance(timedelta(days=1))
    run.complete_step("charge", "paid")
    assert run.result() == "paid"


def test_exhausted_takes_only_its_two_words():
    assert Retry(exhausted="block") != Retry()
    with pytest.raises(ValueError, match="exhausted"):
        Retry(exhausted="pause")


@pytest.mark.parametrize("kind", [*KINDS, "own executor"])
def test_retry_now_ends_a_backoff_and_nothing_else(system, kind):
    def work():
        return 1 / (current().attempt - 1)

    options = {"executor": "threads"} if kind == "own executor" else {}
    wf = running("activity" if options else kind, work, Retry(delay=3600), **options)
    run = reaches(system.start(wf), "waiting")
    eventually(lambda: all(each.status == "waiting" for each in system.runs()))
    sleeper = reaches(
        system.start(workflow(name="sleeper")(lambda: current().sleep(60))), "waiting"
    )
    sleeper.retry_now()
    run.retry_now()
    assert result_of(run) == 1 and sleeper.status == "waiting"
    closed(run).retry_now()
