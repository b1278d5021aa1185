"""However a purge ends, its hold comes off, and the data is all there or all gone."""

import os
import signal
import sys
import time

import pytest

from perdure.testing import crash_actor
from tests.end_to_end.core.tools import HOUR, ask, hold, result, settled, single
from tests.end_to_end.purge.tools import contents, done, failed, populate
from tests.support import DEADLINE, is_alive


@pytest.fixture
def release(signals):
    return lambda account, job_id: signals.set("released", f"{account} {job_id}")


@pytest.mark.parametrize(
    ("mishap", "error"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: sys.exit(3), "SystemExit"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "StepLost"),
    ],
)
def test_a_failed_runner_destroys_nothing_and_holds_up_no_other_job(
    open_system, signals, release, mishap, error
):
    system = open_system(
        purge_runner=lambda order: order.account == "acme" and mishap(), gate_release=release
    )
    populate(system, "acme")
    system.gates.take("acme", "operator")
    job, following = system.purge("acme"), system.purge("other")
    assert failed(job).type == job.error.type == error
    assert (job.state, job.gate_released) == ("failed", True)
    done(following)
    assert signals.values("released") == [f"acme {job.id}", f"other {following.id}"]
    assert system.gates.held() == {"acme": {"operator": ""}}
    system.gates.release("acme", "operator")
    assert contents(system, "acme") == (1, 1)


def test_a_runner_that_hangs_is_killed_at_the_deadline(open_system, signals):
    def hang(order):
        signals.set("pid", os.getpid())
        time.sleep(HOUR)

    system = open_system(purge_runner=hang, purge_timeout=0.3)
    populate(system, "acme")
    assert "Timeout" in failed(system.purge("acme")).type
    assert not is_alive(int(signals.wait("pid")[0]))
    assert contents(system, "acme") == (1, 1)


def test_after_a_failed_purge_the_accounts_steps_go_on_at_no_cost(open_system, signals):
    system = open_system(purge_runner=lambda order: signals.count("fixed") or 1 / 0)
    run = system.start(single(lambda ctx: hold(ctx, signals) or ctx.attempt), account="acme")
    signals.wait("began")
    failed(system.purge("acme"))
    signals.set("go")
    assert (result(run), run.info().steps["only"].losses, signals.count("began")) == (1, 0, 2)
    signals.set("fixed")
    assert done(system.purge("acme")).runs_erased == 1


def test_expect_empty_destroys_nothing_while_a_run_is_unfinished(open_system, runner, signals):
    system = open_system(purge_runner=runner)
    populate(system, "acme")
    system.start(single(ask, "asking"), account="other")
    run = system.start(single(lambda ctx: hold(ctx, signals)), account="acme")
    signals.wait("began")
    assert "1 run" in failed(system.purge("acme", expect_empty=True)).message
    assert (contents(system, "acme"), system.purges.runs) == ((2, 1), 0)
    signals.set("go")
    assert (settled(run).status, signals.count("began")) == ("completed", 1)
    signals.set("acme")
    assert done(system.purge("acme", expect_empty=True)).runs_erased == 2


def test_gate_release_is_called_once_the_data_is_gone_and_the_hold_is_off(open_system):
    seen = []
    system = open_system(gate_release=lambda *job: seen.append((*job, contents(system, job[0]))))
    populate(system, "acme")
    job = system.purge("acme")
    assert (done(job).gate_released, seen) == (True, [("acme", job.id, (0, 0))])


@pytest.mark.parametrize("hangs", [False, True])
def test_a_failing_gate_release_shows_on_its_job_alone(open_system, signals, hangs):
    def release(account, job_id):
        if account == "acme":
            signals.wait("end") if hangs else 1 / 0

    system = open_system(gate_release=release, purge_timeout=0.5 if hangs else HOUR)
    populate(system, "acme")
    job, following = system.purge("acme"), system.purge("other")
    assert (done(job).state, job.gate_released) == ("done", False)
    assert job.error.type == ("StepTimeout" if hangs else "ZeroDivisionError")
    assert (done(following).gate_released, contents(system, "acme")) == (True, (0, 0))
    signals.set("end")


@pytest.mark.parametrize("actor", ["purges", "fences"])
def test_a_crash_during_the_runner_keeps_gates_and_order(open_system, runner, signals, actor):
    system = open_system(purge_runner=runner)
    populate(system, "a")
    jobs = system.purge("a"), system.purge("b")
    signals.wait("called")
    crash_actor(system, actor)
    assert set(system.gates.held()) == {"a", "b"}
    assert system.purge("a") == jobs[0]
    signals.wait("called", 2)
    signals.set("a")
    signals.set("b")
    assert [done(job).runs_erased for job in jobs] == [1, 0]
    assert (signals.values("called"), system.purges.peak_in_flight) == (["a", "a", "b"], 1)
    assert system.gates.held() == {}


def test_a_purge_gets_through_a_crash_of_its_actor_at_every_stage(open_system, signals, release):
    system = open_system(gate_release=release)
    populate(system, "acme", 600)
    populate(system, "other", 5)
    job, stages = system.purge("acme", compact=True), []
    while not (report := job.info()).ended_at:
        if (stage := (report.state, report.runs_erased, system.stats().commits)) not in stages:
            crash_actor(system, "purges")
        stages.append(stage)
    assert (done(job).runs_erased, system.gates.held()) == (600, {})
    assert (contents(system, "acme"), contents(system, "other")) == ((0, 0), (5, 5))
    assert set(signals.values("released")) == {f"acme {job.id}"}


def test_closing_during_the_runner_costs_the_job_nothing(open_system, signals):
    def runner(order):
        signals.set("called")
        signals.wait("go")

    system = open_system(purge_runner=runner)
    system.purge("acme")
    for call in range(1, 6):  # as often as a runner may be lost
        signals.wait("called", call)
        system.close(0)
        system = open_system(purge_runner=runner)
    signals.set("go")
    assert done(system.purges.status("acme")).error is None


HOST = """
    import os, sys, time
    from perdure import ActorSystem
    from tests.support import Signals

    directory, signals, moment = sys.argv[1], Signals(sys.argv[2]), sys.argv[3]

    def reach(now, host=os.getpid()):
        if now == moment:
            os.kill(host, 9)
            time.sleep(600)

    system = ActorSystem(
        directory,
        purge_runner=lambda order: reach("runner"),
        gate_release=lambda account, job_id: reach("release"),
    )
    job = system.purge("acme", compact=True)
    reach("queued")
    while not job.info().runs_erased:
        pass
    reach("erased")
    time.sleep(600)
"""


@pytest.mark.parametrize("moment", ["queued", "runner", "erased", "release"])
def test_a_purge_is_finished_after_its_host_is_killed(
    open_system, hosts, directory, signals, release, moment
):
    with open_system() as system:
        populate(system, "acme", 400)
        populate(system, "other", 5)
    assert hosts.start(HOST, directory, signals.folder, moment).wait(DEADLINE) == -signal.SIGKILL
    with open_system() as system:  # without its hooks, the job cannot end here
        erased = system.purges.status("acme").info().runs_erased
        assert system.stats().runs["completed"] == 405 - erased
        assert erased == 400 or list(system.gates.held()) == ["acme"]
    system = open_system(purge_runner=lambda order: None, gate_release=release)
    job = system.purges.status("acme")
    assert (done(job).runs_erased, system.gates.held()) == (400, {})
    assert (contents(system, "acme"), contents(system, "other")) == ((0, 0), (5, 5))
    assert signals.values("released") == [f"acme {job.id}"]
