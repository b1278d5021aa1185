"""The workflow that a system starts when a run needs attention."""

import pytest

import perdure
from perdure import Fail, RunFailed, RunInfo, Workflow, activity, current, workflow
from perdure.testing import SimulatedSystem
from tests.end_to_end.durable.support import NEVER, reaches
from tests.end_to_end.repair.test_blocking import BLOCK, running


@pytest.fixture
def told():
    return []


@pytest.fixture
def alerting(told):
    @activity(name="alert")
    def alert(info):
        assert isinstance(info, RunInfo) and current().account == info.account
        told.append(info)

    with SimulatedSystem(on_failure=alert) as system:
        yield system


def statuses(system, told):
    system.advance(60)
    return [(info.workflow, info.status) for info in told]


def test_it_is_told_of_a_failure_under_the_runs_account_and_of_no_other_ending(alerting, told):
    wf = running("activity", lambda: 1 / 0, NEVER)
    run = alerting.start(wf, account="ada")
    alerting.start(wf, delay=10).cancel()
    alerting.start(workflow(name="fine")(lambda: None))
    assert statuses(alerting, told) == [("order", "failed")]
    assert (told[0].id, told[0].account) == (run.id, "ada")
    assert told[0].steps["charge"].error.type == "ZeroDivisionError"
    alerting.purge("ada").result()
    assert not list(alerting.runs(workflow="alert"))


def test_it_is_told_each_time_that_a_run_becomes_blocked(alerting, told):
    wf = running("step", lambda: 1 / 0, BLOCK)
    run = alerting.start(wf)
    assert statuses(alerting, told) == [("order", "blocked")]
    alerting.register(wf)
    run.pause()
    assert len(statuses(alerting, told)) == 1
    run.resume()
    assert statuses(alerting, told) == 2 * [("order", "blocked")]


def test_it_is_told_once_of_a_clean_up_that_fails(alerting, told):
    charge = activity(name="charge", undo=lambda _: 1 / 0, retry=NEVER)(lambda: None)
    run = alerting.start(workflow(name="order")(lambda: [charge(), charge(), current().wait("x")]))
    run.wait()
    run.cancel()
    assert statuses(alerting, told) == [("order", "cancelled")]
    assert told[0].cleanup["undo:charge#2"].status == "failed"


def test_a_called_child_counts_only_where_its_parent_is_not_told(alerting, told):
    fails = workflow(name="fails")(lambda: Fail("no"))
    blocks = running("step", lambda: 1 / 0, BLOCK)

    @workflow
    def parent():
        with pytest.raises(RunFailed):
            fails()
        current().spawn(fails)
        current().sleep(1)
        current().call(blocks)

    alerting.register(blocks)
    alerting.start(parent)
    assert statuses(alerting, told) == [("fails", "failed"), ("order", "blocked")]


def test_it_is_not_started_for_its_own_runs_or_for_those_that_they_start():
    pager = activity(name="pager", retry=BLOCK)(lambda: 1 / 0)
    alert = Workflow("alert")
    alert.step(lambda ctx: [ctx.spawn(pager)], name="page")
    alert.step(lambda ctx: Fail("no"), name="fail", after=["page"])
    with SimulatedSystem(on_failure=alert) as system:
        system.start(workflow(name="order")(lambda: Fail("no")))
        system.advance(3600)
        assert [run.info().workflow for run in system.runs()] == ["pager", "alert", "order"]


def test_a_timeout_that_passes_with_no_host_running_is_told_to_the_next(
    open_system, directory, signals
):
    alert = activity(name="alert")(lambda info: signals.set("told", info.reason))
    order = workflow(name="order", timeout=2)(lambda: current().wait("never"))
    with open_system(order, on_failure=alert) as system:
        system.start(order, id="one").wait()
    with perdure.connect(directory) as client:
        reaches(client.run("one"), "failed")
    open_system(on_failure=alert)
    assert "WorkflowTimeout" in signals.wait("told")[0]


def test_it_starts_in_the_commit_of_the_failure(hosts, directory, signals):
    source = """
        import os, signal, sys
        from perdure import *
        from tests.support import Signals

        @activity
        def alert(info):
            Signals(folder).set("told", info.id)

        folder, order = sys.argv[2], workflow(name="order")(lambda: Fail("no"))
        with ActorSystem(sys.argv[1], on_failure=alert, workers=1) as system:
            if sys.argv[3] == "fail":
                system.start(order, id="one").wait()
                os.kill(os.getpid(), signal.SIGKILL)
            print([run.wait().status.value for run in system.runs(workflow=alert)])
    """
    hosts.start(source, directory, signals.folder, "fail").wait()
    assert hosts.run(source, directory, signals.folder, "look").strip() == "['completed']"
    assert set(signals.values("told")) == {"one"}


@pytest.mark.parametrize(
    ("handler", "message"),
    [(print, "of type Workflow"), (activity(name="alert")(lambda: None), r"must take \(info\)")],
)
def test_a_handler_that_could_not_be_started_is_refused_at_once(handler, message):
    with pytest.raises(TypeError, match=message):
        SimulatedSystem(on_failure=handler)
