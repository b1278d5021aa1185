"""The decorators, `bind`, the ways to start a function, and what bad calls are told."""

import asyncio
import inspect
import json
import subprocess
import sys
from datetime import UTC, datetime

import pytest

import perdure
from perdure import InvalidWorkflow, StepMisuse, Workflow, activity, current, workflow
from perdure.testing import SimulatedSystem
from tests.end_to_end.durable.support import failure_of, result_of
from tests.support import ROOT


@activity
def double(number: int) -> int:
    """Twice as much."""
    return 2 * number


@workflow
def order(total: int, email: str = "none", *, gift: bool = False):
    return double(total), email, gift


@workflow(name="no arguments")
async def constant():
    return 7


def test_a_decorated_function_keeps_its_name_docstring_and_signature():
    assert (double.__name__, double.__doc__) == ("double", "Twice as much.")
    assert list(inspect.signature(order).parameters) == ["total", "email", "gift"]
    assert inspect.iscoroutinefunction(constant)


def test_every_way_to_start_a_function(open_system):
    system = open_system(order)
    runs = [
        system.start(order.bind(1, email="a@b.c", gift=True)),
        system.start(order, 2),
        system.start("order", 3),
        *system.start_many(order, [4, 5]),
        *system.start_many([order.bind(6, "x"), constant.bind(), double.bind(4)]),
        system.start(constant),
    ]
    assert [result_of(run) for run in runs] == [
        (2, "a@b.c", True),
        *((2 * total, "none", False) for total in (2, 3, 4, 5)),
        (12, "x", False),
        7,
        8,
        7,
    ]
    assert runs[-1].info().workflow == "no arguments"
    assert len(list(system.runs(workflow=order))) == 6


def test_none_and_a_tuple_are_arguments_like_any_other():
    @workflow
    def echo(value="default"):
        return value

    with SimulatedSystem() as system:
        calls = [echo.bind(), echo.bind(None), echo.bind((1, 2)), echo.bind(value=[])]
        assert [run.result() for run in system.start_many(calls)] == ["default", None, (1, 2), []]


def test_a_call_is_started_from_aio_a_schedule_a_step_and_a_connection(open_system, directory):
    graph = Workflow("graph")

    @graph.step
    def step(ctx):
        return ctx.call(order.bind(1, "called")), ctx.spawn(order.bind(2, "spawned"), id="spawn")

    system = open_system(graph)
    assert result_of(system.start(graph)) == ((2, "called", False), "spawn")
    assert result_of(system.run("spawn")) == (4, "spawned", False)
    assert result_of(asyncio.run(system.aio.start(order.bind(3)))) == (6, "none", False)
    with perdure.connect(directory) as client:
        assert result_of(client.start(order.bind(4, gift=True))) == (8, "none", True)
    with SimulatedSystem(now=datetime(2030, 1, 1, 0, 30, tzinfo=UTC)) as simulated:
        simulated.schedule("hourly", order.bind(5, "tick"), "0 * * * *")
        simulated.advance(3600)
        assert [run.result() for run in simulated.runs()] == [(10, "tick", False)]


@pytest.mark.parametrize(
    ("arguments", "result"),
    [([1, "a@b.c"], [2, "a@b.c", False]), ({"total": 2, "gift": True}, [4, "none", True])],
)
def test_the_cli_passes_a_list_or_an_object_as_the_arguments(
    open_system, directory, arguments, result
):
    system = open_system(order)
    command = ["--dir", directory, "start", "order", "--id", "one", "--args", json.dumps(arguments)]
    subprocess.run([sys.executable, "-m", "perdure", *command], check=True, cwd=ROOT)
    assert list(result_of(system.run("one"))) == result


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda system: order.bind(), r"missing .*'total'; it takes \(total, email='none', \*?"),
        (lambda system: order.bind(1, colour="red"), "unexpected keyword argument 'colour'"),
        (lambda system: system.start(order), "missing .*'total'"),
        (lambda system: system.start(order.bind(1), 2), "give them all to bind"),
        (lambda system: system.start(double(1)), r"not int; for a function, pass fn.bind"),
        (lambda system: system.start(lambda: 1), "decorate it with @workflow"),
        (lambda system: system.start_many([order.bind(1), order]), r"a list of fn.bind"),
        (lambda system: system.start_many(order), r"a list of fn.bind"),
        (lambda system: workflow("order"), "pass name='order'"),
        (lambda system: workflow(lambda: (yield)), "cannot yield"),
        (lambda system: activity(lambda: (yield)), "stream with current"),
        (lambda system: activity(retry=3)(len), "retry"),
        (lambda system: perdure.Retry(give_up_on=("ValueError",)), "give_up_on"),
    ],
)
def test_a_bad_call_shows_the_right_one_and_starts_nothing(mistake, message):
    with SimulatedSystem() as system:
        with pytest.raises(TypeError, match=message):
            mistake(system)
        assert not list(system.runs())


def test_a_workflow_called_outside_a_run_shows_how_to_start_it():
    with pytest.raises(StepMisuse, match=r"system.start\(order.bind"):
        order(1)
    with pytest.raises(StepMisuse, match=r"system.start\(constant.bind"):
        asyncio.run(constant())


def test_outside_a_run_an_activity_is_a_plain_call_with_a_fresh_key():
    @activity
    def key():
        current().progress(1)
        assert current().idempotency_key == current().idempotency_key
        return current().idempotency_key

    @activity
    async def fail():
        raise KeyError("as it is")

    assert double(4) == 8 and key() != key()
    with pytest.raises(KeyError):
        asyncio.run(fail())


def test_a_name_that_another_modules_function_holds_is_refused():
    def other():
        pass

    other.__module__ = "elsewhere"
    with SimulatedSystem([order]) as system:
        with pytest.raises(InvalidWorkflow, match="'order' is taken"):
            system.register(workflow(name="order")(other))
        assert system.start("order", 1).result() == (2, "none", False)


def test_a_method_can_be_an_activity(system):
    class Bank:
        fee = 1

        @activity
        def charge(self, total):
            return total + self.fee

    @workflow
    def pay():
        return Bank().charge(10)

    assert result_of(system.start(pay)) == 11


@pytest.mark.parametrize("handle", ["kv", "effects"])
def test_a_function_may_not_touch_keys_itself(handle):
    @workflow
    def impure():
        getattr(current(), handle)

    with SimulatedSystem() as system:
        error = failure_of(system.start(impure)).error
    assert error.type == "StepMisuse" and "do that in an activity" in error.message


def test_a_journal_past_the_limit_points_to_continue(monkeypatch):
    monkeypatch.setattr("perdure._step.journal.MOST_CALLS", 5)

    @workflow
    def counted(calls):
        return [double(number) for number in range(calls)]

    with SimulatedSystem() as system:
        assert len(system.start(counted, 5).result()) == 5
        assert "Continue(state)" in failure_of(system.start(counted, 6)).error.message


def test_the_cli_refuses_arguments_for_a_graph(open_system, directory):
    system = open_system(Workflow.sequence("graph", [print]))
    command = [
        sys.executable,
        "-m",
        "perdure",
        "--dir",
        directory,
        "start",
        "graph",
        "--args",
        "[1, 2]",
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 2 and "is a graph" in done.stderr and not list(system.runs())


def test_a_result_that_was_not_awaited_says_so():
    @workflow
    async def forgetful():
        (pending := constant()).close()
        return [pending]

    with SimulatedSystem() as system:
        assert "await it first" in failure_of(system.start(forgetful)).error.message
