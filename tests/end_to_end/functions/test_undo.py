"""Clean-up of the activities that a run has called."""

import asyncio

import pytest

from perdure import Continue, Fail, Retry, RunCancelled, Workflow, activity, current, workflow
from perdure.testing import SimulatedSystem
from tests.end_to_end.durable.support import NEVER, closed, failure_of, reaches, result_of


@pytest.fixture
def book(signals):
    def cancel(result, what, *, fails=False):
        signals.set("undone", f"{what}: {result}")

    @activity(name="book", undo=cancel, retry=NEVER)
    def book(what, *, fails=False):
        if fails:
            raise OSError("half done")
        return what.upper()

    return book


def test_a_failed_run_undoes_every_call_that_began_newest_first(system, signals, book):
    @workflow(on_finish=lambda ctx: signals.set("undone", ctx.outcome.status))
    def trip():
        book("flight")
        current().sleep(0)
        book(what="hotel")
        book("car", fails=True)

    run = system.start(trip)
    failure_of(run)
    assert set(closed(run).info().cleanup) == {
        "undo:book",
        "undo:book#2",
        "undo:book#3",
        "on_finish",
    }
    assert signals.values("undone") == ["car: None", "hotel: HOTEL", "flight: FLIGHT", "failed"]


def test_a_cancelled_run_is_undone_and_a_completed_one_is_not(system, signals, book):
    @workflow
    def trip(what):
        book(what)
        current().wait("go")

    kept, cancelled = (reaches(run, "waiting") for run in system.start_many(trip, ["a", "b"]))
    kept.send("go")
    cancelled.cancel()
    with pytest.raises(RunCancelled):
        result_of(cancelled)
    closed(kept), closed(cancelled)
    assert signals.values("undone") == ["b: B"]


def test_calls_of_earlier_rounds_and_of_steps_are_undone_too(signals, book):
    graph = Workflow("graph")

    @graph.step(undo=lambda ctx: signals.set("undone", "the step"))
    def first(ctx):
        book("first")

    @graph.step(after=[first])
    def rounds(ctx):
        book(f"round {ctx.round}")
        return Fail("no") if ctx.round else Continue()

    with SimulatedSystem() as system:
        system.start(graph).wait()
    calls = [line.partition(":")[0] for line in signals.values("undone")]
    assert [call for call in calls if call != "the step"] == ["round 1", "round 0", "first"]
    assert calls.count("the step") == 1


def test_an_undo_has_the_activitys_attempts_and_a_key_of_its_own_and_its_failure_is_listed():
    keys = []

    async def refund(result, total):
        keys.append(current().idempotency_key)
        if total == 2:
            raise OSError("the bank is down")

    @activity(name="charge", undo=refund, retry=Retry(attempts=2))
    async def charge(total):
        keys.append(current().idempotency_key)

    @workflow
    async def order():
        await asyncio.gather(charge(1), charge(2))
        return Fail("no courier")

    with SimulatedSystem() as system:
        run = system.start(order)
        run.wait()
        undone = [(each.step, each.error.type) for each in run.failures() if each.undo]
    assert undone == [("charge#2", "OSError")]
    assert len(keys) == 5 and len(set(keys)) == 4 and keys[2] == keys[3]


def test_a_call_on_an_executor_of_its_own_is_undone_once(system, signals):
    def refund(result, fails):
        signals.set("undone", result)

    @activity(executor="threads", undo=refund, retry=NEVER)
    def charge(fails):
        return 1 / (not fails)

    @workflow
    def order():
        charge(False)
        charge(True)

    run = system.start(order)
    failure_of(run)
    closed(run)
    assert signals.values("undone") == ["None", "1.0"]


def test_a_background_job_that_fails_is_undone(system, signals, book):
    run = system.start(book.bind("car", fails=True))
    failure_of(run)
    closed(run)
    assert signals.values("undone") == ["car: None"]


def test_an_undo_that_clean_up_could_not_call_is_refused_before_any_work(system, signals):
    misfit = activity(name="misfit", undo=lambda result: None)(lambda total: signals.set("worked"))

    @workflow
    def wrong_arguments():
        misfit(1)

    @workflow
    def defined_inside():
        activity(name="local", undo=lambda result: None)(lambda: signals.set("worked"))()

    assert (
        "a result and then its arguments" in failure_of(system.start(wrong_arguments)).error.message
    )
    assert "could not find it again" in failure_of(system.start(defined_inside)).error.message
    assert not signals.count("worked")


def test_clean_up_is_blocked_until_the_activity_is_back():
    undone = []

    def version(name, aliases=()):
        charge = activity(name=name, aliases=aliases, undo=undone.append)(lambda: "receipt")
        return workflow(name="order")(lambda: (charge(), current().wait("go")))

    with SimulatedSystem([version("charge")]) as system:
        run = system.start("order")
        run.wait()
        system.register(version("pay"))
        run.cancel()
        assert "aliases=['charge']" in run.wait().reason + run.info().cleanup["undo:charge"].reason
        assert not undone
        system.register(version("pay", ["charge"]))
        assert run.wait().closed_at and undone == ["receipt"]
