"""A task is enqueued if, and only if, its transaction commits."""

import logging

import pytest
from django.db import connection, transaction
from django.test import TestCase

from tests.integrations.django.conftest import APP, value_of
from tests.integrations.django.project import api
from tests.support import eventually

# Enqueues a task, and is killed at one point of what follows.
KILLED = f"""
    import os, sys, django
    django.setup()
    from django.db import transaction
    from django.db.models import QuerySet
    from {APP}.tasks import write

    def die(*_):
        os.kill(os.getpid(), 9)

    with transaction.atomic():
        if sys.argv[1] == "after the commit":
            transaction.on_commit(die)
        print(write.enqueue(sys.argv[1]).id, flush=True)
        if sys.argv[1] == "before the commit":
            die()
        QuerySet.delete = die
    die()
"""


def test_only_what_commits_is_run(tasks, serve, backend, notes, outbox):
    serve()
    with transaction.atomic():
        kept = tasks.write.enqueue("kept")
        with transaction.atomic():
            dropped = tasks.write.enqueue("dropped with its savepoint")
            transaction.set_rollback(True)
        assert tasks.write.get_result(kept.id).status == "READY"
        assert backend.client.count() == 0
    with transaction.atomic():
        undone = tasks.write.enqueue("rolled back")
        transaction.set_rollback(True)
    assert (backend.client.count(), outbox.count()) == (1, 0)
    value_of(kept)
    assert notes() == ["kept"]
    for result in dropped, undone:
        with pytest.raises(api.exceptions.TaskResultDoesNotExist):
            result.refresh()


def test_a_commit_hook_that_is_called_without_a_commit_starts_nothing(tasks, backend, outbox):
    with transaction.atomic():
        savepoint = transaction.savepoint()
        tasks.write.enqueue("rolled back by hand")
        transaction.savepoint_rollback(savepoint)
    with transaction.atomic():
        with TestCase.captureOnCommitCallbacks(execute=True):
            tasks.write.enqueue("in a test")
        transaction.set_rollback(True)
    assert (backend.client.count(), outbox.count()) == (0, 0)


def test_it_follows_a_transaction_that_is_managed_by_hand(tasks, serve, notes, backend):
    serve()
    connection.set_autocommit(False)
    tasks.write.enqueue("rolled back")
    connection.rollback()
    result = tasks.write.enqueue("committed")
    connection.commit()
    connection.set_autocommit(True)
    value_of(result)
    assert (notes(), eventually(backend.client.count)) == (["committed"], 1)


def test_a_kill_at_any_point_neither_loses_nor_repeats_a_task(tasks, serve, hosts, notes, outbox):
    results = []
    for moment in "before the commit", "after the commit", "after the start":
        process = hosts.start(KILLED, moment)
        id = process.communicate()[0].strip()
        assert process.returncode == -9
        if moment != "before the commit":
            results.append(tasks.write.get_result(id))
    assert [result.status for result in results] == ["READY"] * 2
    system = serve()
    for result in results:
        value_of(result)
    eventually(lambda: outbox.count() == 0)
    assert (sorted(notes()), system.count()) == (["after the commit", "after the start"], 2)


def test_a_store_that_cannot_be_reached_fails_no_request(
    tasks, serve, directory, notes, outbox, caplog
):
    directory.write_text("in the way")
    result = tasks.write.enqueue("later")
    assert outbox.count() == 1 and "waits in the outbox" in caplog.text
    directory.unlink()
    serve()
    value_of(result)
    assert notes() == ["later"]


def test_a_row_that_cannot_be_relayed_stays_and_holds_up_no_other(tasks, serve, outbox, caplog):
    def add(id, task):
        return outbox.model(run_id=id, backend="default", task=task, message="{}")

    outbox.bulk_create(add(f"new-{n}", "shop.tasks.of_newer_code") for n in range(150))
    serve()
    for id in "first", "second":  # so that there are two sweeps
        add(id, tasks.echo.module_path).save()
        value_of(tasks.echo.get_result(id))
    eventually(lambda: outbox.count() == 150)
    [error] = [text for _, level, text in caplog.record_tuples if level == logging.ERROR]
    assert "shop.tasks.of_newer_code stay in the outbox" in error
