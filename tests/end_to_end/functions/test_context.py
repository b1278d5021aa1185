"""What a function does through `current()`: time, input, children, output and rounds."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from perdure import (
    Continue,
    RunConflict,
    RunFailed,
    WaitTimeout,
    Workflow,
    activity,
    current,
    workflow,
)
from perdure.testing import SimulatedSystem
from tests.end_to_end.durable.support import closed, failure_of, reaches, result_of

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)
HOUR = timedelta(hours=1)


@pytest.fixture
def simulated():
    with SimulatedSystem(now=NOON) as system:
        yield system


@pytest.fixture(params=["function", "step"])
def define(request):
    def define(body):
        if request.param == "function":
            return workflow(name="body")(body)
        graph = Workflow("body")
        graph.step(lambda ctx: body(), name="body")
        return graph

    return define


def test_now_is_the_same_on_every_replay_and_a_sleep_can_last_until_a_time(simulated, define):
    def body():
        began = current().now()
        current().sleep(began + HOUR)
        current().sleep(began)
        return began, current().now()

    began, ended = simulated.start(define(body)).result()
    assert began.tzinfo is UTC
    assert [round((time - NOON) / HOUR, 3) for time in (began, ended)] == [0, 1]


def test_a_naive_time_is_refused(simulated, define):
    run = simulated.start(define(lambda: current().sleep(datetime(2031, 1, 1))))
    assert "needs a time zone" in failure_of(run).error.message


def test_wait_any_takes_the_earliest_input_and_only_that(simulated, define):
    def body():
        ctx = current()
        ctx.wait("go")
        taken = [ctx.wait_any(["yes", "no"]), ctx.wait("yes"), ctx.wait_any({"yes", "no"})]
        with pytest.raises(WaitTimeout):
            ctx.wait_any(["yes", "no"], timeout=HOUR)
        return [*taken, ctx.wait_any(["late", "later"])]

    run = simulated.start(define(body))
    for name, value in [("no", 1), ("yes", 2), ("no", 3), ("go", None)]:
        run.send(name, value)
    simulated.advance(2 * HOUR)
    run.send("later", 4)
    assert run.result() == [("no", 1), 2, ("no", 3), ("later", 4)]


@pytest.mark.parametrize("names", ["yes", []])
def test_wait_any_refuses_what_is_not_some_names(simulated, names):
    run = simulated.start(workflow(name="w")(lambda: current().wait_any(names)))
    assert "names" in failure_of(run).error.message


def test_a_function_called_from_a_run_is_a_child_whose_error_is_the_cause(system):
    @workflow
    def invert(number):
        return current().run_id, 1 / number

    @workflow
    def parent():
        try:
            invert(0)
        except RunFailed as failed:
            return type(failed.__cause__), invert(number=2)

    run = system.start(parent)
    cause, (child, value) = result_of(run)
    assert (cause, value) == (ZeroDivisionError, 0.5) and system.run(child).status == "completed"


def test_spawn_and_emit_happen_at_the_call_and_once(system, signals):
    job = activity(name="job")(lambda: signals.set("job"))

    @workflow
    def parent():
        current().emit("before")
        child = current().spawn(job.bind())
        current().wait("go")
        current().emit("after")
        return child

    run = system.start(parent)
    signals.wait("job")
    reaches(run, "waiting").send("go")
    child = result_of(run)
    assert [each.id for each in system.runs(workflow=job)] == [child]
    assert [each.value for each in run.stream()] == ["before", "after"]


def test_a_spawn_takes_an_id_a_delay_a_priority_and_a_serial_key(simulated, define):
    began = []

    @workflow
    def job(name):
        began.append((name, current().now()))
        current().sleep(HOUR)

    def body():
        current().spawn(job.bind("first"), serial_key="k")
        current().spawn(job.bind("second"), serial_key="k", priority=3)
        return current().spawn(job.bind("late"), id="late", delay=5 * HOUR)

    assert simulated.start(define(body)).result() == "late"
    simulated.advance(7 * HOUR)
    hours = {name: round((time - NOON) / HOUR) for name, time in began}
    assert hours == {"first": 0, "second": 1, "late": 5}


def test_a_spawn_under_another_workflows_id_raises_the_same_on_every_replay(simulated):
    job = activity(name="job")(lambda: None)

    @workflow
    def parent():
        try:
            current().spawn(job, id="parent")
        except RunConflict:
            current().sleep(1)
            return "conflict"

    assert simulated.start(parent, id="parent").result() == "conflict"


def test_continue_begins_an_empty_journal_with_new_keys(simulated):
    key = activity(name="key")(lambda: current().idempotency_key)

    @workflow
    def loop(rounds):
        keys = [*(current().state or ()), key()]
        return keys if len(keys) == rounds else Continue(keys)

    assert len(set(simulated.start(loop, 3).result())) == 3


def test_timeout_and_on_finish_are_as_a_graphs(simulated):
    outcomes = []

    @workflow(timeout=HOUR, on_finish=lambda ctx: outcomes.append(ctx.outcome.error.type))
    def slow():
        current().sleep(2 * HOUR)

    run = simulated.start(slow)
    assert run.wait().closed_at and outcomes == ["WorkflowTimeout"]


def test_cancelling_a_function_cancels_its_child(system):
    @workflow
    async def child():
        await current().aio.wait("never")

    @workflow
    async def parent():
        await asyncio.gather(child(), child())

    run = reaches(system.start(parent), "waiting")
    run.cancel()
    closed(run)
    assert [closed(each).status for each in system.runs(workflow=child)] == 2 * ["cancelled"]


def test_only_code_that_may_wait_is_told_that_it_can_suspend():
    def ask():
        return current().can_suspend

    @workflow
    def everywhere():
        return ask(), activity(ask)(), current().once("memo", ask)

    with SimulatedSystem() as system:
        assert system.start(everywhere).result() == (True, False, False)
        assert system.start(Workflow.sequence("graph", [lambda ctx: ask()])).result() is True
        assert system.start(activity(ask)).result() is ask() is False
