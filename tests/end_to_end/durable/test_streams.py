import asyncio
import threading

import pytest

from perdure import Continue, Fail, RunNotFound, Workflow, connect
from tests.end_to_end.durable.support import (
    QUICKLY,
    closed,
    failure_of,
    kill,
    result_of,
    workflow_of,
)


def values(outputs):
    return [output.value for output in outputs]


@workflow_of
def echo(ctx):
    for value in ctx.input:
        ctx.emit(value)


@workflow_of
def chat(ctx):
    ctx.once("hello", ctx.emit, "hello")
    ctx.emit(ctx.wait("answer"))


def test_output_arrives_while_its_step_runs_and_the_stream_ends_with_the_run(system, signals, form):
    @form
    async def step(ctx):
        for n in range(3):
            ctx.emit(n)
            signals.wait("read", n + 1)

    seen = []
    for output in system.start(workflow_of(step, executor="processes")).stream():
        seen.append(output.value)
        signals.set("read")
    assert seen == [0, 1, 2]


def test_a_stream_can_be_awaited_by_many_readers(system):
    async def read(run):
        seen = []
        async for output in run.aio.stream():
            seen.append(output.value)
            if output.value == "hello":
                await run.aio.send("answer", "bye", id="one answer")
        return seen

    async def main():
        run = await system.aio.start(chat)
        return await asyncio.gather(*(read(run) for _ in range(20)))

    assert asyncio.run(main()) == [["hello", "bye"]] * 20


def test_a_reader_goes_on_from_any_cursor_after_a_restart(open_system):
    emitted = [None, b"x" * 2**20, *range(600)]
    with open_system() as system:
        outputs = list(system.start(echo, emitted, id="run").stream())
    assert values(outputs) == emitted
    run = open_system().run("run")
    for place in (0, 1, 255, 345, 601):
        assert list(run.stream(after=outputs[place].cursor)) == outputs[place + 1 :]
    assert list(run.stream(after=10**9)) == []


def test_output_is_tagged_by_step_item_round_attempt_and_execution(system):
    wf = Workflow("tags", on_finish=lambda ctx: ctx.emit("bye"))

    @wf.step(executor="threads", retry=QUICKLY)
    def loop(ctx):
        ctx.emit("top")
        if ctx.round:
            return ["only"]
        ctx.sleep(0)
        return 1 / (ctx.attempt - 1) and Continue(None)

    @wf.map(over=loop, executor="threads", undo=lambda ctx, item: ctx.emit("undone"))
    def each(ctx, item):
        ctx.emit(item)
        return Fail("no")

    run = system.start(wf)
    assert [(o.value, o.step, o.item, o.round, o.attempt, o.execution) for o in run.stream()] == [
        ("top", "loop", None, 0, 1, 1),
        ("top", "loop", None, 0, 1, 2),
        ("top", "loop", None, 0, 2, 3),
        ("top", "loop", None, 1, 1, 4),
        ("only", "each", 0, 0, 1, 1),
        ("undone", "undo:each", 0, 0, 1, 1),
        ("bye", "on_finish", None, 0, 1, 1),
    ]


def test_a_cancelled_step_emits_nothing_more(system):
    may_end = threading.Event()

    @workflow_of
    def step(ctx):
        ctx.emit("before")
        may_end.wait(30)
        ctx.emit("after")

    run = system.start(step)
    stream = run.stream()
    assert next(stream).value == "before"
    run.cancel()
    assert list(stream) == []
    may_end.set()
    assert values(closed(run).stream()) == ["before"]


def test_each_run_has_a_stream_of_its_own_which_goes_with_it(system):
    first, second = (system.start(echo, [id], id=id) for id in ("first", "second"))
    assert (values(first.stream()), values(second.stream())) == (["first"], ["second"])
    closed(first).delete()
    with pytest.raises(RunNotFound):
        list(first.stream())
    assert list(system.start(echo, [], id="first").stream()) == []


def test_misuse_gets_a_clear_error(system):
    run = system.start(workflow_of(lambda ctx: ctx.emit(threading.Lock()), retry=QUICKLY))
    assert "the emitted value cannot be pickled" in failure_of(run).error.message
    assert run.info().steps["<lambda>"].attempt == 1
    with pytest.raises(TypeError, match="after must be an integer"):
        run.stream(after="3")
    with pytest.raises(ValueError, match="after must be from 0"):
        run.stream(after=-1)


def test_another_process_reads_the_stream_live(system, hosts, directory):
    run = system.start(chat, id="run")
    printed = hosts.run(
        """
        import asyncio, sys
        import perdure

        async def rest(run, cursor):
            await run.aio.send("answer", "bye")
            async for output in run.aio.stream(after=cursor):
                print(output.value)

        with perdure.connect(sys.argv[1]) as client:
            first = next(client.run("run").stream())
            print(first.value)
            asyncio.run(rest(client.run("run"), first.cursor))
        """,
        directory,
    )
    assert printed.split() == ["hello", "bye"]
    assert result_of(run) is None


def test_a_reader_misses_nothing_and_sees_nothing_twice_when_the_host_is_killed(
    crashing_host, signals, directory
):
    host = crashing_host("""
        wf = Workflow("talk")
        workflows, begin = [wf], lambda system: system.start(wf, id="run")

        @wf.step
        def step(ctx):
            ctx.emit("one")
            hang_once("halfway")
            ctx.emit("two")
    """)
    process = host.start()
    signals.wait("halfway")
    with connect(directory) as client:
        stream = client.run("run").stream()
        first = next(stream)
        kill(process)
        host.start()
        outputs = [first, *stream]
    assert [(o.value, o.execution) for o in outputs] == [("one", 1), ("one", 2), ("two", 2)]
