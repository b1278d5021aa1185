"""Queues, serial keys and delayed starts."""

import itertools
import os
import threading
import time
from datetime import timedelta

import pytest

from perdure import Queue, Retry, Workflow
from tests.end_to_end.durable.support import (
    NEVER,
    closed,
    failure_of,
    reaches,
    result_of,
    workflow_of,
)
from tests.support import eventually

HOUR = 3600


def nothing(ctx):
    return None


def waits(ctx):
    return ctx.wait("go")


def let_others_pass(system):
    """A run that starts last and ends shows that those before it were free to go too."""
    result_of(system.start(workflow_of(nothing)))


def test_a_queue_bounds_its_steps_across_runs_workflows_and_executors(system, signals, form):
    queue = Queue("database", concurrency=2)

    @form
    async def query(ctx):
        signals.set("events", 1)
        signals.wait("go")
        signals.set("events", -1)

    def report(ctx):
        signals.set("events", 1)
        signals.wait("go")
        signals.set("events", -1)

    runs = system.start_many(workflow_of(report, queue=queue), [0])
    runs += system.start_many(workflow_of(query, queue=queue, executor="processes"), range(3))
    signals.wait("events", 2)
    let_others_pass(system)
    assert (signals.count("events"), system.stats().steps_running) == (2, 2)
    signals.set("go")
    for run in runs:
        result_of(run)
    assert max(itertools.accumulate(map(int, signals.values("events")))) == 2


def test_a_full_queue_lets_the_highest_priority_go_next(system):
    order, go = [], threading.Event()
    wf = workflow_of(lambda ctx: order.append(ctx.input) or go.wait(30), queue=Queue("q", 1))
    runs = [system.start(wf, "first")]
    eventually(lambda: order)
    runs += [system.start(wf, name, priority=len(name)) for name in ("a", "ccc", "b", "dd")]
    go.set()
    for run in runs:
        result_of(run)
    assert order == ["first", "ccc", "dd", "a", "b"]


def test_a_step_gives_up_its_place_however_it_ends(system, signals):
    def step(ctx):
        signals.set(ctx.input)
        if ctx.input == "waits":
            ctx.wait("never")
        elif ctx.input == "raises":
            raise OSError("back off")
        elif ctx.input == "dies" and signals.count("dies") == 1:
            os._exit(1)
        elif ctx.input == "hangs":
            time.sleep(600)

    wf = workflow_of(step, queue=Queue("q", 1), executor="processes", retry=Retry(delay=HOUR))
    *_, hangs, last = system.start_many(wf, ["waits", "raises", "dies", "hangs", "last"])
    signals.wait("hangs")
    hangs.cancel(kill=True)
    assert result_of(last) is None


def test_a_step_may_call_a_child_on_its_own_full_queue(system):
    wf = Workflow("nested")

    @wf.step(queue=Queue("q", concurrency=1), executor="threads")
    def step(ctx):
        return ctx.input and 1 + ctx.call(wf, ctx.input - 1)

    assert result_of(system.start(wf, 3)) == 3


