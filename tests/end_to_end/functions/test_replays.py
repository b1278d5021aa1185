"""Rare orders of events in which a replay must still find its journal, and do no harm."""

import asyncio
import threading

import pytest

from perdure import Continue, Queue, activity, current, workflow
from perdure.actors.run import effects
from perdure.testing import SimulatedSystem
from tests.end_to_end.durable.support import closed, result_of, workflow_of
from tests.support import DEADLINE


@workflow
def child():
    return current().wait("go")


def test_answers_that_come_while_the_loop_is_blocked_keep_their_order(system, signals):
    @activity
    def block():
        signals.set("blocked")
        signals.wait("sent")

    @workflow
    async def racer():
        waits = [asyncio.ensure_future(current().aio.wait(name)) for name in "ab"]
        await asyncio.sleep(0)
        block()
        done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        signals.set("won", [task.result() for task in done])
        await current().aio.sleep(0)

    run = system.start(racer)
    signals.wait("blocked")
    for name in "ba":
        run.send(name, name)
    signals.set("sent")
    result_of(run)
    assert signals.values("won") == 2 * ["['b']"]


def test_a_bad_deploy_in_one_branch_cancels_no_call_of_another():
    def deploy(is_bad):
        async def sibling():
            if is_bad:
                raise KeyError("a bad deploy")
            await current().aio.wait("first")
            await current().aio.wait("second")

        @workflow(name="parent")
        async def parent():
            async with asyncio.TaskGroup() as group:
                called = group.create_task(current().aio.call(child))
                group.create_task(sibling())
            return called.result()

        system.register(parent)

    with SimulatedSystem() as system:
        deploy(is_bad=False)
        run = system.start("parent")
        assert run.wait().status == "waiting"
        deploy(is_bad=True)
        run.send("first")
        assert run.wait().status == "blocked"
        deploy(is_bad=False)
        [called] = system.runs(workflow="child")
        called.send("go", "went")
        run.send("second")
        assert run.result() == "went"


def test_a_child_that_ends_after_its_callers_round_is_not_part_of_the_next(system, signals):
    @workflow(name="child", on_finish=lambda ctx: signals.wait("next round"), executor="threads")
    def child():
        current().wait("go")

    @workflow
    async def looper():
        if current().round == 0:
            calls = [current().aio.call(child), current().aio.sleep(0)]
            await asyncio.wait(map(asyncio.ensure_future, calls), return_when="FIRST_COMPLETED")
            return Continue(None)
        signals.set("next round")
        return await current().aio.wait("end")

    run = system.start(looper)
    signals.wait("next round")
    [left] = system.runs(workflow="child")
    assert closed(left).status == "cancelled"
    run.send("end", "ended")
    assert result_of(run) == "ended"


@pytest.mark.parametrize("kind", ["function", "step"])
def test_a_blocking_call_gets_its_turn_in_a_queue_that_another_branch_holds(system, kind):
    queue = Queue("narrow", concurrency=1)

    @activity(queue=queue)
    async def awaited():
        for _ in range(50):
            await asyncio.sleep(0)
        return "awaited"

    @activity(queue=queue)
    def blocking():
        return "blocking"

    async def branch():
        return blocking()

    async def both(ctx=None):
        return await asyncio.gather(awaited(), branch())

    caller = workflow(both) if kind == "function" else workflow_of(both, executor="processes")
    assert result_of(system.start(caller)) == ["awaited", "blocking"]


def test_a_call_that_a_crash_of_the_actor_drops_leaves_no_gap_in_the_journal(system, monkeypatch):
    engine_is_busy, all_is_sent = threading.Event(), threading.Event()
    append, outputs = effects.append_to_stream, []

    def crash_at_the_second(*arguments):
        outputs.append(arguments)
        if len(outputs) == 1:
            engine_is_busy.set()
            assert all_is_sent.wait(DEADLINE)
        elif len(outputs) == 2:
            raise RuntimeError("a bug in the engine")
        append(*arguments)

    @activity
    def work():
        all_is_sent.set()

    @workflow(executor="threads")
    def talker():
        current().emit(1)
        assert engine_is_busy.wait(DEADLINE)
        current().emit(2)
        work()

    monkeypatch.setattr(effects, "append_to_stream", crash_at_the_second)
    run = system.start(talker)
    result_of(run)
    assert [output.value for output in run.stream()] == [1, 2]


loading, loaded = threading.Event(), threading.Event()


def load_slowly():
    if threading.current_thread().name.startswith("perdure-step"):
        loading.set()
        return loaded.wait(DEADLINE / 2)
    return None


class SlowToLoad:
    def __reduce__(self):
        return load_slowly, ()


def test_one_functions_input_does_not_wait_for_anothers_to_load(system):
    echo = workflow(name="echo", executor="threads")(lambda value: value)
    slow = system.start(echo, SlowToLoad())
    assert loading.wait(DEADLINE)
    assert result_of(system.start(echo, "quick")) == "quick"
    loaded.set()
    assert result_of(slow) is True
