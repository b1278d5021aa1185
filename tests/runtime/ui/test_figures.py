"""Counts and charts, where they take more than one query, and actions where no host runs."""

import os

import pytest

import perdure
from perdure import Retry, Workflow
from perdure._base.errors import EarlierRelease
from perdure._host.first_release import understands
from tests.runtime.ui.support import approvals, read, refuse, workflow
from tests.runtime.ui.test_actions import act
from tests.support import eventually


@pytest.fixture
def small_pages(monkeypatch):
    monkeypatch.setattr("perdure.actors.handlers.listing.RUNS_PER_COUNT", 4)
    monkeypatch.setattr("perdure.storage.blocks.SIZE", 4)
    monkeypatch.setattr("perdure._ui.scan.PATIENCE", 0)


def test_a_count_says_when_it_is_unfinished_and_then_comes_out_exact(system, web, small_pages):
    system.start_many(approvals(), range(10), tags={"day": "mon"})
    system.start_many(approvals(), range(3), tags={"day": "mon"}, account="acme")
    system.gates.take("acme", "billing")

    def summary(query):
        return read(web.get(query)).texts(".heading p")[0]

    assert summary("?tag=day%3Dmon").endswith("still counting")
    for query in ("?tag=day%3Dmon", "?workflow=orders", "?since=1h"):
        whole = "10 runs match, apart from those of 1 locked account"
        eventually(lambda: summary(query).startswith(whole))  # noqa: B023


def test_the_overview_counts_each_run_once_by_when_it_ended(system, web, small_pages):
    built = workflow("mixed", only=lambda ctx: refuse(ctx) if ctx.input else ctx.wait("go"))
    runs = system.start_many(built, [0] * 9 + [1] * 5)
    for run in runs[:6]:
        run.send("go")
    eventually(lambda: system.count(status="completed") + system.count(status="failed") == 11)
    eventually(lambda: "still counting" not in read(web.get("overview")).text)
    page = read(web.get("overview"))
    assert page.texts("figcaption a") == ["6 completed", "5 failed", "3 unfinished"]
    assert "14 started" in page.text


def test_the_last_loss_is_counted(open_system, mount):
    system, built = open_system(workers=1), Workflow("dies")
    built.step(lambda ctx: os._exit(1), name="work", retry=Retry(crashes=2))
    system.start(built, id="r").wait()
    web = mount(system)
    assert "Times lost2" in read(web.get("run?id=r&step=work")).text
    assert "Lost2" in read(web.get("system")).texts(".tile")


def test_with_no_host_a_purge_is_carried_out_with_no_page_open(
    open_system, directory, mount, monkeypatch
):
    with open_system() as system:
        system.start_many(approvals(), range(1500), account="acme")
    monkeypatch.setattr("perdure._host.follower.PASSIVE_IDLE_TIMEOUT", 0.05)
    with perdure.connect(directory) as client:
        web = mount(client)
        act(web, "purge", account="acme", confirm="acme", compact=True, by="ada")
        web.stop_server()  # which waits for the dashboard's tasks
        report = client.purges.status("acme").info()
    assert (report.state, report.principal) == ("done", "ada (as typed in the dashboard)")


def test_a_repeated_trigger_or_retry_starts_one_run(system, web):
    system.schedule("yearly", workflow(pay=refuse), "0 3 1 1 *")
    [run] = {act(web, "trigger_schedule", schedule="yearly", id="x")["run"] for _ in range(2)}
    again = web.post("api/trigger_schedule?explain", json={"schedule": "yearly", "id": "x"}).json()
    assert again["repeat"] and again["message"].startswith("Nothing was started")
    system.run(run).wait()
    assert len({act(web, "retry", run=run, latest_retry="")["run"] for _ in range(2)}) == 1
    assert web.post("api/unschedule?check", json={"schedule": "yearly"}).json() == {}
    assert (system.count(), len(system.schedules())) == (2, 1)


def test_a_run_says_that_it_was_retried_even_when_the_retry_is_gone(system, web):
    run = system.start(workflow(pay=refuse), id="r")
    run.wait()
    assert "Retry" in read(web.get("run?id=r")).texts("button")
    (retry := run.retry()).wait()
    retry.delete()
    page = read(web.get("run?id=r"))
    assert "Retry again" in page.texts("button")
    assert "does that work once more" in page.texts(".callout")[0]


@pytest.mark.parametrize(
    "filters",
    [
        "",
        "status=",
        "stauts=failed&workflow=orders",
        "since=noon",
        "status=waiting&account=",
        "status=waiting&tag=",
        "status=waiting&account=acme&account=globex",
    ],
)
def test_a_selection_needs_filters_that_are_understood(web, filters):
    assert web.post("api/select", json={"action": "cancel", "filters": filters}).status_code == 400


def test_pages_work_beside_a_host_of_the_first_release(system, web, monkeypatch):
    system.start(approvals(), id="r", account="acme").wait()
    submit = system._port.submit

    def as_first_release(call, reply):
        if understands(call):
            return submit(call, reply)
        reply.set_exception(EarlierRelease("upgrade that process"))

    monkeypatch.setattr(system._port, "submit", as_first_release)
    for url in ("?workflow=orders", "event?id=r&n=1", "accounts", "account?name=acme", "schedules"):
        read(web.get(url))
    assert read(web.get("")).rows()[0][-1] == "approve needs approval"
    assert "waits for the input approval" in read(web.get("run?id=r")).text
    act(web, "send", run="r", name="approval", value=1, id="once")
    assert system.run("r").result() == 1
