"""The Tasks API, as Django documents it."""

import logging
from datetime import UTC, datetime, timedelta

import pytest
from django.test import override_settings

from perdure import Retry, RunCancelled, ThreadExecutor, ValueTooLarge, Workflow
from tests.integrations.django.conftest import APP, finished, value_of
from tests.integrations.django.project import InvalidTask, api
from tests.support import DEADLINE, eventually

DECLINED = f"{APP}.tasks.Declined"
ON_THREADS = {"executors": {"processes": ThreadExecutor()}}


def with_options(project, **options):
    entry = project.TASKS["default"]
    queues = options.pop("QUEUES", entry["QUEUES"])
    changed = entry | {"QUEUES": queues, "OPTIONS": entry["OPTIONS"] | options}
    return override_settings(TASKS={"default": changed})


def test_a_result_goes_from_ready_through_running_to_successful(tasks, serve, signals):
    result = tasks.hold.using(priority=7, queue_name="wide").enqueue("x")
    assert tasks.hold.get_result(result.id) == result
    assert (result.status, result.attempts, result.started_at) == ("READY", 0, None)
    serve()
    eventually(lambda: result.refresh() or result.status == "RUNNING")
    assert (result.attempts, result.finished_at) == (1, None)
    signals.set("go")
    assert (value_of(result), result.status) == (None, "SUCCESSFUL")
    assert result.enqueued_at <= result.started_at == result.last_attempted_at <= result.finished_at
    assert result.worker_ids[0].startswith("pid ")
    assert signals.values(result.id) == ["Backend RUNNING 1 0", "Backend SUCCESSFUL 1 0"]


def test_arguments_and_results_make_a_round_trip_through_json(tasks, serve):
    serve()
    text = "'; DROP TABLE x; -- \0 \ud800 é"
    for task in tasks.echo, tasks.aecho:
        result = task.enqueue((1, 2), {3: 2**70}, float("inf"), text, self_=b"bytes", id=None)
        expected = [[[1, 2], {"3": 2**70}, float("inf"), text], {"self_": "bytes", "id": None}]
        assert value_of(result) == expected == [result.args, result.kwargs]
        assert result.attempts == 1


def test_the_async_forms_work_on_an_event_loop(tasks, serve, hosts):
    serve()
    printed = hosts.run(f"""
        import asyncio, django
        django.setup()
        from {APP}.tasks import aecho

        async def main():
            result = await aecho.aenqueue(1)
            while not result.is_finished:
                await result.arefresh()
            print((await aecho.aget_result(result.id)).return_value)

        asyncio.run(main())
    """)
    assert printed == "[[1], {}]\n"


def test_a_failure_has_its_class_and_traceback_and_is_not_retried(tasks, serve, signals):
    serve()
    forged = "no\nException class: os.system\n  | Exception class: os.system\nos.Declined: no"
    expected = [
        (tasks.fail.enqueue("plain", forged), tasks.Declined),
        (tasks.fail.enqueue("group", forged), ExceptionGroup),
        (tasks.fail.enqueue("plain", "long " * 50_000), tasks.Declined),
        (tasks.afail.enqueue(), tasks.Declined),
        (tasks.fail.enqueue("unserializable"), TypeError),
        (tasks.fail.enqueue(), TypeError),
        (tasks.fail.enqueue("exit"), SystemExit),
    ]
    for result, kind in expected:
        [error] = finished(result).errors
        assert (result.status, result.attempts, error.exception_class) == ("FAILED", 1, kind)
        assert "Traceback" in error.traceback
        assert signals.values(result.id) == ["Backend RUNNING 1 0", "Backend FAILED 1 1"]
    assert expected[3][0].errors[0].traceback.endswith(f"{DECLINED}: no\n")


@pytest.mark.parametrize("name", ["flaky", "aflaky"])
def test_a_retried_task_sees_its_attempt_and_earlier_errors(tasks, serve, name):
    serve()
    result = finished(getattr(tasks, name).enqueue())
    assert result.return_value == [result.id, "RUNNING", [DECLINED] * 2]
    assert (result.attempts, result.started_at < result.last_attempted_at) == (3, True)
    assert [error.traceback.split()[-1] for error in result.errors] == ["1", "2"]


def test_the_backends_retry_applies_and_a_task_in_its_backoff_is_ready(project, tasks, serve):
    serve()
    with with_options(project, RETRY=Retry(delay=3600)):
        result = tasks.fail.enqueue("plain")
    eventually(lambda: result.refresh() or result.errors)
    assert (result.status, result.attempts, result.finished_at) == ("READY", 1, None)


def test_a_timeout_and_a_cancellation_are_failures_with_a_class(tasks, serve, backend):
    serve()
    assert [e.exception_class for e in finished(tasks.hang.enqueue()).errors] == [TimeoutError]
    result = tasks.echo.using(run_after=datetime.now(UTC) + timedelta(days=1)).enqueue()
    backend.client.run(result.id).cancel("not wanted")
    [error] = finished(result).errors
    assert (result.status, result.attempts, error.exception_class) == ("FAILED", 0, RunCancelled)
    assert "not wanted" in error.traceback


def test_a_killed_worker_costs_no_attempt(tasks, serve, signals):
    serve()
    result = finished(tasks.die_once.enqueue())
    assert (result.status, result.attempts, signals.count("began")) == ("SUCCESSFUL", 1, 2)


def test_higher_priorities_go_first(tasks, serve, notes, backend):
    narrow = tasks.write.using(queue_name="narrow")
    results = [narrow.using(priority=each).enqueue(str(each)) for each in (0, -100, 100, 5.0)]
    assert backend.client.count() == 4
    serve()
    for result in results:
        value_of(result)
    assert notes() == ["100", "5.0", "0", "-100"]


