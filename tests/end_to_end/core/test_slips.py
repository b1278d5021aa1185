"""The mistakes of a first day: each is named where it is made, or where it shows."""

import functools
import re

import pytest

from perdure import Workflow
from tests.end_to_end.core.tools import ask, echo, result, settled, single


def bare():
    pass


def each(ctx, item):
    pass


def yields(ctx):
    yield


async def yields_async(ctx):
    yield


@pytest.mark.parametrize(
    ("define", "complaint"),
    [
        (lambda wf: wf.step(bare), "a step must take (ctx), but bare takes ()"),
        (lambda wf: wf.step(each), "a step must take (ctx), but each takes (ctx, item)"),
        (lambda wf: wf.map(ask, over=echo), "a step must take (ctx, item), but ask takes (ctx)"),
        (lambda wf: wf.step(ask, undo=bare), "undo must take (ctx)"),
        (lambda wf: wf.map(each, over=echo, undo=ask), "undo must take (ctx, item)"),
        (lambda wf: Workflow("other", on_finish=bare), "on_finish must take (ctx)"),
        (lambda wf: wf.step(yields), "ctx.emit"),
        (lambda wf: wf.step(yields_async), "ctx.emit"),
        (lambda wf: wf.step("charge"), "pass name='charge'"),
    ],
)
def test_a_function_that_could_never_run_is_refused_and_adds_no_step(system, define, complaint):
    wf = single(echo)
    with pytest.raises(TypeError, match=re.escape(complaint)):
        define(wf)
    assert result(system.start(wf, "unchanged")) == "unchanged"


def test_a_step_may_have_defaults_a_decorator_that_adds_arguments_or_no_signature(system):
    def needs_session(ctx, session):
        return session

    @functools.wraps(needs_session)
    def given_session(ctx):
        return needs_session(ctx, "session")

    assert result(system.start(single(given_session))) == "session"
    assert result(system.start(single(lambda ctx, rate=2: rate))) == 2
    assert result(system.start(single(bool))) is True


def test_start_many_does_not_take_one_dict_for_a_run_per_key(system):
    with pytest.raises(TypeError, match="put them in a list"):
        system.start_many(single(echo), {"total": 42})
    assert list(system.runs()) == []


@pytest.mark.parametrize("step", [None, "only"])
def test_a_wait_that_times_out_says_when_more_waiting_would_not_help(system, step):
    def advice(run):
        with pytest.raises(TimeoutError) as caught:
            run.result(step, timeout=0)
        return str(caught.value)

    blocked = system.start(single(echo, "mistyped", executor="thread"))
    asking = system.start(single(ask))
    for run in (blocked, asking):
        settled(run)
    assert re.search("is blocked: .*'thread'", advice(blocked))
    assert "waits for input" in advice(asking)
    asking.pause()
    assert "is paused" in advice(asking)
    assert "wait again" in advice(system.start(single(echo, "later"), delay=3600))


def test_a_number_given_to_result_is_shown_where_a_timeout_goes(system):
    with pytest.raises(TypeError, match="pass timeout="):
        system.start(single(echo)).result(5)
