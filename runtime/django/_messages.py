"""One enqueueing of a task, as it is stored: in an outbox row, and as its run's input."""

import copy
import json
import pkgutil
from datetime import UTC, datetime
from typing import Any, Self, TypeAlias

import msgspec
from django.conf import settings
from django.utils import timezone

from perdure import ValueTooLarge
from perdure.django._api import Task, normalize_json

AnyTask: TypeAlias = "Task[..., Any]"

# Characters of JSON. Its pickle is then within a run's limit, so no row is refused for its size.
LONGEST_MESSAGE = 2**24


class TaskNotFound(LookupError):
    """There is no task under a dotted path."""


class Message(msgspec.Struct, omit_defaults=True, forbid_unknown_fields=True):
    """Every field has a default, so that a schedule or `perdure start` can run a task too."""

    args: list[Any] = msgspec.field(default_factory=list)
    kwargs: dict[str, Any] = msgspec.field(default_factory=dict)
    queue_name: str | None = None
    priority: int | None = None
    run_after: datetime | None = None
    enqueued_at: datetime | None = None

    @classmethod
    def of(cls, task: AnyTask, args: object, kwargs: object) -> Self:
        positional, named = as_json([args, kwargs])
        run_after = task.run_after and task.run_after.astimezone(UTC)
        now = datetime.now(UTC)
        message = cls(positional, named, str(task.queue_name), int(task.priority), run_after, now)
        if (size := len(message.dumps())) > LONGEST_MESSAGE:
            raise ValueTooLarge(
                f"the task's arguments are {size:,} characters of JSON, over the limit of "
                f"{LONGEST_MESSAGE:,}; store the data, and pass its key"
            )
        return message

    @classmethod
    def from_input(cls, input: object) -> Self:
        return msgspec.convert({} if input is None else input, cls)

    @classmethod
    def loads(cls, text: str) -> Self:
        return cls.from_input(json.loads(text))

    def as_input(self) -> Any:
        """Plain data, so that the command line and the dashboard can show it."""
        return msgspec.to_builtins(self)

    def dumps(self) -> str:
        return json.dumps(self.as_input())

    def applied_to(self, declared: AnyTask, backend: str) -> AnyTask:
        """The task as it was enqueued. `using` would refuse a queue that has since been removed."""
        task = copy.copy(declared)
        changes = {
            "backend": backend,
            "queue_name": self.queue_name,
            "priority": self.priority,
            "run_after": for_django(self.run_after),
        }
        for name, value in changes.items():
            if value is not None:
                object.__setattr__(task, name, value)
        return task


def as_json(value: object) -> Any:
    """What is left of a value after a round trip through JSON, as the Tasks API specifies."""
    return json.loads(json.dumps(normalize_json(value)))


def for_django(moment: datetime | None) -> datetime | None:
    """Without `USE_TZ`, Django's times are naive and local."""
    if moment is None or settings.USE_TZ or timezone.is_naive(moment):
        return moment
    return timezone.make_naive(moment)


def find_task(path: str) -> AnyTask:
    """The task as it was declared. Raises `TaskNotFound`."""
    try:
        found = pkgutil.resolve_name(path) if "." in path else None
    except (ImportError, AttributeError, ValueError) as error:
        raise TaskNotFound(f"the task {path} cannot be imported ({error})") from error
    if not isinstance(found, Task):
        raise TaskNotFound(f"{path} is not a task; apply @task to it where it is defined")
    return found
