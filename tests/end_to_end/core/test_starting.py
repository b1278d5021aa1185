"""Starting runs, and finding them again."""

import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from perdure import RunConflict, RunNotFound, RunStatus, StepStatus
from tests.end_to_end.core.tools import Quick, ask, echo, fail, hold, result, settled, single


def ids(runs):
    return [run.id for run in runs]


def test_the_same_id_gives_the_same_run_even_after_a_restart(open_system, signals):
    wf = single(lambda ctx: signals.set("ran"))
    with open_system() as system:
        run = system.start(wf, {"n": 1}, id="r")
        assert system.start(wf, {"n": 1}, id="r") == run == system.run("r")
        result(run)
    assert open_system().start(wf, {"n": 1}, id="r").status == "completed"
    assert signals.count("ran") == 1


def test_callers_that_race_to_start_one_id_start_one_run(system, signals):
    wf = single(lambda ctx: signals.set("ran"))
    with ThreadPoolExecutor(8) as pool:
        [run] = set(pool.map(lambda _: system.start(wf, id="r"), range(32)))
    result(run)
    assert signals.count("ran") == 1


def test_an_equal_input_is_the_same_input_however_it_pickles(system):
    wf = single(echo)
    run = system.start(wf, {"a": 1, "b": 2}, id="r")
    assert system.start(wf, {"b": 2, "a": 1.0}, id="r") == run


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"wf": single(echo, "other")}, "'flow'"),
        ({"account": "other"}, "account"),
        ({"account": None}, "account"),
        ({"input": 2}, "input"),
        ({"input": None}, "input"),
    ],
)
def test_an_id_with_another_workflow_account_or_input_conflicts(system, change, named):
    start = {"wf": single(echo), "input": 1, "id": "r", "account": "acme"}
    run = system.start(**start)
    with pytest.raises(RunConflict, match=named):
        system.start(**start | change)
    assert (result(run), list(system.runs())) == (1, [run])


def test_start_many_gives_a_run_for_each_input_and_is_safe_to_repeat(system):
    wf, names = single(echo), [f"r{number}" for number in range(600)]
    first = system.start_many(wf, iter(range(300)), ids=iter(names[:300]), account="acme")
    runs = system.start_many(wf, range(600), ids=names, account="acme")
    assert (runs[:300], ids(runs)) == (first, names)
    assert [result(run) for run in runs] == list(range(600))
    assert system.stats().steps_completed == 600
    assert system.start_many(wf, []) == []


def test_an_id_twice_in_one_start_many_is_one_run_or_a_conflict(system):
    wf = single(echo)
    with pytest.raises(RunConflict):
        system.start_many(wf, [0, 1, 2], ids=["free", "twice", "twice"])
    assert list(system.runs()) == []
    assert len(set(system.start_many(wf, [1, 1], ids=["twice", "twice"]))) == 1


@pytest.mark.parametrize(
    ("error", "arguments"),
    [
        (TypeError, {"wf": echo}),
        (ValueError, {"wf": "unregistered"}),
        (TypeError, {"input": threading.Lock()}),
        (TypeError, {"id": 7}),
        (ValueError, {"id": ""}),
        (ValueError, {"id": "\ud800"}),
        (TypeError, {"account": b"acme"}),
        (ValueError, {"account": ""}),
        (TypeError, {"priority": "high"}),
        (ValueError, {"priority": 2**64}),
        (TypeError, {"checkpoint": {}}),
    ],
)
def test_a_bad_argument_to_start_starts_nothing(system, error, arguments):
    with pytest.raises(error):
        system.start(**{"wf": single(echo)} | arguments)
    assert list(system.runs()) == []


@pytest.mark.parametrize(
    ("error", "inputs", "names"),
    [
        (ValueError, [1, 2], ["one"]),
        (TypeError, "text", None),
        (TypeError, [1, 2], "ab"),
        (TypeError, [*range(999), lambda: None], None),
        (ValueError, range(1000), [*map(str, range(999)), ""]),
    ],
)
def test_one_bad_item_keeps_start_many_from_starting_any(system, error, inputs, names):
    with pytest.raises(error):
        system.start_many(single(echo), inputs, ids=names)
    assert list(system.runs()) == []


