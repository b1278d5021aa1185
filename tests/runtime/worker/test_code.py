"""How code reaches a worker: modules, `worker_init` and `around_step`."""

import asyncio
import contextlib
import importlib
import os
import signal
import sys
import threading

import pytest

from perdure import InvalidWorkflow, Workflow
from tests.runtime.worker.support import (
    ONCE,
    TWICE,
    cost,
    error_of,
    only,
    own_pid,
    result,
    results,
    wait_until_dead,
)
from tests.support import DEADLINE, eventually


@pytest.fixture
def write_module(tmp_path, monkeypatch):
    """Writes the module `app` and imports it, or reloads it."""
    monkeypatch.syspath_prepend(tmp_path)

    def write(source):
        (tmp_path / "app.py").write_text(source)
        importlib.invalidate_caches()
        if "app" in sys.modules:
            return importlib.reload(sys.modules["app"])
        return importlib.import_module("app")

    yield write
    sys.modules.pop("app", None)


def test_a_warm_worker_finds_a_module_on_a_path_that_was_added_later(open_system, request):
    system = open_system(workers=1)
    pid = result(system, own_pid)
    app = request.getfixturevalue("write_module")("import os\ndef step(ctx): return os.getpid()")
    assert result(system, app.step) == pid


def test_a_reloaded_module_reaches_the_steps_and_disturbs_none_that_runs(
    open_system, write_module, neighbour
):
    system = open_system(workers=2)
    finish_neighbour = neighbour(system)
    assert result(system, write_module("def step(ctx): return 'old'").step) == "old"
    old_workers = [worker.name.removeprefix("pid ") for worker in system.stats().workers]
    assert result(system, write_module("def step(ctx): return 'newer'").step) == "newer"
    finish_neighbour()
    wait_until_dead(*old_workers)


def test_a_class_that_its_module_has_lost_blocks_until_it_is_back(open_system, write_module):
    step = "def step(ctx): return ctx.wait('parcel').kilos\n"
    system, app = open_system(workers=1), write_module(step)
    run = system.start(only(app.step, retry=ONCE))
    run.wait(DEADLINE)
    run.send("parcel", write_module(step + "class Parcel: kilos = 2").Parcel())
    info = run.wait(DEADLINE)
    assert info.status == "blocked"
    assert "Parcel" in info.reason
    system.register(only(app.step))
    assert run.result(timeout=DEADLINE) == 2


def test_a_module_that_a_worker_cannot_import_blocks_until_it_can(system, write_module, tmp_path):
    source = "def step(ctx): return 'found'"
    workflow = only(write_module(source).step, retry=ONCE)
    (tmp_path / "app.py").unlink()
    run = system.start(workflow)
    info = run.wait(DEADLINE)
    assert info.status == "blocked"
    assert "No module named 'app'" in info.reason
    (tmp_path / "app.py").write_text(source)
    system.register(workflow)
    assert run.result(timeout=DEADLINE) == "found"


def test_an_unpicklable_variable_of_a_closure_is_named(system):
    connection = threading.Lock()

    def query(ctx):
        return connection, not_yet_assigned

    with pytest.raises(InvalidWorkflow, match="'connection', which query uses"):
        system.register(only(query))
    not_yet_assigned = None


@pytest.mark.parametrize("kind", ["def", "async def"])
def test_worker_init_runs_once_on_the_main_thread_before_any_import(
    open_system, signals, write_module, kind
):
    def set_up():
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        asyncio.run(asyncio.sleep(0))
        os.environ["APP_MODE"] = "worker"
        signals.set("set up", os.getpid())

    app = write_module(f"import os\nMODE = os.getenv('APP_MODE')\n{kind} step(ctx): return MODE")
    system = open_system(workers=1, worker_init=set_up)
    assert result(system, app.step, retry=ONCE) == "worker"
    assert [str(result(system, own_pid))] == signals.values("set up")
    assert "APP_MODE" not in os.environ


def test_a_failing_worker_init_is_the_steps_error_and_is_tried_again(open_system, signals):
    def set_up():
        signals.set("tried")
        if signals.count("tried") <= 2:
            raise ConnectionError("no database")

    system = open_system(workers=1, worker_init=set_up)
    assert error_of(system.start(only(own_pid, retry=TWICE))).message == "no database"
    assert result(system, own_pid)


def test_a_crashing_worker_init_is_a_counted_loss(open_system):
    system = open_system(worker_init=lambda: os._exit(9))
    assert "status 9" in error_of(system.start(only(own_pid, retry=TWICE))).message


@pytest.mark.parametrize("executor", ["processes", "threads"])
@pytest.mark.parametrize("is_async", [False, True])
def test_around_step_wraps_each_execution_and_cannot_swallow_an_error(
    open_system, signals, executor, is_async
):
    @contextlib.contextmanager
    def around(ctx):
        signals.set("trace", f"enter {ctx.attempt}")
        try:
            yield
        except ValueError as error:
            signals.set("trace", f"saw {error}")
        signals.set("trace", "leave")

    def flaky(ctx):
        signals.set("trace", "step")
        if ctx.attempt == 1:
            raise ValueError("boom")
        return "done"

    async def flaky_async(ctx):
        return flaky(ctx)

    system = open_system(around_step=around)
    step = flaky_async if is_async else flaky
    assert result(system, step, retry=TWICE, executor=executor) == "done"
    assert (
        "; ".join(signals.values("trace")) == "enter 1; step; saw boom; leave; enter 2; step; leave"
    )


def test_an_around_step_that_fails_afterwards_fails_the_step_and_drops_its_effects(open_system):
    @contextlib.contextmanager
    def transaction(ctx):
        yield
        raise OSError("could not commit")

    def write(ctx):
        ctx.effects.put("key", "value")

    system = open_system(around_step=transaction)
    assert error_of(system.start(only(write, retry=ONCE))).message == "could not commit"
    assert system.kv.get("key") is None


def test_a_running_step_keeps_its_code_when_new_code_is_registered(open_system, signals):
    def version(number):
        async def step(ctx):
            signals.set("began")
            await asyncio.to_thread(eventually, lambda: signals.count("began") == 2)
            return number

        return Workflow.sequence("versioned", [step])

    system = open_system(workers=1)
    old = system.start(version(1))
    signals.wait("began")
    assert results([old, system.start(version(2))]) == [1, 2]
    assert cost(old) == (1, 0)
