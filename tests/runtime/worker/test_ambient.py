"""A step leaves no context variable, decimal context or working directory to the next."""

import asyncio
import contextvars
import decimal
import os
import tempfile
from functools import partial

import pytest

from perdure.testing import SimulatedSystem
from tests.runtime.worker.support import ONCE, error_of, only, result, results
from tests.support import DEADLINE, eventually

tenant = contextvars.ContextVar("tenant", default="nobody")


def set_up(folder):
    tenant.set("default")
    decimal.getcontext().prec = 50
    os.chdir(folder)


def meddle(ctx):
    tenant.set("acme")
    decimal.getcontext().prec = 2
    if ctx.input:
        os.chdir(ctx.input)


def look(ctx):
    return tenant.get(), decimal.getcontext().prec, os.getcwd()


async def meddle_async(ctx):
    meddle(ctx)


async def look_async(ctx):
    return look(ctx)


PAIRS = [(first, second) for first in (meddle, meddle_async) for second in (look, look_async)]


def test_each_step_in_a_worker_begins_as_worker_init_left_things(open_system, tmp_path):
    system = open_system(workers=1, worker_init=partial(set_up, tmp_path))
    for first, second in PAIRS:
        result(system, first, "/")
        assert result(system, second) == ("default", 50, str(tmp_path))


def test_steps_on_threads_share_no_context(system):
    untouched = look(None)
    for first, second in PAIRS:
        result(system, first, executor="threads")
        assert result(system, second, executor="threads") == untouched


def test_simulated_steps_change_nothing_for_each_other_or_for_the_test():
    untouched = look(None)
    with SimulatedSystem() as system:
        for first, second in PAIRS:
            result(system, first, "/" if first is meddle else None)
            assert result(system, second) == look(None) == untouched


def test_a_step_that_fails_in_a_deleted_folder_harms_no_later_step(open_system):
    def unpack(ctx):
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
        raise OSError("a bad archive")

    system = open_system(workers=1)
    assert error_of(system.start(only(unpack, retry=ONCE))).message == "a bad archive"
    assert result(system, look)[2] == os.getcwd()


def test_async_steps_on_one_loop_each_have_their_own_directory(open_system, signals, tmp_path):
    async def where():
        return os.getcwd()

    async def stay(ctx):
        began_in = os.getcwd()
        os.chdir(ctx.input)
        signals.set("moved")
        await asyncio.to_thread(eventually, lambda: signals.count("moved") == 2)
        return began_in, os.getcwd(), await asyncio.create_task(where())

    folders = [str(tmp_path), "/"]
    runs = open_system(workers=1).start_many(only(stay), folders)
    assert results(runs) == [(os.getcwd(), folder, folder) for folder in folders]


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_what_a_module_sets_as_it_is_imported_is_kept(hosts, tmp_path, kind):
    (tmp_path / "exact.py").write_text(
        f"import decimal\ndecimal.getcontext().prec = 50\n"
        f"{kind} digits(ctx): return decimal.getcontext().prec"
    )
    script = f"""
        import exact
        from perdure import ActorSystem, Workflow

        flow = Workflow.sequence("exact", [exact.digits])
        with ActorSystem("state", [flow], workers=1) as system:
            print([system.start(flow).result(timeout={DEADLINE}) for _ in range(2)])
    """
    assert hosts.run(script) == "[50, 50]\n"