def test_a_run_is_not_found_under_an_account_that_is_not_its_own(system):
    owned = system.start(single(echo), id="owned", account="acme")
    shared = system.start(single(echo), id="shared")
    assert system.run("owned") == system.run("owned", account="acme") == owned
    assert system.run("shared", account=None) == shared
    for run_id, account in [("owned", "other"), ("owned", None), ("shared", "acme"), ("no", None)]:
        with pytest.raises(RunNotFound, match=run_id):
            system.run(run_id, account=account)


def test_runs_are_listed_newest_first_through_every_page_and_filter(system):
    waits, ends = single(ask, "waits"), single(echo, "ends")
    oldest = system.start(waits, account="acme")
    bulk = system.start_many(ends, range(600), account="acme")
    newest = system.start(waits)
    for run in (oldest, *bulk, newest):
        settled(run)
    assert list(system.runs()) == [newest, *bulk[::-1], oldest]
    assert list(system.runs(status=RunStatus.COMPLETED)) == bulk[::-1]
    assert list(system.runs(workflow=waits)) == list(system.runs(status="waiting"))
    assert list(system.runs(workflow="waits")) == [newest, oldest]
    assert list(system.runs(account="acme", status="waiting")) == [oldest]
    assert list(system.runs(before=bulk[1])) == [bulk[0], oldest]
    assert list(system.runs(account="nobody")) == list(system.runs(workflow="none")) == []
    with pytest.raises(ValueError, match="completed"):
        system.runs(status="finished")


def test_status_is_the_first_that_applies(system, signals):
    wf = Quick()
    wf.step(ask)
    wf.step(lambda ctx: hold(ctx, signals), name="busy")
    run = system.start(wf)
    signals.wait("began")
    assert run.status is RunStatus.RUNNING
    signals.set("go")
    assert settled(run).status is RunStatus.WAITING
    run.pause()
    assert run.status is RunStatus.PAUSED
    run.cancel()
    assert (run.status, run.is_paused) == (RunStatus.CANCELLED, False)
    delayed = system.start(wf, delay=3600)
    assert delayed.status is RunStatus.QUEUED
    delayed.pause()
    assert delayed.status is RunStatus.PAUSED


def test_info_describes_the_run_and_each_step(system):
    wf = Quick("orders")
    wf.step(echo)
    wf.step(fail, after=[echo])
    before = datetime.now(UTC)
    run = system.start(wf, id="r", account="acme")
    info = settled(run)
    first, second = info.steps.values()
    assert (info.id, info.workflow, info.account, info.status) == ("r", "orders", "acme", "failed")
    assert (first.status, first.attempt, first.error) == (StepStatus.COMPLETED, 1, None)
    assert (second.status, second.error.type) == (StepStatus.FAILED, "RuntimeError")
    times = [before, info.created_at, info.started_at, first.started_at, first.ended_at]
    times += [second.started_at, second.ended_at, info.ended_at, info.closed_at, datetime.now(UTC)]
    assert times == sorted(times)
    assert run.info() == info


def test_history_is_every_event_in_order_and_reads_the_same_after_a_restart(open_system):
    def told(run):
        return [(e.kind, e.step, e.value and e.value.load()) for e in run.history()]

    with open_system() as system:
        run = system.start(single(ask), "input", id="r")
        settled(run)
        run.send("answer", "yes")
        settled(run)
        live = told(run)
    assert live == told(open_system().run("r"))
    assert live == [
        ("run_started", None, "input"),
        ("step_started", "only", None),
        ("step_waiting", "only", None),
        ("input_sent", None, "yes"),
        ("input_received", "only", None),
        ("step_started", "only", None),
        ("step_completed", "only", "yes"),
        ("run_decided", None, "yes"),
        ("run_closed", None, None),
    ]


def test_a_step_that_the_run_does_not_have_is_refused_at_once(system):
    run = system.start(single(ask))
    for call in (run.result, run.resume_input):
        for step in ("typo", fail):
            with pytest.raises(ValueError, match=r"'typo'|'fail'"):
                call(step)
