"""Purges go one at a time, in order, and one per account."""

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace

import pytest

from perdure import PurgeConflict, PurgeOrder, PurgeState, ThreadExecutor
from perdure.testing import crash_actor
from tests.end_to_end.core.tools import hold, let_others_run, single
from tests.end_to_end.purge.tools import contents, done, populate
from tests.support import DEADLINE


def test_jobs_run_one_at_a_time_in_the_order_they_came(open_system, runner, signals):
    system = open_system(purge_runner=runner)
    assert (system.stats().workers, system.purges.runs) == ([], 0)
    ids = [system.purges.next_job_id() for _ in "cab"]
    jobs = [system.purges.enqueue(PurgeOrder(*pair)) for pair in zip("cab", ids[::-1], strict=True)]
    for turn, account in enumerate("cab"):
        assert signals.wait("called", turn + 1) == list("cab"[: turn + 1])
        states = ["done"] * turn + ["running"] + ["queued"] * (2 - turn)
        assert [job.state for job in jobs] == states
        assert [job.position for job in jobs] == [None] * turn + list(range(3 - turn))
        assert set(system.gates.held()) == set("cab"[turn:])
        signals.set(account)
        assert done(jobs[turn]).state is PurgeState.DONE
    assert (system.purges.runs, system.purges.peak_in_flight) == (3, 1)


def test_callers_that_race_make_one_job_for_each_account(open_system, runner, signals):
    system = open_system(purge_runner=runner)
    with ThreadPoolExecutor(8) as pool:
        jobs = set(pool.map(system.purge, "abcd" * 8))
    assert len(jobs) == 4
    for account in "abcd":
        signals.set(account)
    assert sorted(done(job).account for job in jobs) == sorted(signals.values("called"))
    assert system.purges.peak_in_flight == 1


def test_an_account_with_an_unfinished_job_gets_that_job_or_a_conflict(open_system, runner):
    system = open_system(purge_runner=runner)
    for account in ("running", "queued"):
        job = system.purge(account, reason="first", details={"ticket": (1, 2)})
        before = system.gates.held(), list(system.purges.jobs())
        order = PurgeOrder(account, system.purges.next_job_id(), details={"ticket": [1, 2]})
        assert system.purges.enqueue(order) == job == system.purges.status(account)
        for option, value in [("expect_empty", True), ("compact", True), ("details", None)]:
            with pytest.raises(PurgeConflict, match=option):
                system.purges.enqueue(replace(order, **{option: value}))
        assert (system.gates.held(), list(system.purges.jobs())) == before
        assert job.info().reason == "first"


def test_an_order_sent_again_after_its_job_ended_erases_nothing_new(system):
    order = PurgeOrder("acme", system.purges.next_job_id())
    job = system.purges.enqueue(order)
    done(job)
    populate(system, "acme")
    assert system.purges.enqueue(order) == job
    with pytest.raises(PurgeConflict, match="account"):
        system.purges.enqueue(replace(order, account="other"))
    assert (contents(system, "acme"), system.gates.held()) == ((1, 1), {})


def test_job_ids_never_repeat_across_crashes_and_restarts(open_system):
    ids = []
    for _ in range(3):
        with open_system() as system:
            ids.append(system.purges.next_job_id())
            crash_actor(system, "purges")
            ids.append(done(system.purge("acme")).job_id)
    assert ids == sorted(set(ids))


def test_ids_that_orders_bring_are_skipped_and_do_not_use_up_the_others(system):
    for job_id in (2**62, 1, 2):
        done(system.purges.enqueue(PurgeOrder("acme", job_id)))
    report = done(system.purge("other"))
    assert (report.account, report.job_id) == ("other", 3)


def test_the_runner_gets_the_order_and_the_record_stays_as_the_audit_trail(open_system, signals):
    async def runner(order):
        signals.set("order", json.dumps(asdict(order)))

    options = {"reason": "asked", "principal": "dpo", "details": {"ticket": [7, "é"]}}
    with open_system(purge_runner=runner) as system:
        assert system.purges.status("acme") is None
        populate(system, "acme", 3)
        report = done(system.purge("acme", **options))
        later = done(system.purge("acme", compact=True))
    [order, _] = map(json.loads, signals.values("order"))
    assert PurgeOrder(**order) == PurgeOrder("acme", report.job_id, **options)
    assert {name: getattr(report, name) for name in options} == options
    assert (report.runs_erased, later.runs_erased, report.error) == (3, 0, None)
    assert report.queued_at <= report.started_at <= report.ended_at
    system = open_system()
    assert [job.info() for job in system.purges.jobs()] == [later, report]
    assert system.purges.status("acme").id == later.job_id


def test_a_purge_never_waits_behind_a_backlog_of_steps(open_system, signals):
    system = open_system(
        workers=1,
        executors={"threads": ThreadExecutor(1)},
        purge_runner=lambda order: None,
        gate_release=lambda account, job_id: None,
    )
    for executor in ("threads", "processes"):
        wf = single(lambda ctx: hold(ctx, signals), executor, executor=executor)
        system.start_many(wf, range(50), account="busy", priority=99)
    signals.wait("began", 2)
    assert done(system.purge("acme")).gate_released
    assert signals.count("began") == 2


def test_stop_lets_the_current_job_finish_and_keeps_the_rest_gated(open_system, runner, signals):
    with open_system(purge_runner=runner) as system, ThreadPoolExecutor(1) as pool:
        populate(system, "b")
        current, queued = system.purge("a"), system.purge("b")
        signals.wait("called")
        stopping = pool.submit(system.purges.stop)
        with pytest.raises(TimeoutError):
            stopping.result(0.3)
        signals.set("a")
        stopping.result(DEADLINE)
        crash_actor(system, "purges")
        late = system.purge("c")
        let_others_run(system)
        assert (current.state, queued.state, late.state) == ("done", "queued", "queued")
        assert set(system.gates.held()) == {"b", "c"}
    signals.set("b")
    signals.set("c")
    system = open_system(purge_runner=runner)
    done(system.purges.status("c"))
    assert (signals.values("called"), contents(system, "b")) == (["a", "b", "c"], (0, 0))


def test_a_job_whose_runner_is_not_registered_waits_for_it(open_system, runner, signals):
    with open_system(purge_runner=runner) as system:
        populate(system, "acme")
        system.purges.stop()
        system.purge("acme")
    with open_system() as system:
        with pytest.raises(TimeoutError):
            system.purges.status("acme").result(0.1)
        assert (list(system.gates.held()), system.stats().runs["completed"]) == (["acme"], 1)
    signals.set("acme")
    assert done(open_system(purge_runner=runner).purges.status("acme")).runs_erased == 1
    assert signals.values("called") == ["acme"]


@pytest.mark.parametrize(
    ("error", "option", "value"),
    [
        (TypeError, "account", None),
        (TypeError, "account", 7),
        (ValueError, "account", ""),
        (ValueError, "account", "x" * 129),
        (ValueError, "account", "acme\0"),
        (TypeError, "reason", None),
        (TypeError, "principal", 7),
        (TypeError, "expect_empty", "no"),
        (TypeError, "compact", 1),
        (TypeError, "details", {"when": object()}),
        (TypeError, "details", float("nan")),
        (TypeError, "details", 2**80),
        pytest.param(ValueError, "details", "x" * 70_000, id="large details"),
    ],
)
def test_a_bad_order_is_named_and_changes_nothing(system, error, option, value):
    populate(system, "acme")
    with pytest.raises(error, match=option):
        system.purge(**{"account": "acme", option: value})
    assert (list(system.purges.jobs()), contents(system, "acme")) == ([], (1, 1))
