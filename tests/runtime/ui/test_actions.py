"""The changes that can be made over HTTP."""

import json
import pickle
import re

import pytest

from tests.runtime.ui.support import AWKWARD, approvals, workflow
from tests.support import ROOT

JSON = {"content-type": "application/json"}


def act(web, action, **body):
    response = web.post(f"api/{action}", json=body)
    assert response.status_code == 200, response.text
    return response.json()


def sent(run):
    return [event.value.load() for event in run.history() if event.kind == "input_sent"]


@pytest.fixture
def run(system):
    run = system.start(approvals(), id="r", account="acme")
    run.wait()
    return run


def test_a_run_with_any_id_is_paused_resumed_and_cancelled(system, web):
    for run in system.start_many(approvals(), AWKWARD, ids=AWKWARD):
        act(web, "pause", run=run.id)
        assert run.is_paused
        act(web, "resume", run=run.id)
        assert not run.is_paused
        assert act(web, "cancel", run=run.id, reason="no stock", kill=True) == {"cancelled": True}
        assert act(web, "cancel", run=run.id) == {"cancelled": False}
        assert run.info().reason == "no stock"


def test_input_with_an_id_is_delivered_once(web, run):
    for _ in range(2):
        act(web, "send", run="r", name="later", value=[1], id="once")
    assert sent(run) == [[1]]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_input_arrives_exactly_however_its_file_was_saved(web, run, encoding):
    value = {"by": "Zoë", "id": 2**70, "share": 1.0, "note": None}
    body = json.dumps(
        {"run": "r", "name": "approval", "value": value}, ensure_ascii=False, indent=1
    )
    content = body.replace("\n", "\r\n").encode(encoding)
    assert web.post("api/send", content=content, headers=JSON).is_success
    assert repr(run.result()) == repr(value)


def test_a_retry_is_a_new_run_from_the_step_named(system, web, signals):
    run = system.start(workflow(a=lambda ctx: signals.set("a"), b=lambda ctx: signals.set("b")))
    run.wait()
    assert act(web, "retry", run=run.id, from_step="b", id="again") == {"run": "again"}
    system.run("again").result()
    assert (signals.count("a"), signals.count("b")) == (1, 2)


def test_an_account_is_locked_released_and_purged(system, web, run):
    act(web, "lock", account="acme", note="under review")
    assert system.gates.holders("acme") == {"dashboard": "under review"}
    assert web.post("api/pause", json={"run": "r"}).status_code == 423
    assert act(web, "release", account="acme") == {"released": True}
    answer = act(web, "purge", account="acme", confirm="acme", reason="asked to")
    report = system.purges.status("acme").result()
    assert (report.job_id, report.principal, report.runs_erased) == (answer["job"], "dashboard", 1)
    assert web.get("run?id=r").status_code == 404


def test_a_schedule_is_removed(system, web):
    system.schedule("yearly", approvals(), "0 3 1 1 *")
    act(web, "unschedule", schedule="yearly")
    assert system.schedules() == []


def test_a_bad_request_gets_its_cause_and_changes_nothing(system, web, run):
    send = '{"run": "r", "name": "approval", "value": %s}'
    refusals = [
        ("send", send % "{'a': 1}", 400, "line 1 column"),
        ("send", send % "NaN", 400, "NaN is not"),
        ("send", send % "1e999", 400, "1e999 is not"),
        ("send", send % ("[" * 100_000), 400, "not the JSON"),
        ("send", send % ('"' + "x" * 2**20 + '"'), 413, "limit of 1048576 bytes"),
        ("send", pickle.dumps({"run": "r", "name": "approval"}), 400, "not the JSON"),
        ("send", '{"run": "r"}', 400, "`name`"),
        ("send", '{"run": "r", "name": "approval", "valeu": 1}', 400, "`valeu`"),
        ("send", '{"run": "r", "name": "\\ud800"}', 400, "UTF-8"),
        ("send", '{"run": "r", "name": "other", "step": "approve"}', 409, "not waiting"),
        ("cancel", '{"run": "r", "kill": "no"}', 400, "kill"),
        ("cancel", "[]", 400, "object"),
        ("cancel", "", 400, "not the JSON"),
        ("cancel", '{"run": "nope"}', 404, "no run 'nope'"),
        ("retry", '{"run": "r"}', 409, "not closed"),
        ("purge", '{"account": "acme", "confirm": "acne"}', 400, "differ"),
        ("purge", '{"account": "acme"}', 400, "`confirm`"),
    ]
    before = len(run.history())
    for action, body, status, words in refusals:
        response = web.post(f"api/{action}", content=body, headers=JSON)
        assert (response.status_code, words in response.json()["error"]) == (status, True), words
    assert web.post("api/cancel", data={"run": "r"}).status_code == 415
    assert web.get("api/cancel?run=r").status_code == 405
    assert len(run.history()) == before
    assert system.purges.status("acme") is None


def test_the_limit_holds_for_a_body_of_unstated_length(web):
    chunks = (b" " * 2**16 for _ in range(17))
    assert web.post("api/send", content=chunks, headers=JSON).status_code == 413


def test_the_routes_are_those_of_the_manual():
    from perdure._ui.actions import ACTIONS
    from perdure._ui.app import PAGES

    manual = (ROOT / "docs/dashboard.md").read_text()
    assert set(re.findall(r"^\| `(/\w*)` \|.*\|.*\|$", manual, re.M)) == set(PAGES)
    rows = re.findall(r"^\| `/api/(\w+)` \|([^|]*\|[^|]*)\|", manual, re.M)
    own_routes = {"select", "apply"}  # the pages', like these fields
    own_fields = {"purge": {"by"}, "lock": {"separate"}, "retry": {"latest_retry"}}
    assert {name: set(re.findall(r"\w+", fields)) for name, fields in rows} == {
        name: set(action.__struct_fields__) - own_fields.get(name, set())
        for name, action in ACTIONS.items()
        if name not in own_routes
    }
