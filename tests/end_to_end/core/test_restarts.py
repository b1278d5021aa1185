"""Closing, killing and reopening a host, with the same code or with other code."""

import signal
import sys
import time
from dataclasses import dataclass

import pytest

from perdure import Retry
from tests.end_to_end.core.tools import (
    Quick,
    ask,
    echo,
    hold,
    let_others_run,
    on_each_executor,
    result,
    settled,
    single,
    statuses,
)

FRAGILE = Retry(attempts=1, crashes=1)

HOST = """
    import sys, time
    from perdure import ActorSystem, Workflow
    from tests.support import Signals

    signals, wf = Signals(sys.argv[2]), Workflow("flow")

    @wf.step(executor="threads")
    def first(ctx):
        ctx.effects.put("first", "settled")
        return "from before"

    @wf.step(after=[first], executor="threads")
    def second(ctx):
        ctx.effects.put("second", "never settled")
        signals.set("key", ctx.idempotency_key)
        time.sleep(600)

    system = ActorSystem(sys.argv[1], [wf])
    system.start(wf, id="r")
    signals.wait("key")
    system.flush()
    paused, cancelled, told = system.start_many(wf, [1, 2, 3], ids=["paused", "cancelled", "told"])
    paused.pause()
    cancelled.cancel("on purpose")
    told.send("answer", "sent before")
    signals.set("ready")
    time.sleep(600)
"""


def test_all_that_was_acknowledged_survives_sigkill(hosts, directory, signals, open_system):
    host = hosts.start(HOST, directory, signals.folder)
    signals.wait("ready")
    host.kill()
    host.wait()
    wf = Quick()
    wf.step(lambda ctx: "from after", name="first")
    wf.step(
        lambda ctx: (ctx.result("first"), ctx.attempt, ctx.idempotency_key, ask(ctx)),
        name="second",
        after=["first"],
    )
    system = open_system(wf)
    run = system.run("r")
    run.send("answer", "sent after")
    assert result(run) == ("from before", 1, signals.values("key")[0], "sent after")
    assert run.info().steps["second"].losses == 1
    assert dict(system.kv.scan()) == {b"first": b"settled"}
    assert result(system.run("told"))[3] == "sent before"
    assert system.run("paused").status == "paused"
    assert system.run("cancelled").info().reason == "on purpose"


def test_a_step_that_keeps_killing_its_host_fails_in_the_end(hosts, directory):
    source = """
        import os, sys
        from perdure import ActorSystem, Retry, Workflow

        wf = Workflow("flow")
        wf.step(lambda ctx: os.kill(os.getpid(), 9), executor="threads", retry=Retry(crashes=2))
        with ActorSystem(sys.argv[1], [wf]) as system:
            print(system.start(wf, id="r").wait().reason)
    """
    for _ in range(4):
        host = hosts.start(source, directory)
        if host.wait() != -signal.SIGKILL:
            break
    assert "StepLost" in host.stdout.read()


@on_each_executor
def test_close_waits_for_running_steps_and_dispatches_no_more(open_system, signals, executor):
    wf = Quick(executor=executor)
    wf.step(lambda ctx: signals.set("began") or time.sleep(0.3), name="first")
    wf.step(lambda ctx: signals.set("second"), name="second", after=["first"])
    with open_system(wf) as system:
        system.start(wf, id="r")
        signals.wait("began")
    run = open_system().run("r")
    assert statuses(run)["first"] == "completed"
    assert (signals.count("began"), signals.count("second")) == (1, 0)


@on_each_executor
def test_steps_killed_by_close_run_again_at_no_cost(open_system, signals, executor):
    wf = single(lambda ctx: hold(ctx, signals) or ctx.attempt, retry=FRAGILE, executor=executor)
    for opening in (1, 2):
        system = open_system(wf)
        system.start(wf, id="r")
        signals.wait("began", opening)
        system.close(0.01)
    signals.set("go")
    run = open_system(wf).run("r")
    assert (result(run), run.info().steps["only"].losses, signals.count("began")) == (1, 0, 3)


@pytest.fixture
def ready_run(open_system):
    """Leaves the run `r` of ask -> echo in the store, paused, with its answer sent."""
    wf = Quick()
    wf.step(ask, retry=FRAGILE)
    wf.step(echo, after=[ask], retry=FRAGILE)
    with open_system() as system:
        run = system.start(wf, "input", id="r")
        settled(run)
        run.pause()
        run.send("answer", "yes")
    return wf


def test_a_run_without_its_workflow_is_blocked_until_that_is_registered(open_system, ready_run):
    system = open_system()
    run = system.run("r")
    run.resume()
    info = settled(run)
    assert (info.status, list(system.runs(status="blocked"))) == ("blocked", [run])
    assert "'flow'" in info.reason
    system.register(ready_run)
    assert (result(run), list(system.runs())) == ("input", [run])


def test_a_blocked_run_goes_on_when_the_store_is_opened_with_its_code(open_system, ready_run):
    with open_system() as system:
        system.run("r").resume()
        assert settled(system.run("r")).status == "blocked"
    assert result(open_system(ready_run).run("r")) == "input"


def test_blocked_hides_a_pause_that_stays_in_force(open_system, ready_run):
    system = open_system()
    run = system.run("r")
    run.resume()
    settled(run)
    run.pause()
    assert (run.status, run.is_paused) == ("blocked", True)
    system.register(ready_run)
    let_others_run(system)
    assert (run.status, statuses(run)["echo"]) == ("paused", "pending")


def test_a_run_without_one_of_its_steps_is_blocked_at_that_step(open_system, ready_run):
    shorter = Quick()
    shorter.step(ask)
    system = open_system(shorter)
    run = system.run("r")
    run.resume()
    info = settled(run)
    assert (info.status, info.steps["ask"].status) == ("blocked", "completed")
    assert "'echo'" in info.reason
    system.register(ready_run)
    assert result(run) == "input"


def test_a_run_keeps_its_graph_and_uses_todays_code(open_system, ready_run):
    today = Quick()
    today.step(lambda ctx: f"today, {ctx.result('ask')}", name="echo")
    today.step(ask, after=["echo"])
    today.step(echo, name="added")
    run = open_system(today).run("r")
    run.resume()
    assert result(run) == "today, yes"
    assert statuses(run) == {"ask": "completed", "echo": "completed"}


@on_each_executor
def test_registering_again_replaces_the_code_of_runs_in_flight(system, executor):
    run = system.start(single(lambda ctx: ("old", ask(ctx)), executor=executor))
    settled(run)
    system.register(single(lambda ctx: ("new", ask(ctx)), executor=executor))
    run.send("answer", 1)
    assert result(run) == ("new", 1)


@dataclass
class Parcel:
    weight: int


def test_a_run_whose_values_class_is_missing_is_blocked_at_no_cost(system, monkeypatch):
    wf = single(lambda ctx: ask(ctx) and ctx.input, retry=FRAGILE)
    run = system.start(wf, Parcel(3))
    with monkeypatch.context() as patch:
        patch.delattr(sys.modules[__name__], "Parcel")
        run.send("answer", True)
        info = settled(run)
        assert (info.status, "Parcel" in info.reason) == ("blocked", True)
        with pytest.raises(TimeoutError):
            run.result(timeout=0)
    system.register(wf)
    assert result(run) == Parcel(3)
