"""Closing, Ctrl-C and the interpreter's exit."""

import asyncio
import atexit
import os
import signal
import subprocess
import sys
import time

import pytest

from perdure import SystemClosed
from tests.runtime.worker.support import ONCE, cost, hang_in_c, only, result
from tests.support import DEADLINE, is_alive


def test_close_waits_for_a_running_step_and_dispatches_no_other(open_system, signals):
    def step(ctx):
        signals.set("began")
        time.sleep(1)
        return "finished"

    system = open_system(workers=1)
    system.start_many(only(step), [1, 2], ids=["first", "second"])
    signals.wait("began")
    system.close(DEADLINE)
    with pytest.raises(SystemClosed):
        system.run("first")
    assert open_system().run("first").result(timeout=0) == "finished"
    assert signals.count("began") == 1


@pytest.mark.parametrize("kind", ["plain", "async", "frozen loop"])
def test_close_kills_what_still_runs_and_that_costs_it_nothing(open_system, signals, kind):
    def step(ctx):
        signals.set("began", os.getpid())
        if signals.count("began") == 1:
            hang_in_c()

    async def async_step(ctx):
        if kind == "frozen loop":
            return step(ctx)
        signals.set("began", os.getpid())
        await asyncio.sleep(600 if signals.count("began") == 1 else 0)

    workflow, system = only(step if kind == "plain" else async_step, retry=ONCE), open_system()
    system.start(workflow, id="1")
    [pid] = signals.wait("began")
    system.close(0.05)
    assert not is_alive(int(pid))
    run = open_system(workflow).run("1")
    run.result(timeout=DEADLINE)
    assert cost(run) == (1, 0)


def test_an_idle_worker_runs_its_exit_handlers(system, signals, monkeypatch):
    def step(ctx):
        atexit.register(signals.set, "exited")

    monkeypatch.setattr("perdure._executors.local.worker.TIME_TO_EXIT", DEADLINE)
    result(system, step)
    system.close()
    assert signals.count("exited") == 1


HOST = """
    import os, signal, sys, time
    from perdure import ActorSystem, Retry, Workflow
    from tests.support import Signals

    signal.signal(signal.SIGINT, signal.default_int_handler)
    signals, wf = Signals(sys.argv[1]), Workflow("slow")

    @wf.step(retry=Retry(attempts=1, crashes=1))
    def slow(ctx):
        signals.set("began", os.getpid())
        time.sleep(600 if signals.count("began") == 1 else 0)
        return "finished"

    if sys.argv[2] == "with":
        with ActorSystem("state") as system:
            print(system.start(wf, id="1").result())
    elif sys.argv[2] == "bare":
        print(ActorSystem("state").start(wf, id="1").result())
    else:
        ActorSystem("state").start(wf, id="1")
        signals.wait("began")
"""


@pytest.mark.parametrize("style", ["with", "bare", "falls off the end"])
def test_ctrl_c_or_exit_closes_promptly_and_costs_the_step_nothing(hosts, signals, style):
    host = hosts.start(HOST, signals.folder, style, start_new_session=True, stderr=subprocess.PIPE)
    [pid] = signals.wait("began")
    interrupted = style in ("with", "bare")
    if interrupted:
        os.killpg(host.pid, signal.SIGINT)  # as a terminal does
    _, errors = host.communicate(timeout=9)  # less than an ordinary close would wait
    assert errors.count("Traceback") == errors.count("KeyboardInterrupt") == interrupted
    assert not is_alive(int(pid))
    assert hosts.run(HOST, signals.folder, "with") == "finished\n"


def test_a_host_with_no_standard_streams_runs_steps_that_print(hosts, open_system):
    source = """if True:
        import os
        from perdure import ActorSystem, Workflow

        def shout(ctx):
            print("x" * 10_000)
            os.write(2, b"y" * 10_000)
            return "heard"

        with ActorSystem("state") as system:
            system.start(Workflow.sequence("shout", [shout]), id="1").result()
    """
    host = hosts.launch("sh", "-c", 'exec "$0" -c "$1" <&- >&- 2>&-', sys.executable, source)
    assert host.wait(DEADLINE) == 0
    assert open_system().run("1").result(timeout=0) == "heard"
