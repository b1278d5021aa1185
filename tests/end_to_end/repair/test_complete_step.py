"""Settling a step, an item, an activity's call or a clean-up step by hand."""

import asyncio
import json
import os
import subprocess
import sys
import time

import pytest

from perdure import Fail, Queue, Retry, RunConflict, Workflow, activity, current, workflow
from tests.end_to_end.durable.support import NEVER, closed, failure_of, reaches, result_of
from tests.end_to_end.repair.test_blocking import BLOCK, KINDS, running
from tests.support import eventually, is_alive


def complete(run, kind, value):
    run.complete_step("charge", value, item=0 if kind == "item" else None)


@pytest.mark.parametrize("kind", KINDS)
def test_a_blocked_run_goes_on_with_the_value_and_a_repeat_must_agree(simulated, kind):
    run = simulated.start(running(kind, lambda: 1 / 0, BLOCK))
    assert run.wait().status == "blocked"
    complete(run, kind, {"receipt", 17})
    assert run.result() == {"receipt", 17}
    (event,) = [event for event in run.history() if event.kind == "step_settled"]
    assert (event.step, event.value.load()) == ("charge", {"receipt", 17})
    assert run.info().steps["charge"].status == "completed"

    events = len(run.history())
    complete(run, kind, {17.0, "receipt"})
    with pytest.raises(RunConflict, match="with another value"):
        complete(run, kind, "other")
    assert len(run.history()) == events


@pytest.mark.parametrize("kind", KINDS)
def test_an_execution_is_fenced_off(system, signals, kind):
    def work():
        current().effects.put("key", "late")
        signals.set("began", os.getpid())
        time.sleep(60)

    run = system.start(running(kind, work, NEVER))
    (pid,) = signals.wait("began")
    eventually(lambda: "charge" in run.info().steps)
    complete(run, kind, "by hand")
    assert result_of(run) == "by hand" and closed(run) and system.kv.get("key") is None
    assert signals.count("began") == 1
    eventually(lambda: not is_alive(int(pid)))


@pytest.mark.parametrize("how", ["blocked", "queued", "own executor"])
def test_its_undo_stays(simulated, how):
    undone, queue = [], Queue("bank", rate=1, per=3600)
    options = {"queued": {"queue": queue}, "own executor": {"executor": "threads"}}.get(how, {})

    def refund(receipt, total):
        undone.append((receipt, total))

    charge = activity(name="charge", retry=BLOCK, undo=refund, **options)(lambda total: 1 / 0)
    simulated.start(activity(name="first", queue=queue)(lambda: None)).result()
    run = simulated.start(workflow(name="order")(lambda: charge(5) and Fail("no courier")))
    simulated.advance(1)
    run.complete_step(charge, "receipt")
    assert run.wait().closed_at and undone == [("receipt", 5)]


def test_a_call_that_never_began_is_not_undone(simulated):
    undone, queue = [], Queue("bank", rate=1, per=3600)
    charge = activity(name="charge", queue=queue, undo=lambda _, total: undone.append(total))(int)
    run = simulated.start(workflow(name="order")(lambda: [charge(1), charge(2)]))
    simulated.advance(1)
    run.cancel()
    assert run.wait().closed_at and undone == [1]


def test_a_waiting_step_is_settled_and_its_child_cancelled(simulated):
    child, graph = workflow(name="child")(lambda: current().wait("never")), Workflow("parent")
    graph.step(lambda ctx: child(), name="step")
    run = simulated.start(graph)
    simulated.advance(1)
    run.complete_step("step", 5)
    assert run.result() == run.result("step") == 5
    assert [each.wait().status for each in simulated.runs(workflow=child)] == ["cancelled"]


def test_one_branch_is_settled_while_another_is_at_work(system, signals):
    @activity(name="flaky", retry=Retry(delay=3600))
    async def flaky():
        raise OSError

    @activity
    async def steady():
        signals.set("steady")
        await asyncio.to_thread(signals.wait, "went on")

    async def branch():
        signals.set("went on", await flaky())

    async def both():
        await asyncio.gather(steady(), branch())

    run = system.start(workflow(both))
    eventually(lambda: getattr(run.info().steps.get("flaky"), "status", "") == "retrying")
    run.complete_step("flaky", "by hand")
    result_of(run)
    assert signals.values("went on") == ["by hand"] and signals.count("steady") == 1


