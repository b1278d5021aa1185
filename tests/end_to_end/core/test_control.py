"""Pausing, cancelling, waiting for and deleting runs."""

import os
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest

from perdure import Continue, Retry, RunCancelled, RunNotClosed, RunNotFound
from tests.end_to_end.core.tools import (
    HOUR,
    Quick,
    ask,
    echo,
    fail,
    hold,
    kinds,
    let_others_run,
    on_each_executor,
    result,
    settled,
    single,
    statuses,
)
from tests.support import DEADLINE, eventually, is_alive


def held_then_next(signals, executor="threads"):
    wf = Quick(executor=executor)
    wf.step(lambda ctx: hold(ctx, signals) or "held", name="held")
    wf.step(lambda ctx: ctx.result("held") + " and next", name="next", after=["held"])
    return wf


@on_each_executor
def test_a_pause_lets_steps_in_flight_count_and_dispatches_no_more(system, signals, executor):
    run = system.start(held_then_next(signals, executor))
    signals.wait("began")
    run.pause()
    assert (run.status, run.is_paused) == ("paused", True)
    with pytest.raises(TimeoutError):
        run.wait(0.02)
    signals.set("go")
    assert settled(run).status == "paused"
    let_others_run(system)
    assert statuses(run) == {"held": "completed", "next": "pending"}
    run.resume()
    assert (result(run), signals.count("began")) == ("held and next", 1)


def test_a_pause_holds_back_steps_that_were_already_in_line(open_system, signals):
    system, wf = open_system(workers=1), Quick(executor="processes")
    for number in range(40):
        wf.step(lambda ctx: ctx.input and hold(ctx, signals), name=str(number))
    result(system.start(wf, False))  # the steps now count as quick, so a worker takes several
    run = system.start(wf, True)
    signals.wait("began")
    run.pause()
    signals.set("go")
    settled(run)
    assert signals.count("began") == 1
    run.resume()
    result(run)
    assert signals.count("began") == 40


def test_a_pause_holds_back_retries_and_rounds(system, signals):
    def again(ctx):
        hold(ctx, signals)
        return ctx.attempt + ctx.round == 2 or (Continue() if ctx.input else fail(ctx))

    runs = system.start_many(single(again, retry=Retry(delay=0)), [True, False])
    signals.wait("began", 2)
    for run in runs:
        run.pause()
    signals.set("go")
    assert [settled(run).status for run in runs] == ["paused"] * 2
    let_others_run(system)
    assert signals.count("began") == 2
    for run in runs:
        run.resume()
        assert result(run) is True


def test_a_pause_survives_a_restart(open_system, signals):
    wf = held_then_next(signals)
    with open_system(wf) as system:
        system.start(wf, id="r").pause()
        signals.set("go")
    system = open_system(wf)
    let_others_run(system)
    run = system.run("r")
    assert (run.status, statuses(run)["next"]) == ("paused", "pending")
    run.resume()
    assert result(run) == "held and next"


def test_pausing_and_resuming_twice_or_too_late_do_nothing(system):
    run = system.start(single(ask))
    for call in (run.resume, run.pause, run.pause, run.resume, run.resume):
        call()
    run.send("answer")
    settled(run)
    run.pause()
    assert (run.status, run.is_paused) == ("completed", False)
    assert (kinds(run).count("run_paused"), kinds(run).count("run_resumed")) == (1, 1)


@on_each_executor
def test_a_cancelled_step_is_told_and_its_outcome_and_effects_dropped(system, signals, executor):
    def work(ctx):
        ctx.effects.put("k", "v")
        hold(ctx, signals, "never")
        signals.set("told")
        signals.wait("finish")
        return "finished"

    run = system.start(single(work, executor=executor))
    signals.wait("began")
    assert run.cancel("changed my mind") is True
    signals.wait("told")
    with pytest.raises(RunCancelled) as caught:
        run.result(timeout=0)
    assert caught.value.reason == run.info().reason == "changed my mind"
    assert (run.status, run.info().closed_at) == ("cancelled", None)
    with pytest.raises(RunNotClosed):
        run.delete()
    signals.set("finish")
    assert settled(run).closed_at is not None
    assert (statuses(run), system.kv.get("k")) == ({"only": "cancelled"}, None)


