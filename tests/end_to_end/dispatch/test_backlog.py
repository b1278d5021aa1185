"""Runs that wait on disk behave as those in memory do."""

import random
import sys
import threading
from itertools import pairwise

import pytest

from perdure import (
    Continue,
    Queue,
    RunCancelled,
    RunFailed,
    ThreadExecutor,
    Workflow,
    activity,
    connect,
    workflow,
)
from perdure._cli.main import main
from perdure.actors.run.backlog import Backlog
from perdure.actors.run.log import RunLog
from perdure.testing import SimulatedSystem, crash_actor
from tests.end_to_end.dispatch.conftest import shrink
from tests.end_to_end.dispatch.tools import HOUR, HOURLY, finish, noting
from tests.end_to_end.durable.support import closed, reaches, workflow_of
from tests.fixtures import format_1
from tests.stores import files_holding, tables
from tests.support import DEADLINE, eventually

RUNS = 30
FEW = 8  # runs in memory, at most


def held_up(system, wf, count=RUNS, **options):
    """Start runs of which the first spends the hourly rate, and the rest wait."""
    runs = system.start_many(wf, range(count), ids=[f"r{n}" for n in range(count)], **options)
    runs[0].result()
    eventually(lambda: system.stats().steps_ready == count - 1 and system.stats().actors <= FEW)
    return runs


def mailing(sent, queue):
    @activity(queue=queue)
    def send(n):
        sent.append(n)

    @workflow(name="mailing", executor="threads")
    def mailing(n):
        send(n)

    return mailing


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_runs_behind_a_rate_limit_take_little_memory(hosts):
    script = r"""
        import gc, re
        from pathlib import Path
        from perdure import ActorSystem, Queue, Workflow

        mail = Workflow("mail")
        mail.step(lambda ctx: None, name="send", queue=Queue("hourly", rate=1, per=3600))

        def memory_after_starting(thousands):
            for n in range(thousands):
                system.start_many(mail, range(1000), account=f"account {n % 4}")
            system.flush()
            gc.collect()
            status = Path("/proc/self/status").read_text()
            return 1024 * int(re.search(r"RssAnon:\s+(\d+)", status)[1])

        with ActorSystem("state", [mail], workers=1) as system:
            before = memory_after_starting(10)
            print((memory_after_starting(20) - before) // 20_000, system.stats().steps_ready)
    """
    bytes_per_run, ready = map(int, hosts.run(script).split())
    assert bytes_per_run < 500
    assert ready == 29_999


def order_of_a_random_workload(seed):
    chance, order = random.Random(seed), []
    queues = [None, None, Queue("one", 1), Queue("slow", rate=2, per=10)]

    def loop(ctx):
        order.append(ctx.input)
        return Continue() if ctx.round < ctx.input % 3 else None

    workflows = [Workflow.sequence(f"w{n}", [loop], queue=chance.choice(queues)) for n in range(4)]
    with SimulatedSystem(workflows) as system:
        runs = []
        for n in range(60):
            runs.append(system.start(chance.choice(workflows), n, priority=chance.randint(-1, 1)))
            if chance.random() < 0.2:
                getattr(chance.choice(runs), chance.choice(["cancel", "pause", "resume"]))()
            if chance.random() < 0.05:
                system.advance(chance.choice([0, 10]))
        for run in runs:
            run.resume()
        system.advance(HOUR)
        assert (system.stats().steps_ready, system.stats().runs["running"]) == (0, 0)
    return order


@pytest.mark.parametrize("seed", range(12))
def test_the_backlog_changes_no_order(seed, monkeypatch):
    expect, spilled = Backlog.expect, []
    monkeypatch.setattr(Backlog, "expect", lambda *given: spilled.append(1) or expect(*given))
    expected = order_of_a_random_workload(seed)
    assert not spilled
    shrink(monkeypatch, seed % 4, 1 + seed % 3)
    assert order_of_a_random_workload(seed) == expected
    assert len(spilled) > 20


