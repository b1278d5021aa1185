"""Steps that run in the host, where they can be fenced off but not killed."""

import asyncio
import queue
import sys
import threading

import pytest

from perdure import ThreadExecutor, Workflow
from tests.runtime.worker.support import ONCE, TWICE, cost, error_of, only, result, results
from tests.support import DEADLINE, eventually


def test_a_thread_step_uses_live_objects_and_starts_no_worker(system):
    inbox = queue.Queue()

    def post(ctx):
        inbox.put(ctx.input)

    result(system, post, "letter", executor="threads")
    assert inbox.get_nowait() == "letter"
    assert [worker.name for worker in system.stats().workers] == ["host"]


def test_a_worker_reads_the_result_of_a_step_that_could_not_be_sent_to_it(system):
    lock, mixed = threading.Lock(), Workflow("mixed")

    @mixed.step(executor="threads")
    def here(ctx):
        with lock:
            return 20

    @mixed.step(after=here)
    def there(ctx):
        return ctx.result(here) + 1

    assert system.start(mixed).result(timeout=DEADLINE) == 21


def test_a_thread_step_may_call_its_own_system(system):
    def inner(ctx):
        return "inner"

    def outer(ctx):
        return result(system, inner, executor="threads")

    assert result(system, outer, executor="threads") == "inner"


def test_as_many_steps_run_at_once_as_there_are_threads(open_system):
    together, threads = threading.Barrier(3), set()

    def meet(ctx):
        threads.add(threading.current_thread())
        together.wait(DEADLINE)

    system = open_system(executors={"three": ThreadExecutor(3)})
    results(system.start_many(only(meet, executor="three", retry=ONCE), range(12)))
    assert len(threads) == 3


def test_exiting_fails_only_the_step(system):
    def leave(ctx):
        sys.exit(2)

    async def leave_async(ctx):
        sys.exit(2)

    for step in (leave, leave_async, leave_async):
        error = error_of(system.start(only(step, executor="threads", retry=ONCE)))
        assert (error.type, error.message) == ("SystemExit", "2")


@pytest.mark.parametrize(("limit", "spent"), [("timeout", (2, 0)), ("lease", (1, 1))])
def test_a_hung_step_is_left_behind_writes_nothing_and_frees_its_place(open_system, limit, spent):
    hung, thaw, late = threading.Event(), threading.Event(), []

    def step(ctx):
        if hung.is_set():
            return "second"
        hung.set()
        thaw.wait(DEADLINE)
        try:
            ctx.emit("late")
            ctx.once("late", str)
        except BaseException:
            late.append(ctx.cancelled)
        return "first"

    system = open_system(executors={"one": ThreadExecutor(1)})
    run = system.start(only(step, executor="one", retry=TWICE, **{limit: 0.3}))
    assert run.result(timeout=DEADLINE) == "second"
    history = len(run.history())
    thaw.set()
    assert eventually(lambda: late) == [True]
    system.flush()
    assert (run.result(), cost(run), len(run.history())) == ("second", spent, history)
    assert list(run.stream()) == []


def test_a_step_that_heeds_its_timeout_has_still_timed_out(system):
    def attentive(ctx):
        eventually(lambda: ctx.cancelled)
        ctx.effects.put("late", "write")

    run = system.start(only(attentive, executor="threads", timeout=0.05, retry=ONCE))
    assert error_of(run).type == "StepTimeout"
    assert system.kv.get("late") is None


def test_async_steps_share_one_loop_and_are_cancelled(system):
    loops, cleaned = [], []

    async def sleeper(ctx):
        loops.append(asyncio.get_running_loop())
        try:
            await asyncio.sleep(600)
        finally:
            cleaned.append(ctx.input)

    runs = system.start_many(only(sleeper, executor="threads"), range(100))
    eventually(lambda: len(loops) == 100)
    runs[7].cancel(kill=True)
    runs[7].wait(DEADLINE)
    assert cleaned == [7]
    system.close(0)
    assert len(cleaned) == 100
    assert len(set(loops)) == 1


def test_async_steps_go_on_after_one_has_frozen_their_loop(system):
    thaw = threading.Event()

    async def freeze(ctx):
        thaw.wait(2 * DEADLINE)

    async def later(ctx):
        return "ran"

    try:
        error_of(system.start(only(freeze, executor="threads", timeout=0.05, retry=ONCE)))
        assert result(system, later, executor="threads") == "ran"
    finally:
        thaw.set()


def test_the_neighbours_of_a_step_that_froze_their_loop_run_again_at_no_cost(system):
    thaw, began, cleaned = threading.Event(), [], []

    async def neighbour(ctx):
        began.append(asyncio.get_running_loop())
        if len(began) == 1:
            try:
                await asyncio.sleep(600)
            finally:
                cleaned.append(ctx.cancelled)

    async def freeze(ctx):
        thaw.wait(2 * DEADLINE)

    run = system.start(only(neighbour, executor="threads", retry=ONCE))
    eventually(lambda: began)
    try:
        system.start(only(freeze, executor="threads", timeout=0.05, retry=ONCE))
        run.result(timeout=DEADLINE)
    finally:
        thaw.set()
    eventually(began[0].is_closed)
    assert (cost(run), cleaned) == ((1, 0), [True])
