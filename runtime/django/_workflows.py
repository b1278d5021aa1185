"""Each task is a workflow of one step, which is named after the task's dotted path.

A step's queue is part of its code, but Django chooses the queue at each enqueue. So a task has
one more workflow for each queue other than its own, named `path@queue`.
"""

import inspect
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any

from perdure import Client, Queue, Retry, Workflow
from perdure.django._messages import AnyTask, Message, find_task
from perdure.django._options import Options
from perdure.django._steps import AsyncStep, PlainStep

ANY_QUEUE = "*"  # stands for those that no setting names, which an empty `QUEUES` allows
LONGEST_NAME = 128  # bytes
# Each may hold a database connection, and a backlog would otherwise start all of them at once.
ASYNC_TASKS = Queue("django.tasks.async", concurrency=32)


@dataclass(frozen=True)
class TaskWorkflows:
    """The workflows of one backend's tasks."""

    backend: str
    options: Options
    queues: Collection[str]

    def all_of(self, task: AnyTask) -> Iterator[Workflow[Any, Any]]:
        """With several queues its own has both names, since a deploy may have just made it that."""
        yield self._workflow(task, task.module_path, task.queue_name)
        queues = self._named_queues() | {*(self.queues or [ANY_QUEUE])}
        for queue in queues if queues != {task.queue_name} else ():
            if len((name := f"{task.module_path}@{queue}").encode()) <= LONGEST_NAME:
                yield self._workflow(task, name, queue)

    def name_of(self, task: AnyTask, queue: str) -> str:
        if queue == task.queue_name:
            return task.module_path
        return f"{task.module_path}@{queue if queue in self._named_queues() else ANY_QUEUE}"

    def start(self, client: Client, id: str, path: str, message: Message, **options: Any) -> None:
        task = find_task(path)
        queue = message.queue_name or task.queue_name
        delay = message.run_after and max(message.run_after - datetime.now(UTC), timedelta())
        client.start(
            self._workflow(task, self.name_of(task, queue), queue),
            message.as_input(),
            id=id,
            priority=message.priority or 0,
            delay=delay or None,
            tags={"queue": queue},
            **options,
        )

    def _named_queues(self) -> set[str]:
        return {*self.queues, *(limit.name for limit in self.options.limits)}

    def _workflow(self, task: AnyTask, name: str, queue: str) -> Workflow[Any, Any]:
        return _build(
            self.backend,
            name,
            getattr(task, "retry", None) or self.options.retry,
            getattr(task, "timeout", None) or self.options.timeout,
            next((limit for limit in self.options.limits if limit.name == queue), None),
        )


def path_in(name: str) -> str:
    """The dotted path of the task that a workflow's name stands for."""
    return name.partition("@")[0]


@cache  # a client registers a workflow again whenever it is another object
def _build(
    backend: str, name: str, retry: Retry, timeout: float | timedelta | None, limit: Queue | None
) -> Workflow[Any, Any]:
    path = path_in(name)
    step: AsyncStep | PlainStep
    if inspect.iscoroutinefunction(find_task(path).func):
        step, limit = AsyncStep(backend, path), limit or ASYNC_TASKS
    else:
        step = PlainStep(backend, path)
    workflow: Workflow[Any, Any] = Workflow(name)
    workflow.step(step, name=path, retry=retry, timeout=timeout, queue=limit)
    return workflow
