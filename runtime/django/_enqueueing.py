"""Ties a task's start to the caller's transaction: by the store's own inbox, or by the outbox."""

from dataclasses import dataclass
from functools import partial

from django.db import connections

from perdure import StorageError
from perdure.django._clients import client_of
from perdure.django._messages import Message
from perdure.django._outbox import Outbox, warn_of_delay
from perdure.django._workflows import TaskWorkflows


@dataclass(frozen=True)
class Enqueued:
    """A task that the store may not have yet."""

    id: str
    path: str
    message: Message

    def __call__(self) -> None:
        """As a commit hook it does nothing, but Django keeps it until a commit or a rollback."""


def submit(workflows: TaskWorkflows, task: Enqueued) -> None:
    connection, outbox = connections[workflows.options.database], Outbox(workflows)
    has_hooks = connection.in_atomic_block or connection.get_autocommit()  # or `on_commit` raises
    # A delay would count from when a system reads the inbox, which may be hours later.
    if has_hooks and not workflows.options.is_directory and task.message.run_after is None:
        try:
            client = client_of(workflows.options.store)
            workflows.start(client, task.id, task.path, task.message, within=connection)
        except ValueError:  # another database, or a role that may not write to the store
            pass
        except StorageError as error:
            warn_of_delay(task.id, error)
            has_hooks = False  # a relay would hold up the caller as long again
        else:
            connection.on_commit(task)
            return
    row = outbox.add(task.id, task.path, task.message)
    if has_hooks:
        connection.on_commit(partial(outbox.relay_at_once, row))


def on_its_way(workflows: TaskWorkflows, id: str) -> Enqueued | None:
    """The task, if it is in this thread's open transaction or in the outbox."""
    for _, hook, *_ in connections[workflows.options.database].run_on_commit:
        if isinstance(hook, Enqueued) and hook.id == id:
            return hook
    row = Outbox(workflows).find(id)
    return None if row is None else Enqueued(id, row.task, Message.loads(row.message))
