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


def test_a_url_of_another_database_is_said_to_be_a_path(open_system, caplog, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    open_system(path="mysql://app:secret@db/shop")
    assert caplog.messages == [
        "the store's mysql:// URL is taken for a directory's path; only postgresql:// is a database"
    ]