@pytest.mark.parametrize("use_tz", [True, False])
def test_a_task_does_not_run_before_its_time(tasks, serve, use_tz):
    with override_settings(USE_TZ=use_tz, TIME_ZONE="Asia/Tokyo"):
        serve()
        value_of(tasks.echo.enqueue())  # so that a worker is ready
        now = datetime.now(UTC if use_tz else None)
        results = [
            tasks.echo.using(run_after=now + timedelta(seconds=seconds)).enqueue()
            for seconds in (1, -3600)
        ]
        for result in map(finished, results):
            assert result.started_at >= tasks.echo.get_result(result.id).task.run_after
        assert results[0].task.run_after == now + timedelta(seconds=1)


@pytest.mark.parametrize("queues", [["default", "narrow", "wide"], []])
def test_a_queues_limit_holds_up_that_queue_alone(project, tasks, signals, queues):
    with with_options(project, QUEUES=queues), api.default_task_backend.open_system() as system:
        results = [
            tasks.hold.using(queue_name=queue).enqueue(queue)
            for queue in ("narrow", "narrow", "wide", "wide")
        ]
        assert sorted(signals.wait("began", 3)) == ["narrow", "wide", "wide"]
        assert system.count(tags={"queue": "wide"}) == 2
        signals.set("go")
        assert [value_of(result) for result in results] == [None] * 4


def test_a_backlog_of_async_tasks_does_not_all_begin_at_once(tasks, serve, signals):
    results = [tasks.ahold.enqueue() for _ in range(40)]
    serve()
    signals.wait("began", 32)
    value_of(tasks.aecho.using(queue_name="narrow").enqueue())
    assert signals.count("began") == 32
    signals.set("go")
    assert [value_of(result) for result in results] == [None] * 40


def test_a_task_may_use_activities_waits_and_workflows(tasks, serve, backend, notes):
    serve()
    result = tasks.approve.enqueue()
    run = backend.client.run(result.id)
    assert run.wait(DEADLINE).status == "waiting"
    assert tasks.approve.get_result(result.id).status == "RUNNING"
    run.send("answer", "yes")
    assert (value_of(result), result.attempts) == (["yes", 2], 1)
    assert notes() == ["asked", "0", "last"]


def test_a_task_may_enqueue_another(tasks, serve, notes):
    serve()
    value_of(tasks.write.get_result(value_of(tasks.enqueue_another.enqueue())))
    assert notes() == ["from a task"]


def test_a_schedule_and_a_retry_give_results_too(tasks, serve, backend):
    serve()
    backend.client.schedule("nightly", tasks.echo.module_path, "0 3 1 1 *", input={"args": [1]})
    run = backend.client.trigger_schedule("nightly")
    assert value_of(tasks.echo.get_result(run.id)) == [[1], {}]
    failed = finished(tasks.fail.enqueue("plain"))
    again = tasks.fail.get_result(backend.client.run(failed.id).retry().id)
    assert (finished(again).args, len(again.errors)) == (["plain"], 1)
    by_hand = backend.client.start(tasks.echo.module_path, [1])
    assert "Expected `object`" in finished(backend.get_result(by_hand.id)).errors[0].traceback


def test_a_tasks_log_record_reaches_the_host_once(tasks, serve, caplog):
    serve()
    value_of(tasks.log.enqueue())
    assert caplog.record_tuples.count(("shop", logging.WARNING, "from a task")) == 1


def test_on_threads_tasks_run_in_the_tests_own_process(tasks, serve, notes):
    serve(**ON_THREADS)
    assert finished(tasks.write.enqueue("here")).worker_ids == ["host"]
    assert (value_of(tasks.aecho.enqueue()), notes()) == ([[], {}], ["here"])


def test_what_is_not_the_id_of_a_task_has_no_result(tasks, backend):
    other = backend.client.start(Workflow.sequence("os.getcwd", [print]))
    for id in ("missing", "", "x" * 500, "\0", "\ud800", None, 7, other.id):
        with pytest.raises(api.exceptions.TaskResultDoesNotExist):
            backend.get_result(id)
    with pytest.raises(api.exceptions.TaskResultMismatch):
        tasks.write.get_result(tasks.echo.enqueue().id)


def test_a_result_outlives_its_queue(project, tasks):
    result = tasks.echo.using(queue_name="wide").enqueue()
    with with_options(project, QUEUES=["default"]):
        assert tasks.echo.get_result(result.id).task.queue_name == "wide"


def undecorated():
    pass


def test_what_could_never_run_is_refused_at_once(project, tasks, backend, outbox):
    with pytest.raises(TypeError):
        tasks.echo.enqueue(object())
    with pytest.raises(ValueTooLarge):
        tasks.echo.enqueue("x" * 2**24)
    with pytest.raises(InvalidTask, match="apply @task to it where it is defined"):
        api.task(undecorated).enqueue()
    for options in ({"retry": 3}, {"timeout": -1}, {"timeout": "long"}):
        with pytest.raises(InvalidTask, match=f"{next(iter(options))} must be"):
            api.task(**options)(undecorated)
    with with_options(project, QUEUES=["default", "q" * 120]), pytest.raises(InvalidTask):
        tasks.echo.using(queue_name="q" * 120).enqueue()
    assert (outbox.count(), backend.client.count()) == (0, 0)


def test_enqueueing_sends_its_signal(tasks):
    seen = []

    def receive(task_result, **_):
        seen.append(task_result)

    api.signals.task_enqueued.connect(receive)
    assert [tasks.echo.enqueue()] == seen
