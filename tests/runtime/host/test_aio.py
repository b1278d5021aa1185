import asyncio
import inspect
import signal
import threading

import pytest

from perdure import RunNotFound, RunStatus, SystemClosed
from tests.runtime.host import flows


@pytest.fixture(params=["owner", "follower"])
def either(request, open_system):
    owner = open_system(*flows.ALL)
    return owner if request.param == "owner" else open_system()


def test_every_blocking_call_has_an_awaitable_form_with_the_same_parameters(system):
    run, job = system.start(flows.ask), system.purge("acme")
    pairs = [(system, system.aio), (run, run.aio), (job, job.aio)]
    pairs += [(getattr(system, n), getattr(system.aio, n)) for n in ("kv", "fences", "gates")]
    for blocking, awaitable in [*pairs, (system.purges, system.aio.purges)]:
        methods = inspect.getmembers(type(blocking), inspect.isfunction)
        for name in (name for name, _ in methods if not name.startswith("_")):
            forms = [inspect.signature(getattr(each, name)) for each in (blocking, awaitable)]
            assert list(forms[0].parameters) == list(forms[1].parameters), name


def test_a_run_is_driven_from_a_coroutine(either):
    async def main():
        run = await either.aio.start(flows.ask, id="r", account="acme")
        assert (await run.aio.wait()).status is RunStatus.WAITING
        await run.aio.pause()
        await run.aio.send("answer", 42)
        assert await run.aio.is_paused()
        await run.aio.resume()
        assert await run.aio.result() == 42
        assert [found.id async for found in either.aio.runs()] == ["r"]
        assert (await (await either.aio.purge("acme")).aio.result()).runs_erased == 1
        with pytest.raises(RunNotFound):
            await run.aio.status()
        await either.aio.close()
        with pytest.raises(SystemClosed):
            await either.aio.stats()

    asyncio.run(main())


def test_ten_thousand_waits_hold_no_thread(either):
    async def main():
        runs = await either.aio.start_many(flows.ask, range(10))
        await runs[-1].aio.wait()
        threads = set(threading.enumerate())
        waits = [asyncio.ensure_future(run.aio.result()) for run in runs for _ in range(1_000)]
        await asyncio.sleep(0)
        await either.aio.flush()  # answered after every wait has reached the owner
        assert set(threading.enumerate()) == threads
        assert not any(wait.done() for wait in waits)
        for number, run in enumerate(runs):
            await run.aio.send("answer", number)
        assert await asyncio.gather(*waits) == [n for n in range(10) for _ in range(1_000)]

    asyncio.run(main())


def test_a_waiter_that_gives_up_leaves_the_run_alone(either):
    run = either.start(flows.ask)

    async def main():
        with pytest.raises(TimeoutError):
            await run.aio.result(timeout=0.01)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(run.aio.result(), 0.01)

    asyncio.run(main())  # the cancelled wait is answered after its loop has closed
    run.send("answer", 1)
    assert run.result() == 1


def test_the_loop_goes_on_while_the_owner_does_not_answer(open_host, connect, freeze):
    owner, client = open_host(), connect()

    async def main():
        freeze(owner)
        large = b"x" * 2**23  # more than the socket holds
        start = asyncio.ensure_future(client.aio.start("ask", large))
        await asyncio.wait([start], timeout=0.1)
        assert not start.done()
        owner.send_signal(signal.SIGCONT)
        assert (await start) == await anext(client.aio.runs())

    asyncio.run(main())