def test_only_the_call_that_decides_the_run_gets_true(system):
    run = system.start(single(ask))
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(run.cancel, map(str, range(16))))
    assert won.count(True) == 1
    assert run.info().reason == str(won.index(True))


def test_a_cancel_that_races_a_completion_leaves_one_outcome(system):
    wf = single(lambda ctx: ctx.effects.put(ctx.run_id, "done"))
    for number in range(60):
        run = system.start(wf)
        time.sleep(number % 4 / 4000)
        expected = ("cancelled", None) if run.cancel() else ("completed", b"done")
        assert (settled(run).status, system.kv.get(run.id)) == expected


def test_cancelling_a_finished_run_changes_nothing(system):
    run = system.start(single(echo), "kept")
    before = settled(run)
    assert run.cancel(kill=True) is False
    assert (run.info(), result(run)) == (before, "kept")


@pytest.mark.parametrize("asked_first", [False, True])
def test_kill_ends_the_steps_process_and_its_children(system, signals, asked_first):
    def hang(ctx):
        signals.set("pid", os.getpid())
        signals.set("pid", subprocess.Popen(["sleep", "600"]).pid)
        time.sleep(HOUR)

    run = system.start(single(hang, executor="processes"))
    pids = signals.wait("pid", 2)
    if asked_first:
        run.cancel()
    assert run.cancel(kill=True) is not asked_first
    assert settled(run).status == "cancelled"
    eventually(lambda: not any(is_alive(int(pid)) for pid in pids))


def test_a_cancelled_run_closes_and_never_runs_again_after_a_restart(open_system, signals):
    release = threading.Event()
    wf = single(lambda ctx: signals.set("began") or release.wait(DEADLINE))
    system = open_system(wf)
    run = system.start(wf, id="r")
    signals.wait("began")
    run.cancel()
    system.close(0)
    release.set()
    info = settled(open_system(wf).run("r"))
    assert (info.status, info.closed_at is None, signals.count("began")) == ("cancelled", False, 1)


def test_giving_up_on_a_wait_leaves_the_run_alone(system, signals):
    run = system.start(held_then_next(signals))
    for timeout in (0, 0.01, timedelta(milliseconds=10)):
        with pytest.raises(TimeoutError):
            run.result(timeout=timeout)
        with pytest.raises(TimeoutError):
            run.wait(timeout)
    signals.set("go")
    assert result(run) == "held and next"


def test_wait_outlasts_a_backoff(system):
    wf = single(lambda ctx: ctx.attempt == 2 or fail(ctx), retry=Retry(delay=0.1))
    assert settled(system.start(wf)).status == "completed"


def test_deleting_a_closed_run_frees_its_id_and_keeps_its_effects(system):
    wf = single(lambda ctx: ctx.effects.put("k", "v") or ctx.input)
    old = system.start(wf, "old", id="r")
    settled(old)
    old.delete()
    with pytest.raises(RunNotFound):
        system.run("r")
    assert (list(system.runs()), system.kv.get("k")) == ([], b"v")
    assert not any(system.stats().runs.values())
    assert result(system.start(wf, "new", id="r")) == "new"
    for call in (old.info, old.result, old.cancel, old.pause, old.history):
        with pytest.raises(RunNotFound):
            call()


@pytest.mark.parametrize(
    ("error", "call"),
    [
        (TypeError, lambda run: run.cancel(7)),
        (TypeError, lambda run: run.send(None)),
        (ValueError, lambda run: run.send("")),
        (ValueError, lambda run: run.send("answer", id="")),
        (TypeError, lambda run: run.send("answer", threading.Lock())),
        (TypeError, lambda run: run.result(5)),
        (ValueError, lambda run: run.result(timeout=-1)),
        (TypeError, lambda run: run.wait("soon")),
        (RunNotClosed, lambda run: run.delete()),
    ],
)
def test_a_bad_call_changes_nothing(system, error, call):
    run = system.start(single(ask))
    settled(run)
    before = kinds(run)
    with pytest.raises(error):
        call(run)
    assert kinds(run) == before
