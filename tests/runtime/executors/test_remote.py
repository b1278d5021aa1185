"""What a `RemoteExecutor` adds to the contract: workers that do not come, or fall silent."""

import os
import signal
import sys

import psutil
import pytest

from perdure import Queue, RayExecutor, RemoteExecutor, Retry, Workflow
from tests.ray.cluster import require_private_network
from tests.runtime.executors.support import (
    COMMAND_EXAMPLE,
    flow,
    hang,
    is_present,
    names_in,
    result,
    step_of,
)
from tests.support import eventually, is_alive

CommandExecutor = names_in(COMMAND_EXAMPLE)["CommandExecutor"]


def agent_of_step(ctx):
    return os.getppid()


def reason_of(run):
    return step_of(run).reason or ""


def test_workers_that_cannot_start_delay_their_steps_with_a_reason_and_nothing_else(
    open_system, tmp_path, caplog, hosts, directory
):
    python, queue = tmp_path / "absent", Queue("shared", concurrency=1)
    system = open_system(executors={"tested": CommandExecutor("sh", python)})
    delayed = system.start(flow(agent_of_step, queue=queue, retry=Retry(1, crashes=1)))
    eventually(lambda: "non-zero exit status" in reason_of(delayed))
    assert step_of(delayed).status == "pending"
    listing = hosts.launch(sys.executable, "-m", "perdure", "ls", "--json", "--dir", directory)
    assert "non-zero exit status" in " ".join(listing.communicate()[0].split())
    assert result(system.start(Workflow.sequence("local", [agent_of_step], queue=queue)))

    python.with_suffix(".new").write_text(f'exec {sys.executable} "$@"')
    python.with_suffix(".new").rename(python)
    result(delayed)
    assert (step_of(delayed).losses, step_of(delayed).reason) == (0, None)
    assert caplog.text.count("a worker cannot be started") == 1


def test_a_worker_with_another_python_is_turned_away(open_system):
    pretend = (
        "import perdure._executors.remote.wire as wire; wire.DIALECT = 'Python 2.7';"
        "import perdure; perdure.RemoteExecutor.serve()"
    )
    system = open_system(executors={"tested": CommandExecutor(sys.executable, "-c", pretend)})
    run = system.start(flow(agent_of_step))
    eventually(lambda: "has Python 2.7, but the host has Python 3" in reason_of(run))


def test_a_worker_that_talks_nonsense_is_turned_away(open_system):
    class Babbler(RemoteExecutor):
        def run_worker(self, connection):
            connection.sendall((5).to_bytes(8) + b"hello")
            connection.recv(1)

    run = open_system(executors={"tested": Babbler()}).start(flow(agent_of_step))
    eventually(lambda: "not a message" in reason_of(run))


def test_a_silent_worker_loses_its_step_and_its_late_result_is_refused(open_system, signals):
    def pay(ctx):
        signals.set("began", os.getppid())
        is_first = signals.count("began") == 1
        if is_first:
            signals.wait("frozen")
        ctx.effects.put(f"paid/{is_first}", "")
        signals.set("ended")

    system = open_system(executors={"tested": CommandExecutor(sys.executable, silence_timeout=3)})
    run = system.start(flow(pay, retry=Retry(delay=0)))
    agent = int(signals.wait("began")[0])
    eventually(lambda: step_of(run).status == "running")
    os.kill(agent, signal.SIGSTOP)
    try:
        signals.set("frozen")
        result(run)
        signals.wait("ended", 2)
    finally:
        os.kill(agent, signal.SIGCONT)
    eventually(lambda: not is_alive(agent))
    assert list(system.kv.scan("paid/")) == [(b"paid/False", b"")]
    [first, *_] = [event.details for event in run.history() if event.kind == "step_lost"]
    assert first["counted"] and "it was silent for 3 s" in first["reason"]


def test_a_worker_ends_its_step_when_the_host_falls_silent(hosts, signals):
    host = hosts.start(
        COMMAND_EXAMPLE
        + """
from perdure import ActorSystem
from tests.runtime.executors.support import flow, hang
from tests.support import Signals

executor = CommandExecutor(sys.executable, silence_timeout=2)
system = ActorSystem("state", executors={"tested": executor})
system.start(flow(lambda ctx: hang(Signals(ctx.input))), sys.argv[1]).result()
""",
        signals.folder,
    )
    signals.wait("present")
    host.send_signal(signal.SIGSTOP)
    eventually(lambda: not is_present(signals))


def test_a_killed_worker_takes_its_step_with_it_and_is_replaced(open_system, signals):
    def stay_once(ctx):
        signals.set("began", os.getppid())
        if signals.count("began") == 1:
            hang(signals)

    system = open_system(executors={"tested": CommandExecutor(sys.executable)})
    run = system.start(flow(stay_once, retry=Retry(delay=0)))
    signals.wait("present")
    eventually(lambda: step_of(run).status == "running")
    psutil.Process(int(signals.values("began")[0])).kill()
    result(run)
    assert (step_of(run).losses, is_present(signals)) == (1, False)


def test_one_step_starts_one_worker_which_is_let_go_when_idle(open_system):
    started = []

    class Counted(CommandExecutor):
        def run_worker(self, connection):
            started.append(connection)
            super().run_worker(connection)

    executor = Counted(sys.executable, idle_timeout=0.01, silence_timeout=10)
    system = open_system(executors={"tested": executor})
    agent = result(system.start(flow(agent_of_step)))
    eventually(lambda: not is_alive(agent))
    assert (len(started), system.stats().workers) == (1, [])


def test_no_more_workers_start_than_are_allowed(open_system, signals):
    def meet(ctx):
        signals.set("began")
        signals.wait("began", 2)
        return os.getppid()

    system = open_system(executors={"tested": CommandExecutor(sys.executable, workers=2)})
    assert len({result(run) for run in system.start_many(flow(meet), range(6))}) == 2
    assert len(system.stats().workers) == 2


@pytest.mark.parametrize(
    ("address", "options", "error", "message"),
    [
        (None, {}, TypeError, "address must be of type str"),
        ("", {}, ValueError, "address must not be empty"),
        ("auto", {"workers": 0}, ValueError, "workers must be"),
        ("auto", {"silence_timeout": 0}, ValueError, "silence_timeout must be more than 0"),
        ("auto", {"max_retries": 3}, ValueError, "max_retries cannot be set"),
        ("auto", {"lifetime": "detached"}, ValueError, "lifetime cannot be set"),
    ],
)
def test_bad_options_for_ray_are_refused_at_once(address, options, error, message):
    with pytest.raises(error, match=message):
        RayExecutor(address, **options)


def test_without_ray_the_executor_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ModuleNotFoundError, match="its extra 'ray'"):
        RayExecutor("auto")


def test_the_tests_of_ray_refuse_a_network_that_is_not_private(monkeypatch):
    monkeypatch.delenv("OUTSIDE_NETWORK", raising=False)
    with pytest.raises(RuntimeError, match="only in a private network"):
        require_private_network()


def test_short_steps_name_their_worker_as_the_stats_do(open_system):
    system = open_system(executors={"tested": CommandExecutor(sys.executable)})
    workflow = flow(agent_of_step)
    names = set()
    for _ in range(20):
        result(run := system.start(workflow))
        names.add(step_of(run).worker)
    assert names <= {worker.name for worker in system.stats().workers}
