"""How many workers there are, and the batching of tiny steps, which must never show."""

import os
import resource
import signal
import time

import pytest

from perdure import Continue, ProcessExecutor, Queue, Retry, Workflow
from tests.runtime.worker.support import (
    ONCE,
    cost,
    error_of,
    hang_in_c,
    only,
    own_pid,
    result,
    results,
    segfault,
)
from tests.support import DEADLINE, eventually


def test_workers_start_on_demand_and_are_used_again(system):
    assert system.stats().workers == []
    assert len({result(system, own_pid) for _ in range(5)}) == 1
    assert len(system.stats().workers) == 1


def test_as_many_plain_steps_run_at_once_as_workers_allows(open_system, signals):
    def meet(ctx):
        signals.set("began", os.getpid())
        signals.wait("may end")

    system = open_system(workers=3)
    runs = system.start_many(only(meet), range(9))
    signals.wait("began", 3)
    assert (system.stats().steps_running, system.stats().steps_ready) == (3, 6)
    signals.set("may end")
    results(runs)
    assert len(set(signals.values("began"))) == 3


def test_a_named_pool_has_workers_of_its_own(open_system, neighbour):
    system = open_system(workers=1, executors={"spare": ProcessExecutor(1)})
    finish_neighbour = neighbour(system)
    assert result(system, own_pid, executor="spare")
    finish_neighbour()


@pytest.mark.parametrize(("workers", "error"), [(0, ValueError), ("2", TypeError)])
def test_a_bad_number_of_workers_is_refused(open_system, workers, error):
    with pytest.raises(error, match="workers"):
        open_system(workers=workers)


def test_steps_wait_at_no_cost_while_no_worker_can_be_started(system, caplog):
    workflow = only(own_pid, retry=ONCE)
    system.register(workflow)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        run = system.start(workflow)
        eventually(lambda: "a worker cannot be started" in caplog.text)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert run.result(timeout=DEADLINE)


@pytest.fixture
def batch(open_system, signals):
    """Starts 40 runs of a step that is known to be tiny; the first of them calls `odd`."""

    def start(odd, workers=1, **options):
        def step(ctx):
            if ctx.input is not None:
                signals.set("ran", ctx.input)
                if ctx.input == 0:
                    odd()

        system, workflow = open_system(workers=workers), only(step, **options)
        results(system.start_many(workflow, [None] * 200))
        return system, system.start_many(workflow, range(40))

    return start


def test_tiny_steps_queue_up_in_a_worker(open_system):
    system, workflow = open_system(workers=1), only(own_pid)

    def most_held():
        system.start_many(workflow, range(200))
        looks = (system.stats().workers for _ in range(20))
        return max((worker.steps for workers in looks for worker in workers), default=0)

    eventually(lambda: most_held() > 1)


def test_a_slow_step_does_not_hold_up_the_tiny_ones_behind_it(batch, signals):
    _, runs = batch(lambda: signals.wait("may end"), workers=2)
    results(runs[1:])
    assert runs[0].status == "running"
    signals.set("may end")
    results(runs)
    assert sorted(map(int, signals.values("ran"))) == list(range(40))


@pytest.mark.parametrize("max_concurrent", [None, 20])
def test_items_that_are_taken_back_from_a_worker_keep_their_place(open_system, max_concurrent):
    def each(ctx, item):
        if item % 300 == 100:
            time.sleep(0.2)  # long enough for those behind it to be taken back
        return time.monotonic_ns()

    system, workflow = open_system(workers=1), Workflow("items", max_concurrent=max_concurrent)
    workflow.step(lambda ctx: list(range(1000)), name="items")
    workflow.map(each, over="items")
    ran_at = system.start(workflow).result()
    assert ran_at == sorted(ran_at)


@pytest.mark.parametrize(("mishap", "error"), [(segfault, "StepLost"), (hang_in_c, "StepTimeout")])
def test_a_tiny_step_that_never_reports_is_still_known_to_have_begun(open_system, mishap, error):
    def step(ctx):
        return ctx.input and mishap()

    system, workflow = open_system(workers=1), only(step, retry=ONCE, timeout=1)
    results(system.start_many(workflow, [False] * 200))
    run = system.start(workflow, True)
    assert error_of(run).type == error
    assert [event.kind for event in run.history()].count("step_started") == 1


def test_only_the_step_that_crashes_a_batch_is_blamed(batch, signals):
    _, runs = batch(segfault, retry=ONCE)
    assert error_of(runs[0]).type == "StepLost"
    results(runs[1:])
    assert sorted(map(int, signals.values("ran"))) == list(range(40))


def test_a_crash_in_the_middle_of_a_batch_keeps_the_outcomes_before_it(open_system, signals):
    def step(ctx):
        if ctx.input is not None:
            signals.set("ran", ctx.input)
            if ctx.input % 25 == 20:
                segfault()

    system, workflow = open_system(workers=1), only(step, retry=ONCE)
    results(system.start_many(workflow, [None] * 200))
    statuses = [run.wait(DEADLINE).status for run in system.start_many(workflow, range(75))]
    assert [number for number, status in enumerate(statuses) if status != "completed"] == [
        20,
        45,
        70,
    ]
    assert sorted(map(int, signals.values("ran"))) == list(range(75))


def test_only_the_step_that_hangs_a_batch_times_out(batch, signals):
    _, runs = batch(lambda: time.sleep(600), timeout=0.7, retry=ONCE)
    assert error_of(runs[0]).type == "StepTimeout"
    results(runs[1:])
    assert signals.count("ran") == 40


@pytest.mark.parametrize("call", ["pause", "cancel"])
def test_a_step_that_waits_in_a_worker_never_begins_after_a_pause_or_cancel(
    open_system, signals, call
):
    def step(ctx):
        if ctx.input is not None:
            signals.set("ran", ctx.input)
        return os.getpid()

    system, workflow = open_system(workers=1), only(step, retry=ONCE)
    [pid] = set(results(system.start_many(workflow, [None] * 200)))
    os.kill(pid, signal.SIGSTOP)
    runs = system.start_many(workflow, range(10))
    eventually(lambda: system.stats().workers[0].steps)
    getattr(runs[0], call)()
    os.kill(pid, signal.SIGCONT)
    results(runs[1:])
    assert sorted(signals.values("ran")) == list("123456789")
    if call == "pause":
        runs[0].resume()
        assert runs[0].result(timeout=DEADLINE)
        assert cost(runs[0]) == (1, 0)


def test_a_slow_import_does_not_hold_up_the_tiny_steps_behind_it(open_system, signals):
    class SlowToLoad:
        def __reduce__(self):
            return signals.wait, ("may load",)

    def version(baggage):
        return only(lambda ctx: baggage and None, retry=Retry(attempts=1))

    system, tiny = open_system(workers=2), only(own_pid)
    results(system.start_many(version(None), range(200)) + system.start_many(tiny, range(200)))
    slow = system.start(version(SlowToLoad()))
    for run in system.start_many(tiny, range(200)):
        run.result(timeout=4)
    signals.set("may load")
    slow.result(timeout=DEADLINE)


def test_a_stream_of_tiny_steps_does_not_keep_the_pool_from_growing(system):
    def again(ctx):
        return Continue()

    stream = only(again, queue=Queue("narrow", concurrency=1))
    system.start_many(stream, range(2), priority=1)
    eventually(lambda: system.stats().commits > 200)
    assert result(system, own_pid)
