"""Django on PostgreSQL, with the store in a directory."""

import pytest
from django.db import connection

from tests.integrations.django import conftest, test_connections, test_transactions
from tests.integrations.django.conftest import value_of
from tests.support import eventually

backend, database_options, notes = conftest.backend, conftest.database_options, conftest.notes
outbox, project, serve, tasks = conftest.outbox, conftest.project, conftest.serve, conftest.tasks


@pytest.fixture
def place():
    return "postgres and a directory"


test_commits = test_transactions.test_only_what_commits_is_run
test_cursors = test_connections.test_an_activity_leaves_its_callers_cursor_and_transaction_alone


@pytest.mark.parametrize("database_options", [{"CONN_MAX_AGE": 600, "CONN_HEALTH_CHECKS": True}])
def test_a_persistent_connection_is_reused_until_it_breaks(tasks, serve, postgres):
    serve(workers=1)
    first = value_of(tasks.backend_pid.enqueue())
    assert value_of(tasks.backend_pid.enqueue()) == first
    postgres.admin("SELECT pg_terminate_backend(%s, 10000)", [first])
    assert value_of(tasks.backend_pid.enqueue()) != first


def test_the_relay_outlasts_its_connection(tasks, serve, outbox, postgres):
    serve()
    for id in "before", "after":
        outbox.create(run_id=id, backend="default", task=tasks.echo.module_path, message="{}")
        eventually(lambda: outbox.count() == 0)
        connection.close()
        postgres.restart()
        value_of(tasks.echo.get_result(id))