def test_a_rate_spaces_out_the_starts_of_items_and_attempts(system):
    wf, starts = Workflow("calls"), []
    wf.step(lambda ctx: [0, 1, 2], name="numbers", executor="threads")

    @wf.map(
        over="numbers",
        queue=Queue("api", rate=2, per=0.1),
        retry=Retry(delay=0),
        executor="threads",
    )
    def call(ctx, n):
        starts.append(time.monotonic())
        return 1 / (ctx.attempt - 1)

    began = time.monotonic()
    result_of(system.start(wf))
    assert [start - began >= 0.1 * (i // 2) for i, start in enumerate(starts)] == [True] * 6


def test_a_rate_holds_across_restarts(open_system, clock):
    wf = workflow_of(lambda ctx: None, queue=Queue("api", rate=2, per=timedelta(hours=1)))

    def completed_once_opened():
        with open_system(wf) as system:
            runs = system.start_many(wf, range(5), ids=list("abcde"))
            let_others_pass(system)
            eventually(lambda: system.stats().steps_running == 0)
            system.flush()
            return sum(run.status == "completed" for run in runs)

    counts = []
    for _ in range(4):
        counts.append(completed_once_opened())
        clock.advance(0.6 * HOUR)
    assert counts == [2, 2, 4, 4]


def test_a_start_counts_against_the_rate_though_its_host_is_killed(
    crashing_host, signals, open_system
):
    crashing_host("""
        wf = Workflow("calls")
        workflows, begin = [wf], lambda system: system.start(wf, id="run")
        wf.step(lambda ctx: hang_once("call"), name="call", queue=Queue("api", rate=1, per=3600))
    """).kill_at("call")

    def calls(ctx):
        signals.set("call")

    system = open_system(workflow_of(calls, name="call", queue=Queue("api", rate=1, per=HOUR)))
    let_others_pass(system)
    stats = system.stats()
    assert (stats.steps_ready, stats.steps_running, signals.count("call")) == (1, 0, 1)


@pytest.mark.parametrize(
    "options", [{"concurrency": 0}, {"rate": -1}, {"rate": 0.5}, {"rate": 1, "per": 0}]
)
def test_a_queue_that_could_admit_nothing_is_refused(options):
    with pytest.raises((ValueError, TypeError), match=list(options)[-1]):
        Queue("q", **options)


def test_runs_of_one_serial_key_go_one_at_a_time_in_order_across_a_restart(open_system):
    wf, order = Workflow("serial"), []

    @wf.step(executor="threads")
    def step(ctx):
        ctx.once("began", order.append, f"{ctx.run_id} began")
        ctx.wait("go")
        order.append(f"{ctx.run_id} ended")

    with open_system() as system:
        runs = [system.start(wf, id=id, serial_key="k", priority=ord(id)) for id in "abc"]
        reaches(runs[0], "waiting")
        assert [run.status for run in runs[1:]] == ["queued", "queued"]
    system = open_system(wf)
    for id in "cba":
        system.run(id).send("go")
    result_of(system.run("c"))
    assert order == [f"{id} {what}" for id in "abc" for what in ("began", "ended")]


def test_a_serial_key_spans_workflows_but_not_accounts(system):
    reaches(system.start(workflow_of(waits), serial_key="k", account="acme"), "waiting")
    wf = workflow_of(nothing)
    held = system.start(wf, serial_key="k", account="acme")
    for account, key in [("acme", "k2"), ("acme", None), ("other", "k"), (None, "k")]:
        result_of(system.start(wf, serial_key=key, account=account))
    assert held.status == "queued"


def test_the_key_passes_on_only_after_clean_up(system):
    may_finish = threading.Event()
    wf = Workflow("serial")
    wf.step(
        lambda ctx: 1 / ctx.input,
        name="step",
        undo=lambda ctx: may_finish.wait(30),
        retry=NEVER,
        executor="threads",
    )
    first, second = (system.start(wf, n, serial_key="k") for n in (0, 1))
    reaches(first, "failed")
    let_others_pass(system)
    assert second.status == "queued"
    may_finish.set()
    assert result_of(second) == 1
    assert failure_of(first).error.type == "ZeroDivisionError"


def test_a_cancelled_run_leaves_the_line_without_letting_the_next_one_jump_it(system):
    wf = workflow_of(waits)
    first, second, third = (system.start(wf, serial_key="k") for _ in range(3))
    second.cancel()
    closed(second).delete()
    assert third.status == "queued"
    first.cancel()
    reaches(third, "waiting")


def test_a_delayed_run_is_queued_until_its_time_across_a_restart(open_system, clock):
    wf = workflow_of(waits)
    with open_system() as system:
        system.start(wf, id="run", delay=timedelta(hours=2)).send("go", "sent early")
    clock.advance(2 * HOUR - 60)
    system = open_system(wf)
    run = system.start(wf, id="run", delay=2 * HOUR)
    let_others_pass(system)
    assert (run.status, run.info().started_at) == ("queued", None)
    clock.advance(60)
    assert result_of(run) == "sent early"


def test_time_spent_queued_does_not_count_against_the_timeout(system, clock):
    wf = Workflow("timed", timeout=60)
    wf.step(nothing, executor="threads")
    run = system.start(wf, delay=HOUR)
    clock.advance(2 * HOUR)
    assert result_of(run) is None


def test_a_delayed_run_keeps_its_place_in_the_line(system, clock):
    order = []
    wf = workflow_of(lambda ctx: order.append(ctx.input))
    delays = {"a": 2 * HOUR, "b": HOUR, "c": None, "d": 3 * HOUR}
    *_, c, d = (system.start(wf, id, serial_key="k", delay=delay) for id, delay in delays.items())
    clock.advance(HOUR)
    result_of(system.start(wf, "no key"))
    clock.advance(HOUR)
    result_of(c)
    assert (order, d.status) == (["no key", "a", "b", "c"], "queued")
    clock.advance(HOUR)
    result_of(d)


def test_a_run_that_is_paused_while_queued_stays_paused_when_its_time_comes(system, clock):
    run = system.start(workflow_of(lambda ctx: 42), delay=HOUR)
    run.pause()
    clock.advance(HOUR)
    let_others_pass(system)
    assert (run.status, run.info().steps["<lambda>"].status) == ("paused", "pending")
    run.resume()
    assert result_of(run) == 42


@pytest.mark.parametrize(
    "options", [{"delay": -1}, {"delay": "1h"}, {"serial_key": ""}, {"serial_key": 7}]
)
def test_a_bad_delay_or_key_starts_nothing(system, options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        system.start(workflow_of(nothing), **options)
    assert list(system.runs()) == []
