"""Runs a task's function, and turns however that ends into an outcome. Every executor uses it."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar, copy_context
from typing import Any, TypeAlias

from perdure._base import checks as check
from perdure._base.checks import MAX_STEPS
from perdure._base.errors import MissingCode, NonRetryable, RetryAfter, StepMisuse, ValueTooLarge
from perdure._base.values import describe, encode
from perdure._define.endings import Cancel, Continue, Fail, Skip, Succeed
from perdure._define.graph import StepNames
from perdure._step.ambient import WorkingDirectory, detach_decimal_context
from perdure._step.context import Context
from perdure._step.session import Session
from perdure._step.tracing import step_span
from perdure.actors.protocol import tasks
from perdure.actors.protocol.tasks import Ending
from perdure.storage.schema.values import NONE, storable

AroundStep: TypeAlias = Callable[[Context], AbstractContextManager[object]]

ENDING_WITH_REASON = {Skip: Ending.SKIP, Fail: Ending.FAIL, Cancel: Ending.CANCEL}

current_task: ContextVar[tasks.Task | None] = ContextVar("current_task", default=None)


class Program:
    """A workflow's functions, ready to call. Only a worker's have a `directory`."""

    def __init__(
        self,
        functions: Mapping[str, Callable[..., Any]],
        around_step: AroundStep | None = None,
        directory: WorkingDirectory | None = None,
    ) -> None:
        self.directory = directory
        self.functions = functions
        self.around_step = around_step
        self.names = StepNames(item for item in functions.items() if not item[0].startswith("\0"))


class Execution:
    """One task. `run` and `run_async` send every report but the last, which they return.

    The step gets a copy of the caller's context variables. Its code is loaded outside that copy,
    so what `worker_init` and imports set is kept.
    """

    def __init__(self, task: tasks.Task, worker: str, send: Callable[[tasks.Report], None]) -> None:
        self.session = Session(task, send)
        self._task = task
        self._worker = worker
        self._began = 0.0
        self._outcome: tasks.Outcome = tasks.Killed()
        self._raised: type[BaseException] = BaseException
        self._directory: WorkingDirectory | None = None

    def run(self, load: Callable[[str], Program]) -> tasks.Ended:
        if program := self._begin(load):
            copy_context().run(self._run, program)
        return self._end()

    async def run_async(self, load: Callable[[str], Program]) -> tasks.Ended:
        """It must be given an asyncio task of its own, which is what copies the context."""
        if program := self._begin(load):
            with self._running(program) as context:
                if self._task.confirm:
                    await self.session.perform_async(tasks.ConfirmStart())
                with self._around(program, context):
                    result = self._call(program, context)
                    self._finish(await result if hasattr(result, "cr_await") else result)
        return self._end()

    def resume(self) -> None:
        """The step's code is about to run, perhaps after another step's."""
        if self._directory is not None:
            self._directory.enter(self._task.token)

    def _run(self, program: Program) -> None:
        with self._running(program) as context:
            if self._task.confirm:
                self.session.perform(tasks.ConfirmStart())
            with self._around(program, context):
                self._finish(run_to_end(self._call(program, context)))

    def _begin(self, load: Callable[[str], Program]) -> Program | None:
        """Loading comes first, since a timeout counts from the report that the step began."""
        task = self._task
        try:
            program = load(task.workflow)
            if task.function not in program.functions:
                raise MissingCode(f"workflow {task.workflow!r} has no step {task.step!r} now")
        except BaseException as error:
            self._fail(error)
        else:
            self.session.send(tasks.Began(task.token, self._worker))
            return program
        return None

    @contextlib.contextmanager
    def _running(self, program: Program) -> Iterator[Context]:
        current_task.set(self._task)
        detach_decimal_context()
        self._directory = program.directory
        self.resume()
        with step_span(self._task, lambda: (self._final_outcome(), self._raised)):
            try:
                yield Context(self.session, program.names)
            except BaseException as error:  # sys.exit too is only this step's failure
                self._fail(error)

    def _around(self, program: Program, context: Context) -> AbstractContextManager[object]:
        self._began = time.perf_counter()
        if program.around_step is None or self._task.split is not None:
            return NOTHING_AROUND
        return _unswallowing(program.around_step(context))

    def _call(self, program: Program, context: Context) -> Any:
        task = self._task
        if task.split is not None:
            return context.result(task.split)
        if task.item is not None:
            return program.functions[task.function](context, context._load(task.argument))
        return program.functions[task.function](context)

    def _finish(self, result: object) -> None:
        self.session.end()
        if self._task.split is not None:
            self._outcome = _split(self._task.split, result)
            return
        returned = _returned(result)
        if self.session.ledger is not None:
            returned.effects = self.session.ledger.effects()
        self._outcome = returned

    def _fail(self, error: BaseException) -> None:
        if self.session.cut_short_as is None:
            self._outcome, self._raised = _raised(error), type(error)

    def _final_outcome(self) -> tasks.Outcome:
        return self.session.cut_short_as or self._outcome

    def _end(self) -> tasks.Ended:
        if self._directory is not None:
            self._directory.leave()
            self._directory = None
        outcome = self._final_outcome()
        self.session.end()
        seconds = time.perf_counter() - self._began if self._began else 0.0
        return tasks.Ended(self._task.token, outcome, seconds)


NOTHING_AROUND = contextlib.nullcontext()


def run_to_end(result: Any) -> Any:
    """A plain function may hand back a coroutine, as a decorator around an async one does."""
    if not hasattr(result, "cr_await"):
        return result
    import asyncio

    return asyncio.run(result)


@contextlib.contextmanager
def _unswallowing(manager: AbstractContextManager[object]) -> Iterator[None]:
    """`around_step` sees a step's error, but cannot turn it into a success."""
    failure = None
    with manager:
        try:
            yield
        except BaseException as error:
            failure = error
            raise
    if failure is not None:
        raise failure


