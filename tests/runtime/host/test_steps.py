"""A step that opens its own directory."""

import subprocess
import sys

import pytest

import perdure
from perdure import ActorSystem, Workflow
from tests.runtime.host import flows


@pytest.mark.parametrize("executor", ["processes", "threads"])
def test_a_step_makes_calls_but_can_own_only_other_directories(
    system, directory, tmp_path, executor
):
    workflow = Workflow("nested")

    @workflow.step(executor=executor)
    def plain(ctx):
        with perdure.connect(directory) as client:
            assert client.run(ctx.run_id).status == "running"
        for _ in range(2):
            with ActorSystem(tmp_path / "other") as other:
                assert other.stats().commits
        with ActorSystem(directory) as own:
            return own._port._may_own

    @workflow.step(executor=executor)
    async def awaited(ctx):
        with ActorSystem(directory) as own:
            return own._port._may_own

    run = system.start(workflow)
    assert (run.result(plain), run.result(awaited)) == (False, False)


def test_a_thread_left_behind_by_its_system_does_not_take_over(
    system, directory, signals, impatient, monkeypatch
):
    monkeypatch.setattr("perdure._executors.threads.TIME_TO_STOP", 0.01)
    workflow = Workflow("straggler")

    @workflow.step(executor="threads")
    def linger(ctx):
        signals.set("began")
        signals.wait("closed")
        for opener in (ActorSystem, perdure.connect):
            try:
                opener(directory).close()
            except perdure.StorageError as error:
                signals.set("tried", error)
            else:
                signals.set("tried", "it opened")

    system.start(workflow)
    signals.wait("began")
    system.close(0)
    impatient()
    signals.set("closed")
    assert all("no owner" in error for error in signals.wait("tried", 2))


def test_a_process_started_by_a_step_does_not_take_over(system, directory):
    source = f"""if True:
        import perdure
        system = perdure.ActorSystem({str(directory)!r})
        print(system._port._may_own)
    """
    workflow = Workflow("parent")
    workflow.step(lambda ctx: subprocess.check_output([sys.executable, "-c", source]), name="run")
    assert system.start(workflow).result() == b"False\n"


def test_a_module_that_opens_the_system_can_be_imported_by_its_workers(hosts, tmp_path):
    (tmp_path / "application.py").write_text(f"""if True:
        from perdure import ActorSystem, Workflow
        from {flows.__name__} import double

        outer = Workflow("outer")

        @outer.step
        def delegate(ctx):
            return system.start(double, ctx.input).result()

        system = ActorSystem("state", [outer, double])
    """)
    script = "from application import *; print(system.start(outer, 4).result())"
    assert hosts.run(script) == "8\n"
