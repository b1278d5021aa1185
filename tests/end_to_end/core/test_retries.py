"""Attempts, backoff, timeouts and leases."""

import asyncio
import os
import time
from datetime import datetime, timedelta

import pytest

from perdure import NonRetryable, Retry, RetryAfter, ThreadExecutor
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
from tests.support import DEADLINE, eventually, is_alive


def backoffs(run):
    return [
        (datetime.fromisoformat(event.details["until"]) - event.at).total_seconds()
        for event in run.history()
        if event.kind == "step_retrying"
    ]


@on_each_executor
def test_a_step_is_tried_again_until_it_works(system, executor):
    wf = single(lambda ctx: ctx.attempt == 3 or fail(ctx), retry=AT_ONCE, executor=executor)
    run = system.start(wf)
    assert result(run) is True
    assert run.info().steps["only"].attempt == 3


@on_each_executor
def test_a_step_out_of_attempts_fails_the_run_with_its_last_error(system, signals, executor):
    def broken(ctx):
        signals.set("attempt", ctx.attempt)
        raise LookupError(f"attempt {ctx.attempt}")

    run = system.start(single(broken, retry=AT_ONCE, executor=executor))
    failed = failure(run)
    assert signals.values("attempt") == ["1", "2", "3"]
    assert (failed.step, failed.error.type) == ("only", "LookupError")
    assert failed.error.message == "attempt 3"
    assert "in broken" in failed.error.traceback
    assert run.info().steps["only"].error == failed.error
    assert "attempt 3" in run.info().reason


def test_backoff_grows_by_its_factor_up_to_its_cap_and_is_waited_for(system):
    retry = Retry(5, timedelta(milliseconds=10), factor=3, max_delay=0.05, jitter=0)
    run = system.start(single(fail, retry=retry))
    failure(run)
    assert backoffs(run) == pytest.approx([0.01, 0.03, 0.05, 0.05], abs=1e-4)
    info = run.info()
    assert (info.ended_at - info.started_at).total_seconds() >= 0.139


@pytest.mark.parametrize(("cap", "expected"), [({}, HOUR), ({"max_delay": 100}, 100)])
def test_a_long_delay_is_cut_short_only_by_a_cap_that_was_given(system, cap, expected):
    run = system.start(single(fail, retry=Retry(delay=HOUR, jitter=0, **cap)))
    assert eventually(lambda: backoffs(run)) == pytest.approx([expected])


def test_jitter_spreads_the_backoff_within_its_share(system):
    wf = single(fail, retry=Retry(delay=100, max_delay=HOUR, jitter=0.2))
    runs = system.start_many(wf, range(20))
    delays = [eventually(lambda run=run: backoffs(run))[0] for run in runs]
    assert 80 <= min(delays) < max(delays) <= 120


def test_a_backoff_holds_no_worker_and_survives_a_restart(open_system):
    wf = single(fail, retry=Retry(delay=HOUR, max_delay=HOUR))
    with open_system(wf) as system:
        run = system.start(wf, id="r")
        before = reaches(run, "only", "retrying")
        assert (run.status, system.stats().steps_running) == ("waiting", 0)
        assert before.error.message == "it broke"
    assert open_system(wf).run("r").info().steps["only"] == before


def test_a_backoff_that_ran_out_while_closed_is_taken_up_at_the_next_open(open_system):
    wf = single(lambda ctx: ctx.attempt == 2 or fail(ctx), retry=Retry(delay=0.2))
    with open_system(wf) as system:
        run = system.start(wf, id="r")
        eventually(lambda: backoffs(run))
    time.sleep(0.25)
    assert result(open_system(wf).run("r")) is True


def test_non_retryable_and_its_subclasses_spend_every_attempt(system, signals):
    class Declined(NonRetryable):
        pass

    def charge(ctx):
        signals.set("charged")
        raise Declined("no funds")

    assert failure(system.start(single(charge, retry=AT_ONCE))).error.type == "Declined"
    assert signals.count("charged") == 1


