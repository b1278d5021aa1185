"""Declaring workflows, and what is refused before anything runs."""

import functools
from datetime import timedelta

import pytest

from perdure import Context, InvalidWorkflow, Retry, Run, Workflow
from tests.end_to_end.core.tools import ONCE, Quick, echo, fail, failure, result, single
from tests.stores import worker_of


def test_step_is_a_bare_or_called_decorator_or_a_plain_call_and_returns_its_function(system):
    def first(ctx):
        return 1

    def second(ctx):
        return ctx.result(first) + 1

    def third(ctx):
        return ctx.result("renamed") + 1

    wf = Workflow("forms")
    assert wf.step(first) is first
    assert wf.step(name="renamed", after=[first])(second) is second
    assert wf.step(third, after=["renamed"]) is third
    run = system.start(wf)
    assert result(run) == 3
    assert result(run, second) == result(run, "renamed") == 2


def test_the_result_is_the_last_declared_step_unless_another_is_named(system):
    def declare(wf):
        wf.step(lambda ctx: "late", name="late", after=["early"])
        wf.step(lambda ctx: "early", name="early")
        return wf

    assert result(system.start(declare(Quick("default")))) == "early"
    assert result(system.start(declare(Quick("named", result="late")))) == "late"


def test_a_sequence_runs_each_function_after_the_one_before(system):
    def double(ctx):
        return 2 * ctx.result(echo)

    def describe(ctx):
        return f"{ctx.result(echo)} became {ctx.result(double)}"

    run = system.start(Workflow.sequence("line", iter([echo, double, describe])), 4)
    assert result(run) == "4 became 8"
    assert [step.after for step in run.info().steps.values()] == [(), ("echo",), ("double",)]


def test_a_sequence_takes_options_for_the_workflow_and_for_its_steps(system, directory):
    wf = Workflow.sequence("line", [echo, fail], result=echo, retry=ONCE, executor="threads")
    run = system.start(wf)
    assert failure(run).step == "fail"
    step = run.info().steps["fail"]
    assert (step.attempt, worker_of(step, directory)) == (1, "host")


def test_methods_partials_and_callable_objects_are_steps(system):
    class Shop:
        def price(self, ctx):
            return 10

        def __call__(self, ctx):
            return ctx.result(self.price) + ctx.result(taxed)

    shop, taxed = Shop(), functools.partial(lambda tax, ctx: tax, 2)
    wf = Quick()
    wf.step(shop.price)
    wf.step(taxed, name="tax")
    wf.step(shop, name="total", after=[shop.price, taxed])
    assert result(system.start(wf)) == 12


def test_a_parent_listed_twice_or_given_alone_is_one_edge(system):
    wf = Quick()
    wf.step(echo)
    wf.step(lambda ctx: 1, name="twice", after=[echo, "echo"])
    wf.step(lambda ctx: 2, name="alone", after="twice")
    run = system.start(wf)
    assert result(run) == 2
    assert [step.after for step in run.info().steps.values()] == [(), ("echo",), ("twice",)]


@pytest.mark.parametrize(
    ("edges", "options", "complaint"),
    [
        ({}, {}, "no steps"),
        ({"a": ["a"]}, {}, r"cycle \(a -> a\)"),
        ({"free": [], "a": ["b"], "b": ["a"]}, {}, r"cycle \((a -> b -> a|b -> a -> b)\)"),
        ({"a": ["typo"]}, {}, "no step 'typo'"),
        ({"a": [fail]}, {}, "'fail' is not one of its steps"),
        ({"a": [], "b": [], "c": [echo]}, {}, "'echo' is several steps"),
        ({"a": []}, {"result": "typo"}, "no step 'typo'"),
    ],
)
def test_a_workflow_that_cannot_run_is_refused_before_anything_starts(
    open_system, edges, options, complaint
):
    wf = Quick(**options)
    for name, after in edges.items():
        wf.step(echo, name=name, after=after)
    with pytest.raises(InvalidWorkflow, match=complaint):
        open_system(wf)
    system = open_system()
    for call in (system.register, system.start):
        with pytest.raises(InvalidWorkflow, match=complaint):
            call(wf)
    assert list(system.runs()) == []


def test_a_duplicate_name_is_refused_and_the_first_step_stays(system):
    wf = single(echo)
    with pytest.raises(InvalidWorkflow, match="already has a step 'only'"):
        wf.step(fail, name="only")
    assert result(system.start(wf, "kept")) == "kept"


def test_a_step_with_no_name_of_its_own_is_asked_for_one():
    with pytest.raises(InvalidWorkflow, match="name="):
        Quick().step(functools.partial(echo))


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        ("name", "", ValueError),
        ("name", 7, TypeError),
        ("after", [7], TypeError),
        ("after", 7, TypeError),
        ("retry", 3, TypeError),
        ("timeout", 0, ValueError),
        ("timeout", float("nan"), ValueError),
        ("timeout", "30", TypeError),
        ("lease", timedelta(seconds=-1), ValueError),
        ("executor", None, TypeError),
        ("retries", 3, TypeError),
    ],
)
def test_a_bad_step_option_is_named_and_adds_no_step(system, option, value, error):
    wf = single(echo)
    with pytest.raises(error, match=option):
        wf.step(fail, **{option: value})
    assert result(system.start(wf, "unchanged")) == "unchanged"


def test_an_unknown_step_option_lists_the_known_ones():
    with pytest.raises(TypeError, match=r"no option 'retries'.*retry, timeout"):
        Quick().step(retries=3)(echo)


@pytest.mark.parametrize("steps", [[echo, None], [echo, "fail"], echo])
def test_a_sequence_takes_only_a_list_of_functions(steps):
    with pytest.raises(TypeError, match="step"):
        Workflow.sequence("line", steps)


@pytest.mark.parametrize(
    ("make", "option", "value", "error"),
    [
        (Quick, "name", "", ValueError),
        (Quick, "name", None, TypeError),
        (Quick, "result", 0, TypeError),
        (Quick, "max_concurrent", 0, ValueError),
        (Quick, "max_concurrent", 1.5, TypeError),
        (Quick, "timeout", -1, ValueError),
        (Quick, "fail_fast", "yes", TypeError),
        (Retry, "attempts", 0, ValueError),
        (Retry, "attempts", True, TypeError),
        (Retry, "delay", -1, ValueError),
        (Retry, "factor", 0.5, ValueError),
        (Retry, "max_delay", float("inf"), ValueError),
        (Retry, "jitter", 2, ValueError),
        (Retry, "crashes", 0, ValueError),
    ],
)
def test_a_bad_workflow_or_retry_option_is_named_at_the_call(make, option, value, error):
    with pytest.raises(error, match=option):
        make(**{option: value})


def test_retry_has_its_documented_defaults():
    assert Retry() == Retry(attempts=3, delay=1, factor=2, max_delay=60, jitter=0.1, crashes=5)


def test_workflows_contexts_and_runs_take_type_arguments(system):
    wf = Workflow[int, str]("typed")

    @wf.step(executor="threads")
    def show(ctx: Context[int]) -> str:
        return str(ctx.input)

    assert result(system.start(wf, 5)) == "5"
    assert (Workflow[int].__origin__, Run[str].__origin__) == (Workflow, Run)


def test_a_step_added_later_is_part_of_new_runs(system):
    wf = single(echo)
    assert result(system.start(wf, 1)) == 1
    wf.step(lambda ctx: ctx.result("only") + 1, name="added", after=["only"])
    assert result(system.start(wf, 1)) == 2
