"""The backend for Django's Tasks API."""

import contextlib
import os
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any

from django.core.checks import CheckMessage
from django.core.exceptions import ImproperlyConfigured

from perdure import Retry, RunNotFound
from perdure.django._api import (
    BaseTaskBackend,
    InvalidTask,
    Task,
    TaskResultDoesNotExist,
    signals,
)
from perdure.django._checks import check_options, check_settings
from perdure.django._clients import client_of
from perdure.django._enqueueing import Enqueued, on_its_way, submit
from perdure.django._messages import AnyTask, Message, TaskNotFound, find_task
from perdure.django._options import Options, retry_problem, timeout_problem
from perdure.django._results import AnyResult, new_result, result_from
from perdure.django._workflows import LONGEST_NAME, TaskWorkflows, path_in

if TYPE_CHECKING:
    from perdure import ActorSystem, Client


@dataclass(frozen=True, slots=True, kw_only=True)
class PerdureTask(Task):  # type: ignore[type-arg]
    """A task with the further options of `@task`. None stands for the backend's."""

    retry: Retry | None = None
    timeout: float | timedelta | None = None


class Backend(BaseTaskBackend):
    """Runs tasks durably. A task is enqueued if, and only if, the caller's transaction commits.

    Its option `STORE` is a directory, a PostgreSQL URL or a `PostgresStore`.
    `manage.py perdure serve` runs the tasks.
    """

    __module__ = "perdure.django"

    task_class = PerdureTask
    supports_async_task = True
    supports_defer = True
    supports_get_result = True
    supports_priority = True

    def __init__(self, alias: str, params: dict[str, Any]) -> None:
        """This accepts any settings, so that the system checks can report on them."""
        super().__init__(alias, params)
        self._params = params

    @property
    def client(self) -> "Client":
        """The process's one client of the store. A result's id is its run's. Do not close it."""
        return client_of(self._options.store)

    def open_system(self, workflows: Iterable[Any] = (), **options: Any) -> "ActorSystem":
        """Open a system that runs the project's tasks, its `WORKFLOWS` and these workflows.

        `options` are those of `ActorSystem`, and go over the option `SYSTEM`.
        """
        return self._open_system(self._options.store, workflows, **options)

    def validate_task(self, task: AnyTask) -> None:
        super().validate_task(task)
        retry = getattr(task, "retry", None)
        if retry is not None and (problem := retry_problem(retry)):
            raise InvalidTask(f"retry {problem}.")
        if problem := timeout_problem(getattr(task, "timeout", None)):
            raise InvalidTask(f"timeout {problem}.")
        _check_name("queue_name", task.queue_name)
        _check_name("The task's dotted path", task.module_path)

    def enqueue(self, task: AnyTask, args: Iterable[Any], kwargs: Mapping[str, Any]) -> Any:
        self.validate_task(task)
        declared, message = self._declared(task), Message.of(task, args, kwargs)
        result = new_result(_new_id(), declared, self.alias, message)
        submit(self._workflows, Enqueued(result.id, declared.module_path, message))
        signals.task_enqueued.send(type(self), task_result=result)
        return result

    def get_result(self, result_id: str) -> AnyResult:
        try:
            _check_name("id", result_id)
            # It may move from the outbox to the store between the first two looks.
            for look in (self._in_store, self._on_its_way, self._in_store):
                if result := look(result_id):
                    return result
        except (InvalidTask, TaskNotFound) as error:
            raise TaskResultDoesNotExist(f"{result_id!r}: {error}") from error
        raise TaskResultDoesNotExist(result_id)

    def check(self, **kwargs: Any) -> list[CheckMessage]:
        errors = list(check_settings(self.alias, self._params))
        return errors or list(check_options(self.alias, self._options, self.queues))

    @cached_property
    def _options(self) -> Options:
        for error in check_settings(self.alias, self._params):
            raise ImproperlyConfigured(f"{error.obj}: {error.msg}")
        return Options(**{name.lower(): value for name, value in self.options.items()})

    @cached_property
    def _workflows(self) -> TaskWorkflows:
        return TaskWorkflows(self.alias, self._options, self.queues)

    def _open_system(self, store: Any, workflows: Iterable[Any], **options: Any) -> "ActorSystem":
        from perdure.django._host import ProjectSystem  # which a worker does without

        return ProjectSystem(store, self._workflows, workflows, **options)

    def _declared(self, task: AnyTask) -> AnyTask:
        """Whatever would keep its run from starting is refused now, while the caller can see it."""
        try:
            declared = find_task(task.module_path)
        except TaskNotFound as error:
            raise InvalidTask(f"A worker could not find the task: {error}.") from error
        _check_name("The task's path and queue", self._workflows.name_of(declared, task.queue_name))
        return declared

    def _in_store(self, id: str) -> "AnyResult | None":
        with contextlib.suppress(RunNotFound):
            run = self.client.run(id)
            task = find_task(path_in(run.info(steps=False).workflow))
            return result_from(id, task, self.alias, run.history())
        return None

    def _on_its_way(self, id: str) -> "AnyResult | None":
        if (task := on_its_way(self._workflows, id)) is None:
            return None
        return new_result(id, find_task(task.path), self.alias, task.message)


def _new_id() -> str:
    """It sorts by time, which keeps the indexes compact, and cannot be guessed."""
    return f"{time.time_ns() // 1000:014x}{os.urandom(16).hex()}"


def _check_name(what: str, name: object) -> None:
    is_text = isinstance(name, str) and name.isprintable()
    if not (is_text and 0 < len(str(name).encode()) <= LONGEST_NAME):
        raise InvalidTask(f"{what} must be 1 to {LONGEST_NAME} bytes of text, not {name!r}.")
