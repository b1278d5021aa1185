"""Builds a `TaskResult`: of a task that was just enqueued, or from its run's history."""

import contextlib
import re
from collections.abc import Iterable, Mapping
from datetime import datetime
from typing import Any, TypeAlias

from msgspec import ValidationError

from perdure import Event
from perdure.django._api import TaskError, TaskResult, TaskResultStatus
from perdure.django._messages import AnyTask, Message, for_django

AnyResult: TypeAlias = "TaskResult[..., Any]"

# A stored error has only its class's bare name, so the full one travels as the error's last note.
CLASS_NOTE = "Exception class: "
_CLASS_NOTE_LINE = re.compile(rf"^(?:  \| )?{CLASS_NOTE}(\S+)\n", re.MULTILINE)


def new_result(id: str, declared: AnyTask, backend: str, message: Message) -> AnyResult:
    return TaskResult(
        task=message.applied_to(declared, backend),
        id=id,
        status=TaskResultStatus.READY,
        enqueued_at=for_django(message.enqueued_at),
        started_at=None,
        finished_at=None,
        last_attempted_at=None,
        args=message.args,
        kwargs=message.kwargs,
        backend=backend,
        errors=[],
        worker_ids=[],
    )


def change(result: AnyResult, **fields: object) -> None:
    """A result is frozen to its users. Backends change it in this way."""
    for name, value in fields.items():
        object.__setattr__(
            result, name, for_django(value) if isinstance(value, datetime) else value
        )


def begin_attempt(result: AnyResult, worker: str, at: datetime) -> None:
    result.worker_ids.append(worker)
    change(result, started_at=result.started_at or at, last_attempted_at=at)


def class_path(error: BaseException) -> str:
    return f"{type(error).__module__}.{type(error).__qualname__}"


def result_from(id: str, declared: AnyTask, backend: str, history: list[Event]) -> AnyResult:
    """All of it comes from one reading of the history, so its fields agree with each other."""
    start, message = history[0], Message()
    with contextlib.suppress(ValidationError):  # it was started by hand with other input
        message = Message.from_input(start.value and start.value.load())
    result = new_result(id, declared, backend, message)
    change(result, enqueued_at=message.enqueued_at or start.at)
    _follow_attempts(result, (event for event in history if event.step == declared.module_path))
    for event in history:
        if event.kind == "run_decided":
            _finish(result, event)
    return result


def _follow_attempts(result: AnyResult, events: Iterable[Event]) -> None:
    """An attempt that was suspended or lost goes on in its next execution."""
    is_open = False
    for event in events:
        worker = event.details.get("worker", "")
        if event.kind == "step_started":
            if not is_open:
                begin_attempt(result, worker, event.at)
            result.worker_ids[-1], is_open = worker, True
            change(result, status=TaskResultStatus.RUNNING)
        elif event.kind == "step_lost":
            change(result, status=TaskResultStatus.READY)
        elif event.kind in ("step_retrying", "step_exhausted", "step_failed"):
            result.errors.append(_error_from(event.details["error"]))
            change(result, status=TaskResultStatus.READY)
            is_open = False


def _finish(result: AnyResult, decided: Event) -> None:
    change(result, finished_at=decided.at, status=TaskResultStatus.FAILED)
    if decided.details["status"] == "completed":
        value = decided.value and decided.value.load()
        change(result, status=TaskResultStatus.SUCCESSFUL, _return_value=value)
    elif decided.details["status"] == "cancelled":
        text = f"RunCancelled: {decided.details.get('reason', '')}\n"
        result.errors.append(TaskError(exception_class_path="perdure.RunCancelled", traceback=text))


def _error_from(error: Mapping[str, str]) -> TaskError:
    text = error["traceback"] or f"{error['type']}: {error['message']}\n"
    if notes := list(_CLASS_NOTE_LINE.finditer(text)):  # an earlier one may be part of a message
        path, text = notes[-1][1], text[: notes[-1].start()] + text[notes[-1].end() :]
    else:  # the task did not raise it
        path = "builtins.TimeoutError" if error["type"] == "StepTimeout" else "perdure.RunFailed"
    return TaskError(exception_class_path=path, traceback=text)