def test_a_run_is_loaded_once_for_all_of_its_steps(small, monkeypatch):
    expect, spilled = Backlog.expect, []
    monkeypatch.setattr(Backlog, "expect", lambda *given: spilled.append(1) or expect(*given))
    with SimulatedSystem() as system:
        finish(system.start_many(noting(order := [], steps=3), range(RUNS)))
    assert order[:60] == [n for n in range(20) for _ in range(3)]
    assert RUNS - FEW <= len(spilled) <= RUNS + FEW


def test_runs_of_many_accounts_do_not_all_stay_loaded_between_their_steps(small, monkeypatch):
    monkeypatch.setattr("perdure.actors.dispatch.tracker.MOST_FINISHING", 2)
    wf, loaded = Workflow("two"), []
    wf.step(lambda ctx: None, name="first")
    wf.step(lambda ctx: loaded.append(system.stats().actors), name="second", after=["first"])
    with SimulatedSystem() as system:
        finish([system.start(wf, account=str(n)) for n in range(RUNS)])
    assert max(loaded) <= FEW


def test_reopening_loads_few_runs_and_keeps_their_order(small, open_system, clock, monkeypatch):
    order = []
    with open_system() as system:
        held_up(system, noting(order, queue=HOURLY))
        system.start("noting", "urgent", priority=1)
    replay, replays = RunLog.replay, []
    monkeypatch.setattr(RunLog, "replay", lambda *given: replays.append(1) or replay(*given))
    clock.advance(-HOUR)
    with open_system(noting(order, queue=HOURLY)) as system:
        system.start("noting", "last")
        stats = system.stats()
        assert (stats.steps_ready, stats.runs["running"]) == (RUNS + 1, RUNS + 1)
        assert len(replays) <= FEW
    system = open_system(noting(order, queue=Queue("hourly", concurrency=1)))
    eventually(lambda: len(order) == RUNS + 2)
    assert order == [0, "urgent", *range(1, RUNS), "last"]


def test_a_backlog_in_one_queue_or_executor_hides_no_other_work(small, open_system):
    go = threading.Event()
    system = open_system(executors={"single": ThreadExecutor(1)})
    held_up(system, noting([], queue=HOURLY))
    busy = workflow_of(lambda ctx: go.wait(DEADLINE), executor="single")
    runs = system.start_many(busy, range(RUNS))
    finish(system.start_many(noting([], "free", 2), range(RUNS), priority=-1))
    finish(system.start_many(noting([], "other", queue=Queue("other", 1)), range(RUNS)))
    eventually(lambda: system.stats().actors <= 2 * FEW)
    go.set()
    finish(runs)


def test_a_run_whose_steps_wait_for_two_things_goes_on_with_each(small):
    wf, order = Workflow("both"), []
    wf.step(lambda ctx: order.append(("slow", ctx.input)), name="slow", queue=HOURLY)
    wf.step(lambda ctx: order.append(("fast", ctx.input)), name="fast")
    wf.step(lambda ctx: None, name="join", after=["slow", "fast"])
    with SimulatedSystem() as system:
        runs = system.start_many(wf, range(RUNS))
        system.advance(1)
        assert (len(order), system.stats().steps_ready) == (RUNS + 1, RUNS - 1)
        assert system.stats().actors <= FEW
        finish(runs)
    assert [n for step, n in order if step == "slow"] == list(range(RUNS))


def test_a_run_in_the_backlog_is_read_paused_cancelled_and_sent_input(small):
    order = []
    wf = workflow_of(
        lambda ctx: order.append(ctx.input) or (ctx.input == 20 and ctx.wait("go")), queue=HOURLY
    )
    with SimulatedSystem() as system:
        runs = held_up(system, wf)
        assert (runs[20].status, runs[20].info().steps["<lambda>"].status) == ("running", "pending")
        runs[20].send("go", "early")
        runs[21].pause()
        runs[22].pause()
        runs[22].resume()
        assert runs[23].cancel()
        runs[23].delete()
        assert (runs[21].status, system.stats().steps_ready) == ("paused", RUNS - 3)
        assert runs[20].result() == "early"
        runs[22].result()
        runs[21].resume()
        runs[21].result()
    assert order == [*range(21), *range(24, RUNS), 22, 21]


