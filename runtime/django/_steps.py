"""The step that runs one attempt of a task, in a worker."""

import contextlib
import os
import traceback
from datetime import UTC, datetime
from typing import Any

from asgiref.sync import sync_to_async

from perdure import Context, PerdureError
from perdure.django._api import TaskContext, TaskError, TaskResultStatus, signals, task_backends
from perdure.django._messages import Message, as_json, find_task
from perdure.django._results import (
    CLASS_NOTE,
    AnyResult,
    begin_attempt,
    change,
    class_path,
    new_result,
)

# Any other `BaseException` suspends or kills the execution, which does not end the attempt.
FAILURES = Exception, SystemExit


class _Step:
    """It is sent to a worker as the task's path, so a task that will not import blocks its run."""

    def __init__(self, backend: str, path: str) -> None:
        self._backend, self._path, self._task = backend, path, find_task(path)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._backend, self._path)

    @property
    def _sender(self) -> type:
        return type(task_backends[self._backend])

    def _begin(self, ctx: Context[Any]) -> AnyResult:
        result = new_result(ctx.run_id, self._task, self._backend, Message.from_input(ctx.input))
        workers = [""] * (ctx.attempt - 1)
        if workers:  # only a retry needs the store, for what happened before
            with contextlib.suppress(PerdureError):
                result = task_backends[self._backend].get_result(ctx.run_id)
                workers = (result.worker_ids + workers)[: len(workers)]
        change(result, status=TaskResultStatus.RUNNING, worker_ids=workers)
        begin_attempt(result, f"pid {os.getpid()}", datetime.now(UTC))
        return result

    def _call(self, result: AnyResult) -> Any:
        context = [TaskContext(task_result=result)] if self._task.takes_context else []
        return self._task.func(*context, *result.args, **result.kwargs)


class PlainStep(_Step):
    """The step of a task that is a plain function."""

    def __call__(self, ctx: Context[Any]) -> Any:
        result = self._begin(ctx)
        signals.task_started.send_robust(self._sender, task_result=result)
        try:
            value = as_json(self._call(result))
        except FAILURES as error:
            _fail(result, error)
            signals.task_finished.send_robust(self._sender, task_result=result)
            error.add_note(CLASS_NOTE + class_path(error))
            raise
        _succeed(result, value)
        signals.task_finished.send_robust(self._sender, task_result=result)
        return value


class AsyncStep(_Step):
    """The step of an async task."""

    async def __call__(self, ctx: Context[Any]) -> Any:
        result = await sync_to_async(self._begin)(ctx)
        await signals.task_started.asend_robust(self._sender, task_result=result)
        try:
            value = as_json(await self._call(result))
        except FAILURES as error:
            _fail(result, error)
            await signals.task_finished.asend_robust(self._sender, task_result=result)
            error.add_note(CLASS_NOTE + class_path(error))
            raise
        _succeed(result, value)
        await signals.task_finished.asend_robust(self._sender, task_result=result)
        return value


def _succeed(result: AnyResult, value: object) -> None:
    change(result, status=TaskResultStatus.SUCCESSFUL, finished_at=datetime.now(UTC))
    change(result, _return_value=value)


def _fail(result: AnyResult, error: BaseException) -> None:
    text = "".join(traceback.format_exception(error))
    result.errors.append(TaskError(exception_class_path=class_path(error), traceback=text))
    change(result, status=TaskResultStatus.FAILED, finished_at=datetime.now(UTC))
