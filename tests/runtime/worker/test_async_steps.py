"""Async steps share a worker's event loop, and must not suffer for each other."""

import asyncio
import contextlib
import importlib
import os
import signal
import sys
import time

import pytest

from perdure import Continue, Retry, Workflow
from tests.runtime.worker.support import (
    ONCE,
    TWICE,
    cost,
    error_of,
    hang_in_c,
    only,
    own_pid,
    result,
    results,
    segfault,
)
from tests.support import DEADLINE


async def pid_of_loop(ctx):
    return os.getpid()


async def until(signals, name):
    while not signals.count(name):
        await asyncio.sleep(0.02)


@pytest.fixture
def neighbours(signals):
    """Starts steps that any counted loss or spent attempt would fail. `finish()` gives the pids."""

    def start(system, **options):
        async def stand_by(ctx):
            signals.set("standing by", os.getpid())
            await until(signals, "may end")
            return os.getpid()

        runs = system.start_many(only(stand_by, retry=ONCE, **options), range(3))
        signals.wait("standing by", 3)

        def finish():
            signals.set("may end")
            return set(results(runs))

        return finish

    return start


def test_hundreds_of_async_steps_run_at_once_in_one_worker(open_system):
    async def meet(ctx):
        await vars(asyncio).setdefault("meeting", asyncio.Barrier(300)).wait()
        return os.getpid()

    assert len(set(results(open_system(workers=1).start_many(only(meet), range(300))))) == 1


@pytest.mark.parametrize("how", ["timeout", "cancel"])
def test_an_async_step_is_cancelled_rather_than_killed(system, signals, neighbours, how):
    async def sleeper(ctx):
        try:
            signals.set("began", os.getpid())
            await asyncio.sleep(600)
        finally:
            await asyncio.sleep(0)
            signals.set("cleaned up")

    finish = neighbours(system)
    run = system.start(only(sleeper, timeout=0.2 if how == "timeout" else None, retry=ONCE))
    [pid] = signals.wait("began")
    if how == "timeout":
        assert error_of(run).type == "StepTimeout"
    else:
        run.cancel(kill=True)
        run.wait(DEADLINE)
    assert signals.count("cleaned up") == 1
    assert finish() == {int(pid)}


async def call_exit(ctx):
    sys.exit(3)


async def exit_in_a_task(ctx):
    await asyncio.create_task(call_exit(ctx))


async def raise_cancelled(ctx):
    raise asyncio.CancelledError


async def cancel_itself(ctx):
    asyncio.current_task().cancel()
    await asyncio.sleep(0)


async def stop_the_loop(ctx):
    asyncio.get_running_loop().stop()
    await asyncio.sleep(0.01)
    raise ValueError


def test_an_async_step_that_exits_or_stops_the_loop_fails_alone(system, signals, neighbours):
    finish = neighbours(system)
    steps = [call_exit, exit_in_a_task, raise_cancelled, cancel_itself, stop_the_loop]
    kinds = [error_of(system.start(only(step, retry=ONCE))).type for step in steps]
    assert kinds == ["SystemExit", "SystemExit", "CancelledError", "CancelledError", "ValueError"]
    finish()
    assert signals.count("standing by") == 3


def test_a_step_that_returns_with_a_cancellation_pending_has_returned(system):
    async def hasty(ctx):
        asyncio.current_task().cancel()
        return "returned"

    assert result(system, hasty) == "returned"


async def crash():
    segfault()


async def crash_in_a_task():
    await asyncio.gather(crash())


@pytest.mark.parametrize("misdeed", [crash, crash_in_a_task])
def test_a_segfault_costs_the_neighbours_nothing_and_the_culprit_retries_alone(
    system, signals, neighbours, misdeed
):
    async def culprit(ctx):
        signals.set("culprit", os.getpid())
        await misdeed()

    finish = neighbours(system)
    run = system.start(only(culprit, retry=Retry(crashes=3)))
    assert "SIGSEGV" in error_of(run).message
    assert not finish() & set(map(int, signals.values("culprit")))
    assert signals.count("culprit") == 3
    assert signals.count("standing by") == 6


async def freeze():
    hang_in_c()


async def ignore_cancellation():
    while True:
        with contextlib.suppress(asyncio.CancelledError):
            await asyncio.sleep(600)