def test_retry_after_waits_and_spends_no_attempt(system, signals):
    def throttled(ctx):
        signals.set("attempt", ctx.attempt)
        if signals.count("attempt") < 4:
            raise RetryAfter(timedelta(milliseconds=20))

    run = system.start(single(throttled))
    result(run)
    assert signals.values("attempt") == ["1"] * 4
    assert backoffs(run) == pytest.approx([0.02] * 3, abs=1e-4)


def test_a_timeout_kills_the_step_and_spends_an_attempt(system, signals):
    def hang(ctx):
        signals.set("pid", os.getpid())
        time.sleep(HOUR)

    wf = single(hang, timeout=0.3, retry=Retry(attempts=2, delay=0), executor="processes")
    run = system.start(wf)
    assert failure(run).error.type == "StepTimeout"
    assert (run.info().steps["only"].attempt, run.info().steps["only"].losses) == (2, 0)
    assert not any(is_alive(int(pid)) for pid in signals.wait("pid"))


@on_each_executor
def test_an_async_step_that_times_out_is_cancelled(system, signals, executor):
    async def hang(ctx):
        try:
            await asyncio.sleep(HOUR)
        except asyncio.CancelledError:
            signals.set("cancelled in", os.getpid())
            raise

    run = system.start(single(hang, timeout=0.2, executor=executor))
    assert failure(run).error.type == "StepTimeout"
    assert is_alive(int(signals.wait("cancelled in")[0]))


def test_what_a_step_returns_after_its_timeout_is_dropped(system, signals):
    def late(ctx):
        ctx.effects.put("late", "yes")
        hold(ctx, signals)
        return "too late"

    assert failure(system.start(single(late, timeout=0.05))).error.type == "StepTimeout"
    assert system.kv.get("late") is None


def test_time_spent_waiting_for_a_worker_counts_against_no_timeout_or_lease(open_system, signals):
    system = open_system(executors={"threads": ThreadExecutor(1)})
    system.start(single(lambda ctx: hold(ctx, signals), "blocker"))
    queued = system.start(single(echo, timeout=0.5, lease=0.5), "in time")
    time.sleep(0.6)
    signals.set("go")
    assert result(queued) == "in time"
    assert queued.info().steps["only"].losses == 0


def test_a_lease_that_runs_out_spends_no_attempt_and_fails_after_its_crashes(system, signals):
    def silent(ctx):
        signals.set("attempt", ctx.attempt)
        hold(ctx, signals)

    error = failure(system.start(single(silent, lease=0.05, retry=Retry(crashes=3)))).error
    assert (error.type, signals.values("attempt")) == ("StepLost", ["1"] * 3)
    assert "lease" in error.message


def test_progress_renews_the_lease(system):
    def busy(ctx):
        until = time.monotonic() + 1.2
        while time.monotonic() < until:
            ctx.progress()
            time.sleep(0.02)
        return "alive"

    assert result(system.start(single(busy, lease=0.8, retry=Retry(crashes=1)))) == "alive"


def test_a_workflows_timeout_fails_the_run_and_kills_its_steps(system, signals):
    wf = Quick(timeout=0.2)
    wf.step(lambda ctx: hold(ctx, signals), name="slow")
    run = system.start(wf)
    failed = failure(run)
    assert (failed.step, failed.error.type) == (None, "WorkflowTimeout")
    assert settled(run).steps["slow"].status == "cancelled"


def test_a_workflows_timeout_is_a_durable_deadline(open_system):
    wf = Quick(timeout=0.4)
    wf.step(ask)
    with open_system(wf) as system:
        system.start(wf, id="r")
    time.sleep(0.4)
    run = open_system(wf).run("r")
    assert failure(run).error.type == "WorkflowTimeout"


def test_time_spent_paused_does_not_count_against_the_deadline(system):
    wf = Quick(timeout=1)
    wf.step(ask)
    run = system.start(wf)
    run.pause()
    time.sleep(1.1)
    assert run.status == "paused"
    run.resume()
    assert run.wait(DEADLINE).status == "waiting"
    assert failure(run).error.type == "WorkflowTimeout"
    at = {event.kind: event.at for event in run.history()}
    unpaused = (at["run_paused"] - at["run_started"]) + (at["run_decided"] - at["run_resumed"])
    assert unpaused.total_seconds() >= 0.999
