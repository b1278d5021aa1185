"""Starts a task's run if, and only if, the transaction that enqueued it commits.

A row is written in that transaction, and deleted only once its run is in the store. It holds the
run's id, so relaying it again after a crash either starts the run or finds it started.
"""

import contextlib
import logging
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from django.apps import apps
from django.db import connections
from django.db.models import QuerySet

from perdure import RunConflict, StorageError
from perdure.django._clients import client_of
from perdure.django._messages import Message
from perdure.django._workflows import TaskWorkflows

if TYPE_CHECKING:
    from perdure.django.models import OutboxRow

SWEEP_INTERVAL = 1.0
ROWS_PER_READ = 100

logger = logging.getLogger("perdure.django")


def warn_of_delay(id: str, error: Exception) -> None:
    logger.warning("task %s waits in the outbox: %r", id, error)


class Outbox:
    """The rows of one backend."""

    def __init__(self, workflows: TaskWorkflows) -> None:
        self._workflows, self.database = workflows, workflows.options.database

    def add(self, id: str, path: str, message: Message) -> "OutboxRow":
        backend = self._workflows.backend
        return self._table().create(run_id=id, backend=backend, task=path, message=message.dumps())

    def find(self, id: str) -> "OutboxRow | None":
        return self._table().filter(backend=self._workflows.backend, run_id=id).first()

    def rows(self) -> Iterator["OutboxRow"]:
        """Oldest first. Each is given once, even if it is not deleted."""
        rows, last = self._table().filter(backend=self._workflows.backend).order_by("pk"), 0
        while page := list(rows.filter(pk__gt=last)[:ROWS_PER_READ]):
            last = page[-1].pk
            yield from page

    def relay(self, row: "OutboxRow") -> None:
        client = client_of(self._workflows.options.store)
        with contextlib.suppress(RunConflict):  # an earlier deploy started it, under another name
            self._workflows.start(client, row.run_id, row.task, Message.loads(row.message))
        self._table().filter(run_id=row.run_id).delete()

    def relay_at_once(self, row: "OutboxRow") -> None:
        """This only saves time, so its failure is not the caller's.

        Django also calls a commit hook after a savepoint was rolled back by hand, after a COMMIT
        that PostgreSQL turned into a rollback, and in a `TestCase`, which commits nothing.
        """
        try:
            if not connections[self.database].in_atomic_block and self.find(row.run_id):
                self.relay(row)
        except Exception as error:
            warn_of_delay(row.run_id, error)

    def _table(self) -> "QuerySet[OutboxRow]":
        # This module is imported before models can be.
        model: type[OutboxRow] = apps.get_model("perdure", "OutboxRow")
        return model.objects.using(self.database)


class Sweeper:
    """A thread that relays the rows which a crash or an outage has left behind."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._stopping = threading.Event()
        self._logged: set[str] = set()
        self._thread = threading.Thread(target=self._run, name="perdure-outbox", daemon=True)
        self._thread.start()

    def stop(self, timeout: float) -> None:
        self._stopping.set()
        self._thread.join(timeout)

    def _run(self) -> None:
        while not self._stopping.wait(SWEEP_INTERVAL):
            try:
                problems = set(self._sweep())
            except Exception as error:
                problems = {f"cannot relay the outbox, and will keep trying: {error!r}"}
                connections.close_all()
            for problem in sorted(problems - self._logged):
                logger.error("%s", problem)
            self._logged = problems
        connections.close_all()

    def _sweep(self) -> Iterator[str]:
        """Yields why rows stay, such as a task that only newer code has. They hold up no other."""
        for row in self._outbox.rows():
            if self._stopping.is_set():
                break
            try:
                self._outbox.relay(row)
            except StorageError:  # each further row would wait as long, and fail too
                raise
            except Exception as error:
                yield f"tasks of {row.task} stay in the outbox: {error!r}"
        connections[self._outbox.database].queries_log.clear()