@pytest.mark.parametrize("misdeed", [freeze, ignore_cancellation])
def test_a_step_that_will_not_stop_loses_its_worker_and_retries_alone(
    system, signals, neighbours, misdeed
):
    async def culprit(ctx):
        signals.set("culprit", os.getpid())
        await misdeed()

    finish = neighbours(system)
    run = system.start(only(culprit, timeout=0.2, retry=TWICE))
    assert error_of(run).type == "StepTimeout"
    assert cost(run) == (2, 0)
    assert not finish() & set(map(int, signals.values("culprit")))
    assert signals.count("standing by") == 6


@pytest.mark.parametrize("thaws", [False, True], ids=["for good", "until just after"])
def test_a_timeout_on_a_loop_that_another_step_froze_costs_nothing(system, signals, thaws):
    async def victim(ctx):
        signals.set("victim")
        if signals.count("victim") == 1:
            await asyncio.sleep(600)

    async def culprit(ctx):
        await until(signals, "victim")
        signals.set("culprit")
        if signals.count("culprit") == 1:
            time.sleep(1.7 if thaws else 600)

    both = Workflow("both")
    both.step(victim, timeout=1, retry=ONCE)
    both.step(culprit, retry=ONCE)
    system.start(both).result(timeout=DEADLINE)
    assert signals.count("victim") == 2


def test_a_killed_loop_is_one_loss_for_each_of_its_steps(system, signals):
    async def stand_by(ctx):
        signals.set("began", os.getpid())
        if signals.count("began") <= 3:
            await asyncio.sleep(600)

    runs = system.start_many(only(stand_by), range(3))
    pid = int(signals.wait("began", 3)[0])
    time.sleep(0.2)  # until the last of them has given the loop back
    os.kill(pid, signal.SIGKILL)
    results(runs)
    assert [cost(run) for run in runs] == [(1, 1)] * 3


@pytest.fixture
def module_that(tmp_path, monkeypatch):
    """Imports a module with an async `step`, whose import in a worker also does something more."""

    def make(action):
        source = (
            f"import os, time, ctypes\nif os.getpid() != {os.getpid()}: {action}\n"
            "async def step(ctx): return 'ran'"
        )
        (tmp_path / "heavy.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)
        return importlib.import_module("heavy")

    yield make
    del sys.modules["heavy"]


def test_a_slow_import_does_not_stop_the_loop(system, signals, module_that):
    async def answer(ctx):
        signals.set("listening")
        await until(signals, "importing")
        signals.set("answer")

    system.start(only(answer))
    signals.wait("listening")
    ask = (
        f"from tests.support import Signals; s = Signals({str(signals.folder)!r}); "
        "s.set('importing'); s.wait('answer', timeout=10)"
    )
    assert result(system, module_that(ask).step) == "ran"


def test_an_import_that_crashes_is_blamed_on_its_own_step(system, signals, module_that):
    async def stand_by(ctx):
        signals.set("began")
        if signals.count("began") == 1:
            await asyncio.sleep(600)

    neighbour = system.start(only(stand_by, retry=ONCE))
    signals.wait("began")
    run = system.start(only(module_that("time.sleep(0.2); os._exit(1)").step, retry=ONCE))
    assert error_of(run).type == "StepLost"
    neighbour.result(timeout=DEADLINE)


def test_a_plain_step_runs_beside_more_async_steps_than_a_loop_takes(open_system, signals):
    async def idle(ctx):
        signals.set("idling")
        await asyncio.sleep(600)

    system = open_system(workers=2)
    system.start_many(only(idle), range(1100))
    signals.wait("idling", 1000)
    assert result(system, own_pid)


def test_endless_async_steps_do_not_starve_a_plain_one_of_the_only_worker(open_system, signals):
    async def endless(ctx):
        signals.set("round")
        await asyncio.sleep(0.02 + ctx.input / 100)
        return Continue(None)

    system = open_system(workers=1)
    system.start_many(only(endless), range(8))
    signals.wait("round", 20)
    assert result(system, own_pid)


def test_endless_tiny_steps_do_not_starve_an_async_one_of_the_only_worker(open_system):
    def endless(ctx):
        return Continue(None)

    system = open_system(workers=1)
    system.start_many(only(endless), range(300))
    assert result(system, pid_of_loop)
