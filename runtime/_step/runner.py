"""Runs a task's function, and turns however that ends into an outcome. Every executor uses it."""

import inspect
import time
from collections.abc import Callable, Collection
from contextvars import copy_context
from functools import partial
from typing import Any, cast

from perdure._base.errors import MissingCode
from perdure._define.functions import ActivityDefinition, Definition, OwnUndo, WorkflowDefinition
from perdure._step.activities import run_call_undo
from perdure._step.activity_context import ActivityContext
from perdure._step.ambient import WorkingDirectory, detach_decimal_context
from perdure._step.around import await_inside, call_inside, is_async_manager, manager_of
from perdure._step.context import Context
from perdure._step.current import branch_scope, current_context, current_task
from perdure._step.instances import Instance, Parking, instance_for
from perdure._step.outcomes import call_behind, outcome_of, returned_of, run_to_end, split_of
from perdure._step.program import Program
from perdure._step.session import Session
from perdure._step.tracing import step_span
from perdure.actors.protocol import tasks
from perdure.actors.protocol.code import CALL_UNDO

# A failed run's record holds its exception, so a large one is kept only as text.
LARGEST_EXCEPTION = 2**13
NO_OUTCOME = tasks.Killed()


class Execution:
    """One task. `run` and `run_async` send every report but the last, which they return.

    The step gets a copy of the caller's context variables. Its code is loaded outside that copy,
    so what `worker_init` and imports set is kept. With `parking`, a workflow function that waits
    may stay there.
    """

    def __init__(
        self,
        task: tasks.Task,
        worker: str,
        send: Callable[[tasks.Report], None],
        parking: Parking | None = None,
    ) -> None:
        self.session = Session(task, send)
        self.announce: Callable[[tasks.Began], None] = send
        self._task = task
        self._worker = worker
        self._parking = parking
        self._instance: Instance | None = None  # of a workflow function
        self._began = 0.0
        self._outcome: tasks.Outcome = NO_OUTCOME
        self._raised: type[BaseException] = BaseException
        self._directory: WorkingDirectory | None = None

    def run(self, load: Callable[[str], Program]) -> tasks.Ended:
        if program := self._begin(load):
            copy_context().run(self._run, program)
        return self._end()

    async def run_async(self, load: Callable[[str], Program]) -> tasks.Ended:
        """It must be given an asyncio task of its own, which is what copies the context."""
        if program := self._begin(load):
            context = self._enter(program)
            with step_span(self._task, self._ending):
                try:
                    if self._task.confirm:
                        await self.session.perform_async(tasks.ConfirmStart())
                    complete = partial(self._complete_async, program, context)
                    manager = self._around(program, context)
                    await (complete() if manager is None else await_inside(manager, complete))
                except BaseException as error:
                    self._fail_in(program, context, error)
        return self._end()

    @property
    def newest(self) -> "Execution":
        """This one or, if it left its function parked, the one that has gone on with that."""
        return self if self._instance is None else cast(Execution, self._instance.execution)

    def resume(self) -> None:
        """The step's code is about to run, perhaps after another step's."""
        if self._directory is not None:
            self._directory.enter(self._task.token)

    def _run(self, program: Program) -> None:
        context = self._enter(program)
        with step_span(self._task, self._ending):
            try:
                if self._task.confirm:
                    self.session.perform(tasks.ConfirmStart())
                if (manager := self._around(program, context)) is None:
                    self._complete(program, context)
                elif is_async_manager(manager) and self._is_async(program, context):
                    complete = partial(self._complete_async, program, context)
                    run_to_end(await_inside(manager, complete))
                else:
                    call_inside(manager, partial(self._complete, program, context))
            except BaseException as error:  # sys.exit too is only this step's failure
                self._fail_in(program, context, error)

    def _complete(self, program: Program, context: Context) -> None:
        self._finish(run_to_end(self._call(program, context)))

    async def _complete_async(self, program: Program, context: Context) -> None:
        result = self._call(program, context)
        self._finish(await result if hasattr(result, "cr_await") else result)

    def _begin(self, load: Callable[[str], Program]) -> Program | None:
        """Loading comes first, since a timeout counts from the report that the step began."""
        task = self._task
        try:
            program = load(task.workflow)
            if task.function not in program.functions and not task.function.startswith(CALL_UNDO):
                raise MissingCode(f"workflow {task.workflow!r} has no step {task.step!r} now")
        except BaseException as error:
            self._fail(error, (), ())
        else:
            self.announce(tasks.Began(task.token, self._worker))
            return program
        return None

    def _enter(self, program: Program) -> Context:
        current_task.set(self._task)
        detach_decimal_context()
        self._directory = program.directory
        self.resume()
        context = self._context(program)
        current_context.set(context)
        branch_scope.set(context._first_session)
        return context

    def _fail_in(self, program: Program, context: Context, error: BaseException) -> None:
        give_up_on = program.extras.give_up_on.get(self._task.function, ())
        self._fail(error, give_up_on, context._port.final_errors)
        if isinstance(self._outcome, tasks.Raised):
            self._outcome.call = call_behind(error, context._port.recorded_errors)

    def _context(self, program: Program) -> Context:
        function = program.functions.get(self._task.function)
        if type(function) is WorkflowDefinition:
            self._instance = instance_for(function, program, self.session, self._parking)
            self._instance.execution = self
            return self._instance.context
        context: Context = Context(self.session, program.names)
        context._program = program
        if function is None or type(function) in (ActivityDefinition, OwnUndo):
            return ActivityContext(context, context.idempotency_key)
        return context

    def _around(self, program: Program, context: Context) -> object:
        self._began = time.perf_counter()
        if program.around_step is None or self._task.split is not None:
            return None
        return manager_of(program.around_step, context)

    def _is_async(self, program: Program, context: Context) -> bool:
        """An async function has no shared loop in a simulation, nor after it has frozen one."""
        if self._task.function.startswith(CALL_UNDO):
            function: Any = program.find_undo(*context._load(self._task.argument)[:3]).undo
        else:
            function = program.functions[self._task.function]
        if isinstance(function, Definition | OwnUndo):
            return function.is_async
        return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))

    def _call(self, program: Program, context: Context) -> Any:
        task = self._task
        if self._instance is not None:
            return self._instance.run()
        if task.split is not None:
            return context.result(task.split)
        if task.function.startswith(CALL_UNDO):
            return run_call_undo(program, context)
        if task.item is not None:
            return program.functions[task.function](context, context._load(task.argument))
        return program.functions[task.function](context)

    def _finish(self, result: object) -> None:
        self.session.end()
        if self._task.split is not None:
            self._outcome = split_of(self._task.split, result)
            return
        returned = returned_of(result)
        if self.session.ledger is not None:
            returned.effects = self.session.ledger.effects()
        self._outcome = returned

    def _fail(
        self,
        error: BaseException,
        give_up_on: tuple[type[BaseException], ...],
        final: Collection[BaseException],
    ) -> None:
        if self.session.cut_short_as is None:
            outcome = outcome_of(error, give_up_on, final)
            if (
                isinstance(outcome, tasks.Raised)
                and len(outcome.exception or b"") > LARGEST_EXCEPTION
            ):
                outcome.exception = None
            self._outcome, self._raised = outcome, type(error)

    def _ending(self) -> tuple[tasks.Outcome, type[BaseException]]:
        return self.session.cut_short_as or self._outcome, self._raised

    def _end(self) -> tasks.Ended:
        if self._directory is not None:
            self._directory.leave()
            self._directory = None
        outcome = self.session.cut_short_as or self._outcome
        self.session.end()
        if self.session.branches is not None and self._instance is None:
            self.session.branches.close()
        seconds = time.perf_counter() - self._began if self._began else 0.0
        if waits := self.session.waits:  # what counts is how long it would hold up another task
            seconds = (seconds - self.session.seconds_waited) / (waits + 1)
        return tasks.Ended(self._task.token, outcome, seconds)