def test_a_step_in_the_backlog_is_settled_by_hand_and_its_run_is_found_by_tag(small):
    with SimulatedSystem() as system:
        wf = noting(order := [], queue=HOURLY)
        runs = held_up(system, wf, tags={"batch": "7"})
        assert system.count(status="running", tags={"batch": "7"}) == RUNS - 1
        runs[20].complete_step("0", "by hand")
        runs[21].retry_now()
        assert (runs[20].result(), system.stats().steps_ready) == ("by hand", RUNS - 2)
        finish(runs)
    assert order == [*range(20), *range(21, RUNS)]


def test_a_deadline_passes_in_the_backlog_and_clean_up_waits_its_turn(small):
    finished = []
    wf = Workflow("timed", timeout=2.5 * HOUR, on_finish=lambda ctx: finished.append(ctx.input))
    wf.step(lambda ctx: None, name="send", queue=HOURLY)
    with SimulatedSystem() as system:
        runs = system.start_many(wf, range(RUNS))
        with pytest.raises(RunFailed, match="WorkflowTimeout"):
            runs[-1].result()
        system.advance(1)
        stats = system.stats()
        assert (stats.runs["completed"], stats.runs["failed"]) == (3, RUNS - 3)
        assert (stats.steps_ready, sorted(finished)) == (0, list(range(RUNS)))


def test_a_gate_holds_a_backlog_on_disk_across_a_restart(small, open_system):
    order = []
    with open_system() as system:
        held_up(system, noting(order, queue=HOURLY), account="acme")
        system.gates.take("acme", "operator")
    system = open_system(noting(order, queue=Queue("hourly", 1)))
    system.start("noting", "other", account="other").result()
    assert (order, system.stats().steps_ready) == ([0, "other"], RUNS - 1)
    eventually(lambda: system.stats().actors <= FEW)
    system.gates.release("acme", "operator")
    system.run(f"r{RUNS - 1}").result()
    assert order[2:] == list(range(1, RUNS))


def test_a_purge_erases_an_accounts_backlog_and_no_other(small, open_system, directory, clock):
    wf = noting(order := [], queue=Queue("hourly", 1, rate=1, per=HOUR))
    with open_system(wf) as system:
        held_up(system, wf, account="acme")
        system.start_many(wf, list("abcde"), account="other")
        system.purge("acme").result(DEADLINE)
        assert system.stats().steps_ready == 5
        system.start(wf, "again", account="acme")
        system.compact()
        assert files_holding(directory, f"r{RUNS - 1}") == []
        system.register(noting(order, queue=Queue("hourly", 1, rate=100, per=HOUR)))
        eventually(lambda: system.stats().runs["completed"] == 6)
        assert sorted(order[1:]) == sorted(["again", *"abcde"])
    assert main(["verify", "--dir", str(directory)]) == 0


def test_verify_finds_a_run_that_the_backlog_has_lost_or_misplaced(
    small, open_system, directory, capsys
):
    with open_system() as system:
        held_up(system, noting([], queue=HOURLY))
    assert main(["verify", "--dir", str(directory)]) == 0
    with tables(directory) as store:
        *_, last = store.backlog.stored_keys()
        store.backlog.delete(last)
        store.backlog.put(bytes(8) + last[8:], "")
        store.commit()
    assert main(["verify", "--dir", str(directory)]) != 0
    shown = "".join(capsys.readouterr())
    assert "missing from the backlog" in shown and "the backlog has a stray entry" in shown


def test_a_backlog_whose_code_is_missing_is_blocked_until_that_is_registered(small, open_system):
    order = []
    with open_system() as system:
        held_up(system, noting(order, queue=HOURLY))
    system = open_system()
    eventually(lambda: system.stats().runs["blocked"] == RUNS - 1)
    assert system.stats().steps_ready == 0
    system.register(noting(order, queue=Queue("hourly", 1)))
    eventually(lambda: len(order) == RUNS)
    assert order == list(range(RUNS))


def test_registered_code_takes_a_backlog_out_of_its_queue(small, system):
    runs = held_up(system, noting(order := [], queue=HOURLY))
    system.register(noting(order))
    finish(runs[FEW:])


def test_functions_wait_on_disk_for_an_activitys_queue(small):
    with SimulatedSystem() as system:
        runs = system.start_many(mailing(sent := [], HOURLY), range(RUNS))
        system.advance(1)
        assert (sent, system.stats().steps_ready) == ([0], RUNS - 1)
        assert system.stats().actors <= FEW
        finish(runs)
        assert system.stats().steps_lost == 0
    assert sent == list(range(RUNS))


