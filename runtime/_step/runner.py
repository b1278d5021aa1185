"""Runs a task's function, and turns however that ends into an outcome. Every executor uses it."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, TypeAlias

from perdure import _checks as check
from perdure._checks import MAX_STEPS
from perdure._endings import Cancel, Continue, Fail, Skip, Succeed
from perdure._errors import NonRetryable, RetryAfter, StepMisuse, ValueTooLarge
from perdure._graph import StepNames
from perdure._step.context import Context
from perdure._step.session import Session
from perdure._tracing import step_span
from perdure._values import describe, encode
from perdure.actors import tasks
from perdure.actors.tasks import Ending
from perdure.storage.values import NONE, storable

AroundStep: TypeAlias = Callable[[Context], AbstractContextManager[object]]

ENDING_WITH_REASON = {Skip: Ending.SKIP, Fail: Ending.FAIL, Cancel: Ending.CANCEL}

current_task: ContextVar[tasks.Task | None] = ContextVar("current_task", default=None)


class MissingCode(Exception):
    """A workflow's code cannot be loaded, so its run is blocked rather than failed."""


class Program:
    """A workflow's functions, ready to call."""

    def __init__(
        self, functions: Mapping[str, Callable[..., Any]], around_step: AroundStep | None = None
    ) -> None:
        self.functions = functions
        self.around_step = around_step
        self.names = StepNames(item for item in functions.items() if not item[0].startswith("\0"))


class Execution:
    """One task. `run` and `run_async` send every report but the last, which they return."""

    def __init__(self, task: tasks.Task, worker: str, send: Callable[[tasks.Report], None]) -> None:
        self.session = Session(task, send)
        self._task = task
        self._worker = worker
        self._began = 0.0
        self._outcome: tasks.Outcome = tasks.Killed()

    def run(self, load: Callable[[str], Program]) -> tasks.Ended:
        if program := self._begin(load):
            with self._running(program) as context:
                if self._task.confirm:
                    self.session.perform(tasks.ConfirmStart())
                with self._around(program, context):
                    self._finish(run_to_end(self._call(program, context)))
        return self._end()

    async def run_async(self, load: Callable[[str], Program]) -> tasks.Ended:
        if program := self._begin(load):
            with self._running(program) as context:
                if self._task.confirm:
                    await self.session.perform_async(tasks.ConfirmStart())
                with self._around(program, context):
                    result = self._call(program, context)
                    self._finish(await result if hasattr(result, "cr_await") else result)
        return self._end()

    def _begin(self, load: Callable[[str], Program]) -> Program | None:
        """Loading comes first, since a timeout counts from the report that the step began."""
        task = self._task
        try:
            program = load(task.workflow)
            if task.function not in program.functions:
                raise MissingCode(f"workflow {task.workflow!r} has no step {task.step!r} now")
        except MissingCode as error:
            self._outcome = tasks.Missing(storable(str(error)))
        except BaseException as error:
            self._fail(error)
        else:
            self.session.send(tasks.Began(task.token, self._worker))
            return program
        return None

    @contextlib.contextmanager
    def _running(self, program: Program) -> Iterator[Context]:
        outside = current_task.set(self._task)
        with step_span(self._task, self._final_outcome):
            try:
                yield Context(self.session, program.names)
            except BaseException as error:  # sys.exit too is only this step's failure
                self._fail(error)
            finally:
                current_task.reset(outside)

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
            after = error.seconds if isinstance(error, RetryAfter) else None
            retryable = not isinstance(error, NonRetryable)
            self._outcome = tasks.Raised(describe(_without_our_frames(error)), retryable, after)

    def _final_outcome(self) -> tasks.Outcome:
        return self.session.cut_short_as or self._outcome

    def _end(self) -> tasks.Ended:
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
