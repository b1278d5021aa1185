"""Pages do not pass off lost, undone or uncounted work as something else."""

import json
from datetime import timedelta

import pytest

import perdure
from perdure import Succeed, activity
from perdure._ui.wording import duration
from tests.runtime.ui.support import ONCE, approvals, read, refuse, workflow
from tests.runtime.ui.test_run_page import boxes, show, spans

HOST = """
    import sys, time
    from perdure import ActorSystem, Retry, activity, workflow

    @activity(retry=Retry(crashes=int(sys.argv[2])))
    def pack():
        if sys.argv[3] == "hang":
            time.sleep(600)

    @workflow(executor="threads")
    def ship():
        pack()

    with ActorSystem(sys.argv[1], [ship]) as system:
        run = system.start(ship, id="r")
        statuses = lambda: [step.status for step in run.info().steps.values()]
        while sys.argv[3] == "hang" and statuses() != ["running", "running"]:
            system.flush()
        system.flush()
        print("started", flush=True)
        run.wait()
"""


def arguments(page, label):
    [button] = [each for each in page.all("button") if each.text == label]
    return json.loads(button["data-arguments"])


@pytest.mark.parametrize("crashes", [1, 3])
def test_an_execution_that_died_with_its_host_has_no_known_end(hosts, directory, mount, crashes):
    host = hosts.start(HOST, directory, crashes, "hang")
    host.stdout.readline()
    host.kill()
    host.wait()
    with perdure.connect(directory) as client:
        web, run = mount(client), client.run("r")
        page = show(web, run)
        assert boxes(page) == ["ship: interrupted", "pack: interrupted"]
        assert page.texts(".box .state") == [row[1] for row in page.rows()] == ["interrupted"] * 2
        assert "2 interrupted" in page.texts(".facts dd")
        assert "starts over" in page.texts(".callouts p")[1]
        assert len(show(web, run, status="interrupted").rows()) == 2
        for bar in page.all(".span"):  # each reaches the present
            assert float(bar["x"][:-1]) + float(bar["width"][:-1]) == pytest.approx(100, abs=0.1)
    hosts.run(HOST, directory, crashes, "end")
    with perdure.connect(directory) as client:
        ship, pack = show(mount(client), client.run("r")).all("tbody tr")
        assert spans(ship)[0] == "interrupted"
        assert spans(pack) == ["interrupted", "completed"][:crashes]
        assert "at an unknown time" in pack.texts(".details")[0]


@activity(undo=lambda receipt: None)
def charge():
    return "paid"


@perdure.workflow(executor="threads")
def order():
    perdure.current().tag(day="mon")
    charge()
    raise perdure.NonRetryable("out of stock")


def test_undone_work_does_not_look_done(system, web):
    run = system.start(order)
    run.wait()
    page = show(web, run, step="charge")
    assert page.texts(".step .undone") == ["completed"]
    page = show(web, run)
    assert boxes(page)[1] == "charge: completed, and then undone"
    assert not page.all(".graph .icon-completed")
    assert "1 failed, 1 completed (1 undone)" in page.texts(".facts dd")
    _, charged, undo = page.all("tbody tr")
    assert charged.all(".icon-undone") and "Undone by undo:charge" in charged.text
    assert undo.all(".icon-completed")


def test_the_history_writes_a_call_as_one(system, web):
    run = system.start(order)
    run.wait()
    assert "tag()" in show(web, run, view="history").texts(".detail")


def test_retry_warns_only_if_it_would_run_nothing(system, web):
    collects = workflow("collects", items=lambda ctx: [0])
    options = {"on_error": "collect", "retry": ONCE, "executor": "threads"}
    collects.map(lambda ctx, item: 1 / item, name="each", over="items", **options)
    for built, all_done in [
        (workflow("completes", only=lambda ctx: 1), True),
        (workflow("fails", only=refuse), None),
        (workflow("ends-early", only=lambda ctx: Succeed(1)), None),
        (collects, None),
    ]:
        run = system.start(built)
        run.wait()
        assert arguments(show(web, run), "Retry")["all_done"] is all_done


def test_send_input_suggests_a_name_only_if_there_is_just_one(system, web):
    two = approvals()
    two.step(lambda ctx: ctx.wait("address"), name="ask", executor="threads")
    items = workflow("items", items=lambda ctx: [1, 2])
    items.map(lambda ctx, item: ctx.wait("fix"), name="each", over="items", executor="threads")
    for built, name in [(two, ""), (items, "fix")]:
        run = system.start(built)
        run.wait()
        assert arguments(show(web, run), "Send input")["suggested"] == name


def test_an_empty_account_says_whether_it_was_purged(system, web):
    system.start(approvals(), account="acme").wait()
    system.purge("acme").result()
    purged, mistyped = (read(web.get(f"account?name={name}")).text for name in ("acme", "acne"))
    assert "It was purged" in purged and "Check its name" not in purged
    assert "Check its name" in mistyped and "purged" not in mistyped


def test_the_system_page_says_what_it_does_not_count(web):
    assert "Activities are not counted" in read(web.get("system")).text


def test_a_duration_has_no_unit_that_is_zero():
    written = [duration(timedelta(seconds=seconds)) for seconds in (60, 61, 3601, 90000)]
    assert written == ["1 min", "1 min 1 s", "1 h", "1 d 1 h"]
