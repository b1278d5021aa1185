"""A step may start processes, and none of them outlives a kill of the step or of its host."""

import multiprocessing
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor

import pytest

from perdure import StepMisuse
from tests.runtime.worker.support import ONCE, error_of, only, own_pid, result, wait_until_dead
from tests.support import DEADLINE, is_alive


def test_a_step_runs_a_command_whose_input_is_empty(system):
    def run_cat(ctx):
        return subprocess.run(["sh", "-c", "cat; echo done; exit 4"], capture_output=True)

    finished = result(system, run_cat)
    assert (finished.stdout, finished.returncode) == (b"done\n", 4)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_step_has_a_pool_of_its_own(system, method):
    def pooled(ctx):
        with ProcessPoolExecutor(1, multiprocessing.get_context(method)) as pool:
            return list(pool.map(abs, [-1, -2, -3]))

    assert result(system, pooled, retry=ONCE) == [1, 2, 3]


def fail():
    raise ValueError


@pytest.mark.parametrize(
    ("ending", "status"),
    [(lambda: None, 0), (sys.exit, 0), (lambda: sys.exit(7), 7), (fail, 1)],
    ids=["return", "exit()", "exit(7)", "raise"],
)
@pytest.mark.parametrize("is_async", [False, True])
def test_a_forked_child_that_leaves_the_step_just_exits(open_system, ending, status, is_async):
    def fork(ctx):
        if (child := os.fork()) == 0:
            return ending()
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    async def fork_on_the_loop(ctx):
        return fork(ctx)

    system = open_system(workers=1)
    assert result(system, fork_on_the_loop if is_async else fork, retry=ONCE) == status


def test_a_forked_child_is_told_that_it_cannot_ask_the_host(system):
    def fork(ctx):
        if (child := os.fork()) == 0:
            try:
                ctx.progress(1)
                ctx.kv.get("key")
            except StepMisuse:
                os._exit(42)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    assert result(system, fork, retry=ONCE) == 42


def start_a_family(signals):
    """A command, its own child, and a forked copy of the worker."""
    shell = subprocess.Popen(["sh", "-c", "sleep 600 & echo $!; wait"], stdout=subprocess.PIPE)
    copy = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
    copy.start()
    for pid in (os.getpid(), shell.pid, int(shell.stdout.readline()), copy.pid):
        signals.set("family", pid)


@pytest.mark.parametrize("end", ["cancel", "lease", "crash", "close"])
def test_a_steps_processes_end_with_it(open_system, signals, end):
    def parent(ctx):
        start_a_family(signals)
        while not signals.count("fall silent"):
            ctx.progress()
            time.sleep(0.01)
        time.sleep(600)

    system = open_system(workers=1)
    run = system.start(only(parent, lease=1 if end == "lease" else None, retry=ONCE))
    family = signals.wait("family", 4)
    assert all(is_alive(int(pid)) for pid in family)
    if end == "cancel":
        assert run.cancel(kill=True)
        assert run.wait(DEADLINE).closed_at is not None
        assert not is_alive(int(family[0]))
    elif end == "lease":
        signals.set("fall silent")
    elif end == "crash":
        os.kill(int(family[0]), signal.SIGKILL)
        assert error_of(run).type == "StepLost"
    else:
        system.close(0)
        system = open_system()
    wait_until_dead(*family)
    assert result(system, own_pid)


HOST = """
    import os, sys, time
    from perdure import ActorSystem, Workflow
    from tests.support import Signals
    from tests.runtime.worker.support import hang_in_c
    from tests.runtime.worker.test_own_processes import start_a_family

    signals, wf = Signals(sys.argv[1]), Workflow("family")

    @wf.step
    def in_c(ctx):
        start_a_family(signals)
        hang_in_c()

    @wf.step
    async def on_the_loop(ctx):
        start_a_family(signals)
        hang_in_c()

    @wf.step
    def leaves_its_worker_idle(ctx):
        start_a_family(signals)
        signals.wait("family", 12)

    system = ActorSystem("state", [wf], workers=4)
    system.start(wf)
    signals.wait("family", 12)
    if os.fork() == 0:  # a copy of the host, which must not keep the workers alive
        signals.set("copy", os.getpid())
        signals.wait("copy may end", timeout=60)
        os._exit(0)
    time.sleep(600)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a C call delays a worker's end")
def test_nothing_outlives_a_killed_host_even_inside_a_c_call(hosts, signals):
    host = hosts.start(HOST, signals.folder)
    [copy] = signals.wait("copy")
    try:
        host.kill()
        wait_until_dead(*signals.values("family"))
        assert is_alive(int(copy))
    finally:
        signals.set("copy may end")
        wait_until_dead(copy)


def test_a_worker_that_is_still_starting_does_not_outlive_its_host(hosts):
    source = """
        import os, signal
        from perdure import ActorSystem, Workflow

        system = ActorSystem("state")
        system.start(Workflow.sequence("endless", [lambda ctx: signal.pause()]))
        while not (workers := system.stats().workers):
            pass
        pid = int(workers[0].name.removeprefix("pid "))
        if os.uname().sysname == "Linux":
            os.kill(pid, signal.SIGSTOP)  # before it can have set anything up for itself
        print(pid, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    """
    pid = int(hosts.start(source).stdout.readline())
    try:
        wait_until_dead(pid)
    finally:
        if is_alive(pid):
            os.kill(pid, signal.SIGKILL)
