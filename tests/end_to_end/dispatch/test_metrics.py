"""The figures by workflow, queue and status, and the age of the oldest ready step."""

import threading

import pytest

from perdure import Queue, Retry, connect
from perdure.storage.table import Table
from perdure.testing import SimulatedSystem
from tests.end_to_end.dispatch.tools import HOUR, HOURLY, finish, metrics, noting
from tests.end_to_end.durable.support import closed, workflow_of
from tests.fixtures import format_1
from tests.support import DEADLINE, eventually

AGE = "oldest_ready_step_age_seconds"


def runs_by_workflow(system):
    return {key[1:]: n for key, n in metrics(system).items() if key[0] == "workflow_runs" and n}


def test_ready_steps_and_their_age_go_by_workflow_and_queue(anywhere):
    with SimulatedSystem() as system:
        assert metrics(system)[AGE,] == 0
        mail = noting([], "mail", queue=HOURLY)
        system.start(mail)
        system.advance(100)
        old = system.start_many(mail, range(5), account="acme", priority=-1)
        system.advance(50)
        system.start_many(mail, range(3), account="acme")
        system.start_many(noting([], "sms", queue=HOURLY), range(2))
        system.advance(10)
        found = metrics(system)
        assert found["steps_ready",] == 10
        assert found["workflow_steps_ready", "mail", "hourly"] == 8
        assert found["workflow_steps_ready", "sms", "hourly"] == 2
        assert found[AGE,] == found[f"workflow_{AGE}", "mail", "hourly"] == pytest.approx(60, 1e-3)
        assert found[f"workflow_{AGE}", "sms", "hourly"] == pytest.approx(10, 1e-3)
        assert "acme" not in system.stats().prometheus()
        for run in old:
            run.cancel()
        assert metrics(system)[AGE,] == pytest.approx(10, 1e-3)
        system.advance(10 * HOUR)
        assert metrics(system)[AGE,] == 0


def test_the_age_of_a_ready_step_outlasts_a_restart(anywhere, open_system, clock):
    with open_system() as system:
        system.start_many(noting([], queue=HOURLY), range(3))[0].wait()
    clock.advance(600)
    assert metrics(open_system(noting([], queue=HOURLY)))[AGE,] == pytest.approx(600, abs=1)


def test_running_steps_and_outcomes_go_by_workflow_and_reach_a_follower(system, directory):
    go, name = threading.Event(), 'a "queue" \\ name'

    def held(ctx):
        go.wait(DEADLINE)

    def flaky(ctx):
        return ctx.input / (ctx.attempt - 1) / ctx.input

    for run in system.start_many(workflow_of(flaky, retry=Retry(attempts=2, delay=0)), [0, 1, 2]):
        closed(run)
    runs = system.start_many(workflow_of(held, queue=Queue(name, 2)), range(3))
    with connect(directory) as client:
        eventually(lambda: client.stats().steps_running == 2)
        found = metrics(client)
    go.set()
    finish(runs)
    assert [found[f"workflow_steps_{s}", "held", name] for s in ("running", "ready")] == [2, 1]
    outcomes = ["completed", "failed", "retried"]
    assert [found["workflow_steps_total", "flaky", each] for each in outcomes] == [2, 1, 3]
    assert [found["workflow_runs_ended_total", "flaky", each] for each in outcomes[:2]] == [2, 1]


def test_runs_by_workflow_follow_deletions_and_purges_and_outlast_a_restart(open_system):
    with open_system() as system:
        done, _ = map(closed, system.start_many(noting([], "done"), range(2)))
        system.start(noting([], "later"), delay=HOUR)
        system.start(noting([], "later"), delay=HOUR, account="acme")
        assert runs_by_workflow(system) == {("done", "completed"): 2, ("later", "queued"): 2}
        done.delete()
        system.purge("acme").result(DEADLINE)
    assert runs_by_workflow(open_system()) == {("done", "completed"): 1, ("later", "queued"): 1}


def test_a_store_of_the_first_format_has_runs_by_workflow_once_it_is_migrated(
    directory, monkeypatch
):
    monkeypatch.setattr("perdure.actors.maintenance.migration.RUNS_PER_BATCH", 2)
    with connect(format_1.unpack(directory)) as client:
        client.run("paused").cancel()
        assert runs_by_workflow(client) == {}

    def agrees():
        found = metrics(system)
        return all(
            count == sum(n for key, n in found.items() if key[::2] == ("workflow_runs", status))
            for (_, status), count in [(k, n) for k, n in found.items() if k[0] == "runs"]
        )

    with format_1.open_today(directory) as system:
        system.purges.status("going").result(DEADLINE)
        eventually(agrees)
        assert runs_by_workflow(system)["converses", "waiting"] == 1


def test_a_scrape_reads_no_more_for_a_longer_backlog(small, monkeypatch):
    decode, reads = Table._decode, []
    monkeypatch.setattr(Table, "_decode", lambda *given: reads.append(1) or decode(*given))
    with SimulatedSystem() as system:
        wf, counts = noting([], queue=HOURLY), []
        for size in (10, 100):
            for n in range(size):
                system.start(wf, account=str(n))
            system.advance(1)
            reads.clear()
            metrics(system)
            counts.append(len(reads))
    assert counts[0] >= counts[1] > 0
