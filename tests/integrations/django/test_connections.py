"""Database connections are refreshed around every step and activity."""

import contextlib

from tests.integrations.django.conftest import APP, value_of
from tests.integrations.django.project import signals as shared_signals
from tests.support import DEADLINE


def test_each_activity_of_a_workflow_begins_and_ends_with_none_open(tasks, serve):
    system = serve(workers=1)
    assert system.start(tasks.workflows.survey, 10).result(timeout=DEADLINE) == [0] * 11
    value_of(tasks.write.enqueue("x"))
    assert value_of(tasks.connections_left.enqueue()) == 12


def test_async_tasks_have_a_thread_and_a_connection_each_which_is_closed(tasks, serve):
    serve(workers=1)
    for result in [tasks.awrite_beside_another.enqueue() for _ in range(2)]:
        value_of(result)
    assert value_of(tasks.connections_left.enqueue()) == 2


def test_async_activities_have_theirs_too_even_in_a_parked_function(tasks, serve):
    serve(workers=1).start(tasks.workflows.asurvey, 10).result(timeout=DEADLINE)
    assert value_of(tasks.connections_left.enqueue()) == 12


def test_an_activity_leaves_its_callers_cursor_and_transaction_alone(tasks, serve, notes):
    serve()
    tasks.Note.objects.bulk_create(tasks.Note(text="seed") for _ in range(3))
    value_of(tasks.call_activities_while_reading.enqueue())
    value_of(tasks.call_an_activity_in_a_transaction.enqueue())
    assert notes()[3:] == ["copy of 1", "copy of 2", "copy of 3"]


def worker_init():
    from tests.integrations.django.project.models import Note

    shared_signals().set("log", f"began with {Note.objects.count()} notes")


@contextlib.contextmanager
def around_step(ctx):
    yield
    shared_signals().set("log", ctx.step.removeprefix(APP))


def test_the_projects_own_hooks_run_too(tasks, serve, signals):
    serve(workers=1, worker_init=f"{__name__}.worker_init", around_step=around_step)
    value_of(tasks.echo.enqueue())
    value_of(tasks.aecho.enqueue())
    assert signals.values("log") == ["began with 0 notes", ".tasks.echo", ".tasks.aecho"]