def test_clean_up_is_settled_when_it_has_failed_is_under_way_or_has_yet_to_come(simulated):
    undone = []

    def refund(receipt, name):
        undone.append(name)
        raise OSError

    slow = activity(name="slow", undo=refund, retry=Retry(delay=3600))(str)
    quick = activity(name="quick", undo=refund, retry=NEVER)(str)
    order = workflow(name="order")(lambda: [quick("a"), slow("b"), quick("c")] and Fail("no"))
    run = simulated.start(order)
    simulated.advance(1)
    assert len(run.failures()) == 2
    for step in ("undo:quick", "undo:slow", "undo:quick#2"):
        run.complete_step(step)
    info = run.wait()
    assert info.closed_at and {step.status for step in info.cleanup.values()} == {"completed"}
    assert undone == ["c", "b"] and [each.undo for each in run.failures()] == [False]


@pytest.mark.parametrize(
    ("step", "item", "error", "message"),
    [
        ("typo", None, ValueError, "has no step 'typo'"),
        ("call#2", None, ValueError, "called no activity"),
        ("list", None, RunConflict, "has ended already"),
        ("call", None, RunConflict, "has ended already"),
        ("last", None, RunConflict, "has not been reached"),
        ("map", None, ValueError, "say which of its items"),
        ("map", 0, RunConflict, "has ended already"),
        ("map", 2, ValueError, "has no item 2"),
        ("map", -1, ValueError, "item"),
        ("last", 0, ValueError, "only a map has items"),
        ("undo:list", None, ValueError, "has no step"),
    ],
)
def test_a_bad_call_gets_a_clear_error_and_changes_nothing(simulated, step, item, error, message):
    graph, call = Workflow("order"), activity(name="call")(lambda: [0, 1])
    graph.step(lambda ctx: call(), name="list")
    graph.map(lambda ctx, item: item and ctx.wait("go"), name="map", over="list")
    graph.step(lambda ctx: None, name="last", after=["map"])
    run = simulated.start(graph)
    run.wait()
    events = len(run.history())
    with pytest.raises(error, match=message):
        run.complete_step(step, item=item)
    assert len(run.history()) == events


def test_a_step_of_a_run_that_has_ended_or_not_begun_is_refused(simulated):
    wf = running("step", lambda: 1 / 0, NEVER)
    failed, queued = simulated.start(wf), simulated.start(wf, delay=3600)
    failure_of(failed)
    for run in failed, queued:
        with pytest.raises(RunConflict):
            run.complete_step("charge")


def test_the_cli_mends_runs_with_no_host_running(open_system, directory):
    def perdure(*words):
        command = [sys.executable, "-m", "perdure", "--dir", directory, "--json", *words]
        done = subprocess.run(command, capture_output=True, text=True)
        return done.returncode or json.loads(done.stdout)["status"]

    wf = running("activity", lambda: 1 / (current().attempt - 1), Retry(delay=3600))
    with open_system(wf) as system:
        for run in system.start_many([wf.bind(), wf.bind()], ids=["one", "two"]):
            reaches(run, "waiting")
    assert (
        perdure("complete", "one", "charge", '"paid"') == perdure("retry-now", "two") == "running"
    )
    assert perdure("complete", "one", "charge", '"other"') == 4
    assert perdure("complete", "one", "typo") == 2
    system = open_system(wf)
    assert [result_of(system.run(id)) for id in ("one", "two")] == ["paid", 1]


@pytest.mark.parametrize("kind", ["activity", "activity in a step", "async activity"])
@pytest.mark.parametrize("paused", [False, True])
def test_a_call_that_is_settled_waits_for_its_queue_no_longer(simulated, kind, paused):
    queue = Queue("bank", rate=1, per=3600)
    simulated.start(activity(name="first", queue=queue)(lambda: None)).result()
    run = simulated.start(running(kind, lambda: "paid", NEVER, queue=queue))
    simulated.advance(1)
    if paused:
        run.pause()
    run.complete_step("charge", "by hand")
    run.resume()
    simulated.advance(1)
    assert run.status == "completed" and run.result() == "by hand"


def test_the_undo_of_a_map_that_is_settled_before_its_turn_undoes_no_item(simulated):
    undone, graph = [], Workflow("order")
    graph.step(lambda ctx: [1, 2], name="list")
    graph.map(lambda ctx, n: n, name="pay", over="list", undo=lambda ctx, n: undone.append(n))
    graph.step(lambda ctx: Fail("no"), name="ship", after=["pay"], undo=lambda ctx: ctx.sleep(60))
    run = simulated.start(graph)
    simulated.advance(1)
    run.complete_step("undo:pay")
    assert run.wait().closed_at and not undone


def test_a_run_goes_on_once_the_step_that_lacks_its_code_is_settled(simulated):
    def release(first):
        graph = Workflow("order")
        graph.step(lambda ctx: ctx.wait("go"), name=first)
        graph.step(lambda ctx: "shipped", name="ship", after=[first])
        return graph

    (run := simulated.start(release("approve"))).wait()
    simulated.register(release("renamed"))
    run.send("go")
    assert run.wait().status == "blocked"
    run.complete_step("approve")
    assert run.wait().status == "completed"
