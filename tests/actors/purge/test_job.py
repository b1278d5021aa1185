from datetime import UTC, datetime

from perdure import ErrorInfo
from perdure.actors.purge.job import Job
from perdure.storage.schema import purge_events as e
from tests.actors.tables import assert_has, table

ERROR, OTHER_ERROR = ErrorInfo("OSError", "the runner's"), ErrorInfo("OSError", "the release's")
ORDER = e.OrderRecord("acme", 7, "asked", "support", False, {"ticket": 1}, False)
QUEUED = e.PurgeQueued(0, ORDER, 1, True, True)
STARTED, CALLED = e.PurgeStarted(1), e.RunnerCalled(2)
SWEPT = [STARTED, CALLED, e.RunnerReturned(3), e.AccountErased(4, 1, 12), e.AccountSwept(5)]
ABORTED = [STARTED, e.PurgeAborted(2, ERROR)]


def at(seconds):
    return datetime.fromtimestamp(seconds, UTC)


def ended(release_error=None):
    return [e.HoldReleased(6), e.PurgeEnded(7, release_error)]


# fmt: off
JOBS = {
    "a new job is queued and holds the gate": ([], {"state": "queued", "holder": "purge/7"}),
    "a started job is running": ([STARTED], {"state": "running", "runner_calls": 0}),
    "each call of the runner counts": (
        [STARTED, CALLED, CALLED], {"runner_calls": 2, "runner_returned": False}),
    "but not one that the system cut short": (
        [STARTED, CALLED, e.RunnerInterrupted(3)], {"runner_calls": 0}),
    "the runner comes before the erasure": (SWEPT[:3], {"runner_returned": True, "erased": False}),
    "the erasure comes before the sweep": (SWEPT[:4], {"erased": True, "swept": False}),
    "a swept job has yet to release its hold": (SWEPT, {"swept": True, "hold_released": False}),
    "a job is running until it has ended": (
        [*SWEPT, e.HoldReleased(6)], {"state": "running", "hold_released": True}),
    "so is one that was aborted": (ABORTED, {"state": "running", "error": ERROR}),
}

REPORTS = {
    "a queued job shows its order": (
        [], {"job_id": 7, "account": "acme", "reason": "asked", "principal": "support",
             "details": {"ticket": 1}, "position": 3, "started_at": None, "gate_released": False}),
    "a finished job is done": (
        SWEPT + ended(),
        {"state": "done", "runs_erased": 12, "error": None, "gate_released": True,
         "queued_at": at(0), "started_at": at(1), "ended_at": at(7)}),
    "an aborted job fails and releases the gate": (
        ABORTED + ended(), {"state": "failed", "error": ERROR, "gate_released": True}),
    "a failed release does not fail the job": (
        SWEPT + ended(OTHER_ERROR),
        {"state": "done", "error": OTHER_ERROR, "gate_released": False}),
    "the abort's error comes before the release's": (
        ABORTED + ended(OTHER_ERROR), {"error": ERROR, "gate_released": False}),
}
# fmt: on


@table(JOBS)
def test_a_job_is_the_fold_of_its_log(log, expected):
    assert_has(Job.fold([QUEUED, *log]), expected)


@table(REPORTS)
def test_the_report(log, expected):
    assert_has(Job.fold([QUEUED, *log]).report(3), expected)
