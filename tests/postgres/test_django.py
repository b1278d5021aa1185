"""Django on PostgreSQL. Unless a test says otherwise, the store is in the project's database."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import pytest
from django.core.management import call_command
from django.db import connection, transaction
from django.test.utils import CaptureQueriesContext

from perdure import PostgresStore
from tests.integrations.django import (
    conftest,
    test_command,
    test_connections,
    test_example,
    test_tasks,
    test_transactions,
)
from tests.integrations.django.conftest import value_of
from tests.integrations.django.project import api
from tests.integrations.django.test_tasks import with_options
from tests.postgres.servers import database_of
from tests.support import eventually

backend, database_options, notes = conftest.backend, conftest.database_options, conftest.notes
outbox, project, serve, tasks = conftest.outbox, conftest.project, conftest.serve, conftest.tasks
manage, shop = test_command.manage, test_example.shop

with_a_directory = pytest.mark.parametrize("place", ["postgres and a directory"])


@pytest.fixture
def place():
    return "one postgres database"


# These are the same on every store.
test_statuses = test_tasks.test_a_result_goes_from_ready_through_running_to_successful
test_values = test_tasks.test_arguments_and_results_make_a_round_trip_through_json
test_async_forms = test_tasks.test_the_async_forms_work_on_an_event_loop
test_retries = test_tasks.test_a_retried_task_sees_its_attempt_and_earlier_errors
test_priorities = test_tasks.test_higher_priorities_go_first
test_run_after = test_tasks.test_a_task_does_not_run_before_its_time
test_durable_calls = test_tasks.test_a_task_may_use_activities_waits_and_workflows
test_nesting = test_tasks.test_a_task_may_enqueue_another
test_bad_ids = test_tasks.test_what_is_not_the_id_of_a_task_has_no_result
test_by_hand = test_transactions.test_it_follows_a_transaction_that_is_managed_by_hand
test_kills = test_transactions.test_a_kill_at_any_point_neither_loses_nor_repeats_a_task
test_cursors = test_connections.test_an_activity_leaves_its_callers_cursor_and_transaction_alone
test_serving = test_command.test_serve_runs_the_projects_tasks_and_a_target_until_sigterm
test_checking = test_command.test_check_finds_a_task_that_is_gone_and_runs_nothing
test_shop = test_example.test_every_committed_order_is_fulfilled_once_though_every_process_is_killed


@pytest.mark.parametrize(
    ("place", "has_outbox"),
    [
        ("one postgres database", False),
        ("two postgres databases", True),
        ("postgres and a directory", True),
        ("sqlite and postgres", True),
    ],
)
def test_only_a_store_elsewhere_needs_the_outbox(tasks, serve, backend, notes, outbox, has_outbox):
    with CaptureQueriesContext(connection) as queries:
        test_transactions.test_only_what_commits_is_run(tasks, serve, backend, notes, outbox)
    assert any('INSERT INTO "perdure_outbox"' in each["sql"] for each in queries) == has_outbox


def test_a_result_shows_in_its_own_transaction_alone_until_the_commit(tasks, backend):
    with ThreadPoolExecutor(1) as other, transaction.atomic():
        result = tasks.echo.using(priority=3).enqueue(1)
        assert tasks.echo.get_result(result.id) == result
        unseen = other.submit(tasks.echo.get_result, result.id).exception()
        assert isinstance(unseen, api.exceptions.TaskResultDoesNotExist)
        assert other.submit(lambda: tasks.echo.get_backend().client).result() is backend.client
        other.submit(lambda: connection.close())
        with transaction.atomic():
            dropped = tasks.echo.enqueue()
            transaction.set_rollback(True)
        with pytest.raises(api.exceptions.TaskResultDoesNotExist):
            dropped.refresh()
    assert tasks.echo.get_result(result.id) == result


def test_a_late_commit_does_not_put_off_a_tasks_time(tasks, backend):
    with transaction.atomic():
        due = datetime.now(UTC) + timedelta(seconds=1)
        result = tasks.echo.using(run_after=due).enqueue()
        eventually(lambda: time.time() > due.timestamp())
    assert backend.client.run(result.id).status == "running"


def test_a_transaction_older_than_the_store_loses_no_task(tasks, serve, notes):
    with transaction.atomic(), connection.cursor() as cursor:
        cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
        tasks.Note.objects.create(text="first")
        result = tasks.write.enqueue("second")
    serve()
    value_of(result)
    assert notes() == ["first", "second"]


def test_a_store_may_have_a_schema_of_its_own(project, tasks, postgres_url, outbox, capsys):
    with with_options(project, STORE=PostgresStore(postgres_url, "jobs")):
        with tasks.echo.get_backend().client, transaction.atomic():
            tasks.echo.enqueue()
            assert outbox.count() == 0
        call_command("perdure", "count", "--json")
    assert json.loads(capsys.readouterr().out) == {"count": 1}
    assert connection.cursor().execute("SELECT to_regnamespace('perdure')").fetchone() == (None,)


@pytest.mark.parametrize("place", ["two postgres databases"])
def test_a_store_that_is_down_fails_no_request(project, tasks, serve, postgres, outbox, caplog):
    database = database_of(project.GIVEN["store"])
    postgres.admin(f'ALTER DATABASE "{database}" ALLOW_CONNECTIONS false')
    with transaction.atomic():
        result = tasks.echo.enqueue(1)
    assert outbox.count() == 1 and caplog.text.count("waits in the outbox") == 1
    postgres.admin(f'ALTER DATABASE "{database}" ALLOW_CONNECTIONS true')
    serve()
    assert value_of(result) == [[1], {}]


@with_a_directory
@pytest.mark.parametrize("database_options", [{"CONN_MAX_AGE": 600, "CONN_HEALTH_CHECKS": True}])
def test_a_persistent_connection_is_reused_until_it_breaks(tasks, serve, postgres):
    serve(workers=1)
    first = value_of(tasks.backend_pid.enqueue())
    assert value_of(tasks.backend_pid.enqueue()) == first
    postgres.admin("SELECT pg_terminate_backend(%s, 10000)", [first])
    assert value_of(tasks.backend_pid.enqueue()) != first


@with_a_directory
def test_the_relay_outlasts_its_connection(tasks, serve, outbox, postgres):
    serve()
    for id in "before", "after":
        outbox.create(run_id=id, backend="default", task=tasks.echo.module_path, message="{}")
        eventually(lambda: outbox.count() == 0)
        connection.close()
        postgres.restart()
        value_of(tasks.echo.get_result(id))
