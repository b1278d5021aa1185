from perdure import Workflow
from tests.support import eventually


def test_blocked_runs_are_logged_once_for_each_reason(system, caplog):
    wf = Workflow("typo")
    wf.step(print, executor="thread")
    assert {run.wait().status for run in system.start_many(wf, range(3))} == {"blocked"}
    eventually(lambda: caplog.messages)  # another thread writes it
    assert caplog.messages == [
        "a run of 'typo' is blocked: there is no executor 'thread'; add it to `executors`"
    ]