def _raised(error: BaseException) -> tasks.Raised | tasks.Missing:
    """What an error means. In a group, one `NonRetryable` decides, but `RetryAfter` needs all."""
    errors = list(_leaves(error))
    if missing := [each for each in errors if isinstance(each, MissingCode)]:
        return tasks.Missing(storable(str(missing[0])), describe(missing[0]).traceback)
    retryable = not any(isinstance(each, NonRetryable) for each in errors)
    delays = [each.seconds for each in errors if isinstance(each, RetryAfter)]
    after = max(delays) if len(delays) == len(errors) else None
    return tasks.Raised(describe(_without_our_frames(error)), retryable, after)


def _leaves(error: BaseException) -> Iterator[BaseException]:
    """The errors in a group, at any depth. A group that itself steers the step is one error."""
    pending = [error]
    for each in pending:
        if isinstance(each, BaseExceptionGroup) and not isinstance(each, NonRetryable | RetryAfter):
            pending += each.exceptions
        else:
            yield each


def _without_our_frames(error: BaseException) -> BaseException:
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_globals is globals() and frames.tb_next:
        frames = frames.tb_next
    return error.with_traceback(frames)


def _returned(result: object) -> tasks.Returned:
    if isinstance(result, Continue):
        delay = check.duration("delay", result.delay)
        return tasks.Returned(encode("the state", result.state), Ending.CONTINUE, delay=delay)
    if isinstance(result, Succeed):
        return tasks.Returned(encode("the result", result.value), Ending.SUCCEED)
    if isinstance(result, Skip | Fail | Cancel):
        ending = next(e for kind, e in ENDING_WITH_REASON.items() if isinstance(result, kind))
        return tasks.Returned(NONE, ending, reason=storable(result.reason))
    if isinstance(result, type) and issubclass(result, (Continue, Succeed, *ENDING_WITH_REASON)):
        raise StepMisuse(f"the step returned a class; return {result.__name__}(...) instead")
    return tasks.Returned(encode("the result", result))


def _split(step: str, items: object) -> tasks.Split:
    if not isinstance(items, list | tuple):
        raise StepMisuse(f"a map needs a list, but step {step!r} returned {type(items).__name__}")
    if len(items) > MAX_STEPS:
        raise ValueTooLarge.of(f"the result of step {step!r}", len(items), MAX_STEPS, "items")
    return tasks.Split([encode("an item", item) for item in items])