def test_after_a_restart_few_functions_run_to_name_their_queue(small, open_system, clock):
    sent, options = [], {"executors": {"threads": ThreadExecutor(1)}}

    def executions(system):
        history = [event for run in system.runs() for event in run.history()]
        return sum(event.kind == "step_started" and event.step == "mailing" for event in history)

    with open_system(**options) as system:
        system.start_many(mailing(sent, HOURLY), range(RUNS))
        eventually(lambda: executions(system) == RUNS)
    with open_system(mailing(sent, HOURLY), **options) as system:
        eventually(lambda: system.stats().steps_running == 0)
        system.flush()
        assert RUNS < executions(system) <= RUNS + FEW
    open_system(mailing(sent, None), **options)
    eventually(lambda: len(sent) == RUNS)
    assert sorted(sent) == list(range(RUNS))
    assert sum(a > b for a, b in pairwise(sent)) <= 2  # those that were in memory may move


def test_with_no_host_a_run_in_the_backlog_is_controlled_and_keeps_its_place(
    small, open_system, directory
):
    order = []
    with open_system() as system:
        held_up(system, noting(order, queue=HOURLY))
    with connect(directory) as client:
        client.run("r20").send("note")
        client.run("r21").pause()
        client.run("r22").cancel()
    system = open_system(noting(order, queue=Queue("hourly", 1)))
    system.run(f"r{RUNS - 1}").result()
    assert order == [*range(21), *range(23, RUNS)]
    assert (system.run("r21").status, system.stats().steps_ready) == ("paused", 0)
    with pytest.raises(RunCancelled):
        closed(system.run("r22")).result()


@pytest.mark.parametrize("actor", ["fences", "run/r20", "run/r1"])
def test_a_crash_of_an_actor_loses_none_of_the_backlog(small, actor):
    with SimulatedSystem() as system:
        runs = held_up(system, noting(order := [], queue=HOURLY))
        crash_actor(system, actor)
        finish(runs)
    assert sorted(order) == list(range(RUNS))


def test_a_backlog_is_finished_through_kills_and_a_step_that_kills_its_host_is_counted(
    crashing_host, signals
):
    host = crashing_host("""
        import os
        from perdure.actors.dispatch import admission, tracker
        from perdure.actors.run import backlog

        tracker.MOST_LOADED, admission.LONG_LANE, backlog.RUNS_PER_LOAD = 2, 1, 3
        wf = Workflow("mail")
        workflows = [wf]

        @wf.step(executor="threads", queue=Queue("one", 1), retry=Retry(crashes=2))
        def send(ctx):
            signals.set("sent", ctx.input)
            if ctx.input == 20:
                os.kill(os.getpid(), 9)

        def begin(system):
            runs = system.start_many(wf, range(30), ids=map(str, range(30)))
            runs[-1].wait()
            return runs[20]
    """)
    kills = 0
    while (process := host.start()).wait() != 0:
        kills += 1
        assert kills <= 3
    assert "StepLost" in process.stdout.read()
    assert list(dict.fromkeys(map(int, signals.values("sent")))) == list(range(30))


def test_the_active_runs_of_a_store_of_the_first_format_finish_through_the_backlog(
    small, directory
):
    with connect(format_1.unpack(directory)) as client:
        name = client.run("running").info().workflow
        ids = [run.id for run in client.start_many(name, range(RUNS))]
    assert (directory / "format").read_text() == "1\n"
    with format_1.open_today(directory) as system:
        assert system.run("running").result() == ("old", "new", None)
        assert [system.run(id).result()[2] for id in ids] == list(range(RUNS))


def test_a_serial_key_and_a_callers_wait_pass_through_the_backlog(small):
    child = noting(order := [], "child", queue=HOURLY)
    parent = workflow_of(lambda ctx: ctx.call(child, ctx.input))
    with SimulatedSystem([child]) as system:
        runs = [system.start(parent, n, serial_key=str(n % 10)) for n in range(20)]
        reaches(runs[-1], "queued")
        finish(runs)
    assert order == list(range(20))
