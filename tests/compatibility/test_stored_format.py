"""A store that an earlier release wrote opens in this one, and its runs finish."""

import re

import pytest

import perdure
from perdure import AccountLocked, RunCancelled, RunFailed, RunNotFound, RunStatus
from perdure.actors.core.clock import SystemClock
from tests.end_to_end.core.tools import result, settled
from tests.fixtures import format_1
from tests.support import DEADLINE, eventually

STATUSES = {status.value: status for status in RunStatus} | {
    "delayed": "queued",
    **dict.fromkeys(["retrying", "parent", "loop", "map", "saga"], "waiting"),
}


@pytest.fixture
def store(directory):
    """Modules that import these tests put another store in its place."""
    return format_1.unpack(directory)


@pytest.fixture
def stored(store, monkeypatch):
    """As it was left: no step runs, and no timer is due."""
    monkeypatch.setattr(SystemClock, "now", format_1.WRITTEN_AT.timestamp)
    with perdure.connect(store) as client:
        yield client


@pytest.fixture
def system(store):
    with format_1.open_today(store) as system:
        yield system


def test_the_store_holds_a_run_in_every_status(stored):
    assert {run_id: stored.run(run_id).status for run_id in STATUSES} == STATUSES
    assert [run.id for run in stored.runs(workflow="converses")] == ["waiting"]
    assert stored.run("completed").info().created_at.date() == format_1.WRITTEN_AT.date()


def test_the_store_holds_no_path_of_the_machine_that_wrote_it(directory):
    content = b"".join(file.read_bytes() for file in format_1.unpack(directory).iterdir())
    assert set(re.findall(rb'File "(.*?)"', content)) == {b"steps.py"}
    assert re.findall(rb"/[a-z]{3,}/[a-z]{3,}", content) == []


def test_ended_runs_keep_their_outcomes(stored):
    completed = stored.run("completed", account="acme")
    assert result(completed) == ("old", "old", (format_1.PRICE, format_1.LARGE))
    kinds = [event.kind for event in completed.history() if event.kind != "step_started"]
    assert kinds == ["run_started", *["step_completed"] * 2, "run_decided", "run_closed"]
    with pytest.raises(RunFailed, match="step 'decline': ValueError: declined"):
        result(stored.run("failed"))
    with pytest.raises(RunCancelled, match="changed my mind"):
        result(stored.run("cancelled"))


def test_unfinished_runs_finish_and_no_settled_step_runs_again(system):
    system.run("paused").resume()
    for run_id in ("running", "blocked", "paused", "retrying"):
        assert result(system.run(run_id)) == ("old", "new", None)
        assert system.kv.get(f"stamps/{run_id}") == b"x"
    assert result(system.run("delayed")) == ("new", "new", None)
    assert result(system.run("parent")) == ("old", "new", "for the child")
    assert result(system.run("failed").retry()) == ("old", "new", None)


def test_a_step_goes_on_with_its_memos_its_input_and_its_stream(system):
    run, behind = system.run("waiting"), system.run("queued")
    run.send("b", "a repeat", id="sent once")
    assert (run.status, behind.status) == ("waiting", "queued")
    run.send("b", "second")
    assert result(run) == ("old", True, "first", "second")
    assert [output.value for output in run.stream()] == ["old", "old", "new"]
    assert result(behind) == ("new", "new", None)


def test_a_loop_a_map_and_a_saga_go_on_from_where_they_were(system):
    for run_id in ("loop", "map"):
        system.run(run_id).send("a", "go")
    assert result(system.run("loop")) == (sum(range(format_1.ROUNDS)), "go")
    assert result(system.run("map")) == [(1, "old", None), (2, "new", "go"), (3, "old", None)]
    system.run("saga").cancel()
    settled(system.run("saga"))
    assert (system.kv.get("refunded"), system.kv.get("farewell")) == (b"new", b"cancelled")


def test_a_schedule_makes_up_for_its_missed_tick(system):
    [schedule] = system.schedules()
    assert (schedule.cron, schedule.tz) == ("0 0 1 6 *", "Europe/Paris")
    ticks = eventually(lambda: [run for run in system.runs() if run.id.startswith("yearly@")])
    assert result(ticks[0]) == ("new", "new", "tick")


def test_a_gate_holds_until_it_is_released(system):
    with pytest.raises(AccountLocked):
        system.kv.get("stamps/gated", account="held")
    assert system.gates.release("held", "operator")
    assert result(system.run("gated")) == ("old", "new", None)
    assert system.kv.get("stamps/gated", account="held") == b"x"


def test_a_queued_purge_is_carried_out_and_an_old_one_keeps_its_record(system):
    assert system.purges.status("going").result(DEADLINE).runs_erased == 1
    report = system.purges.status("gone").info()
    assert (report.state, report.principal, report.details) == ("done", "support", {"ticket": 7})
    for run_id in ("purged", "doomed"):
        with pytest.raises(RunNotFound):
            system.run(run_id)
