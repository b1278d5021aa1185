"""The pages that cover the whole store."""

import pytest
from prometheus_client.parser import text_string_to_metric_families

import perdure
from perdure import PurgeFailed
from perdure.testing import crash_actor
from tests.runtime.ui.support import approvals, read, refuse, workflow
from tests.stores import is_directory


def ids(page):
    return [row[0] for row in page.rows()]


def test_an_empty_store_says_how_to_fill_each_page(web):
    assert "No runs yet" in read(web.get("")).text
    assert "No schedules" in read(web.get("schedules")).text
    assert read(web.get("accounts")).texts(".empty strong") == ["No account is locked", "No purges"]
    assert "No workers" in read(web.get("system")).text


def test_runs_are_counted_by_status_and_filtered(system, web):
    system.start(approvals(), id="waits", account="acme").wait()
    system.start(workflow("billing", pay=refuse), id="fails", account="acme").wait()
    system.start(workflow("mail", send=lambda ctx: 1), id="ends").wait()

    page = read(web.get(""))
    assert [row[:4] for row in page.rows()] == [
        ["ends", "completed", "mail", ""],
        ["fails", "failed", "billing", "acme"],
        ["waits", "waiting", "orders", "acme"],
    ]
    assert "the gateway is down" in page.rows()[1][-1]
    assert {"Waiting 1", "Failed 1", "Completed 1", "Running 0"} <= set(page.texts(".tile"))
    assert ids(read(web.get(page.link("Failed 1")))) == ["fails"]
    assert ids(read(web.get(page.link("mail")))) == ["ends"]
    of_acme = read(web.get(page.link("acme")))
    assert ids(of_acme) == ["fails", "waits"]
    assert ids(read(web.get(of_acme.link("Waiting 1")))) == ["waits"]
    assert "No runs match" in read(web.get(of_acme.link("Completed 0"))).text


def test_paging_keeps_the_filter_and_shows_each_run_once_while_new_ones_start(system, web):
    wanted, other = workflow("wanted", a=lambda ctx: 1), workflow("other", a=lambda ctx: 1)
    system.start(other)
    runs = system.start_many(wanted, range(120))
    seen, url = [], "?workflow=wanted"
    while url:
        page = read(web.get(url))
        seen, url = seen + ids(page), page.link("Older")
        system.start(wanted)
    assert seen == [run.id for run in reversed(runs)]


def test_a_page_whose_cursor_is_gone_starts_again_and_says_so(system, web):
    system.start(approvals(), id="here")
    page = read(web.get("?before=gone"))
    assert ids(page) == ["here"]
    assert "these are the newest" in page.text


@pytest.mark.parametrize(
    ("url", "status", "words"),
    [
        ("run?id=nope", 404, "There is no run 'nope'"),
        ("run", 400, "must not be empty"),
        ("run?id=" + "x" * 200, 400, "the limit is 128"),
        ("run?id=a%00b", 400, "NUL"),
        ("?status=stuck", 400, "must be one of"),
        ("run?id=r&step=nope", 404, "no such step"),
        ("run?id=r&page=two", 400, "whole number"),
        ("event?id=r&n=0", 404, "no such event"),
        ("event?id=r&n=999", 404, "no such event"),
        ("no/such/page", 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_a_wrong_address_gets_a_page_that_names_the_cause(system, web, url, status, words):
    system.start(approvals(), id="r")
    response = web.get(url)
    page = read(response, status)
    assert words in page.text
    assert response.url.join(page.link("All runs")) == web.base_url


def test_a_locked_account_shows_its_holder_and_none_of_its_data(system, web):
    system.start(approvals(), "a secret", id="r", account="acme").wait()
    system.gates.take("acme", "billing", "unpaid")
    for url in ("run?id=r", "event?id=r&n=1", "?account=acme"):
        response = web.get(url)
        assert "locked by 'billing'" in read(response, 423).text
        assert "a secret" not in response.text
    assert ids(read(web.get(""))) == []
    assert read(web.get("accounts")).rows() == [["acme", "billing", "unpaid", "Release"]]


def refuse_purge(order):
    raise OSError("the archive is read-only")


def test_a_failed_purge_shows_its_error(open_system, mount):
    system = open_system(purge_runner=refuse_purge)
    with pytest.raises(PurgeFailed):
        system.purge("acme", reason="asked to", principal="support").result()
    [row] = read(mount(system).get("accounts")).rows()
    assert (row[1], row[2], row[6]) == ("acme", "failed", "support")
    assert row[7].startswith("asked to OSError: the archive is read-only")


def test_schedules_show_their_next_run(system, web):
    system.schedule("yearly", approvals(), "0 3 1 1 *", tz="Europe/Berlin", account="acme")
    page = read(web.get("schedules"))
    assert page.rows()[0][:5] == ["yearly", "orders", "acme", "0 3 1 1 *", "Europe/Berlin"]
    assert page.all("time")[0]["datetime"] == system.schedules()[0].next_at.isoformat()


def test_the_system_page_shows_workers_and_actor_restarts(system, web, signals, directory):
    crash_actor(system, "fences")
    system.start(workflow(work=lambda ctx: (signals.set("began"), signals.wait("end"))))
    signals.wait("began")
    page = read(web.get("system"))
    signals.set("end")
    assert {"Actor restarts1", "Running now1"} <= set(page.texts(".tile"))
    workers = [row[1:] for row in page.rows()]
    if not is_directory(directory):
        assert workers.pop(0)[0] == "owner"  # the table of replicas comes first
    assert workers == [["threads", "running", "1"]]


def test_metrics_are_prometheus_text(system, web):
    system.start(approvals()).wait()
    response = web.get("metrics")
    assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
    samples = [
        s for family in text_string_to_metric_families(response.text) for s in family.samples
    ]
    assert [s.value for s in samples if s.labels == {"status": "waiting"}] == [1]


def test_it_works_with_no_host_and_says_that_there_is_none(open_system, mount, directory):
    with open_system() as system:
        system.start(approvals(), id="r").wait()
        assert "No host is running" not in read(mount(system).get("")).text
    with perdure.connect(directory) as client:
        web = mount(client)
        for url in ("", "run?id=r", "accounts", "schedules", "system"):
            assert "No host is running" in read(web.get(url)).text
        assert web.post("api/send", json={"run": "r", "name": "approval", "value": 7}).is_success
    assert open_system(approvals()).run("r").result() == 7


def test_a_closed_system_is_a_page_too(system, web):
    system.close()
    assert "The system is closed" in read(web.get(""), 503).text
