"""A workflow function while it runs, and while it is parked between two of its executions.

A function with a short journal is unwound when it waits, and replayed later. One with a long
journal is parked: it keeps its thread or its task, so that each further turn takes constant time.
The engine says when a parked function is dropped, and so bounds their number.
"""

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextvars import copy_context
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, cast

from perdure._base.errors import MissingCode, StepMisuse
from perdure._base.ops import Op, drive, drive_async
from perdure._base.replies import BlockingReply
from perdure._base.values import describe
from perdure._define.functions import WorkflowDefinition
from perdure._step.context import Context
from perdure._step.journal import PARK_FROM
from perdure._step.outcomes import run_to_end
from perdure._step.program import Program
from perdure._step.session import Session
from perdure.actors.protocol import tasks

if TYPE_CHECKING:
    import asyncio


class Parking:
    """The parked functions of one worker or executor, by the token of the task that left each."""

    def __init__(self) -> None:
        self._parked: dict[int, Instance] = {}

    def add(self, token: int, instance: "Instance") -> None:
        self._parked[token] = instance

    def take(self, token: int) -> "Instance | None":
        return self._parked.pop(token, None)

    def drop(self, token: int) -> None:
        """Unwind a function, if it is parked here. Any thread may call this."""
        if (instance := self.take(token)) is not None:
            instance.drop()

    def close(self) -> None:
        for token in list(self._parked):
            self.drop(token)


def instance_for(
    definition: WorkflowDefinition, program: Program, session: Session, parking: Parking | None
) -> "Instance":
    """The function that the task resumes, if it is parked here and still sound; else a new one."""
    parked = None if parking is None else parking.take(session.task.resumes)
    if parked is not None and parked.go_on(program, session):
        return parked
    if parked is not None:
        parked.drop()
    kind = AsyncInstance if definition.is_async else PlainInstance
    return kind(definition, program, session, parking)


class Instance(ABC):
    """One call of a workflow function, from its top. It may span several executions."""

    execution: object = None  # the latest

    def __init__(
        self,
        definition: WorkflowDefinition,
        program: Program,
        session: Session,
        parking: Parking | None,
    ) -> None:
        self._definition, self._parking = definition, parking
        self.context: Context[Any] = Context(session, program.names)
        self.context._program = program
        self._journal = journal = self.context._port
        journal.replayed, journal.is_sequential = True, not definition.is_async
        journal.must_ask = session.task.confirm
        if session.task.journal_after:  # it was sent only what a parked function lacks
            journal.entries, journal.seen = {}, 0

    @abstractmethod
    def run(self) -> Any:
        """Run the function until it ends or is parked. For an async one, await the result."""

    @abstractmethod
    def drop(self) -> None: ...

    def go_on(self, program: Program, session: Session) -> bool:
        if program is not self.context._program or self._journal.is_unwinding:
            return False
        self._journal.go_on_with(session)
        self._journal.must_ask = session.task.confirm
        return True

    def _catch_up(self) -> Op[None]:
        if self._journal.task.journal_after:
            yield tasks.Follow(0)

    def _leave_parked(self, outcome: tasks.Suspended) -> bool:
        session = self._journal.session
        if self._parking is None or session.cancelled or len(self._journal.entries) < PARK_FROM:
            return False
        outcome.parked = True
        session.cut_short(outcome)
        self._parking.add(session.task.token, self)
        return True

    def _check_replayed_all(self, error: BaseException | None) -> None:
        """A function that ends before a point which its run had passed blocks that run."""
        journal, session = self._journal, self._journal.session
        if session.cut_short_as or session.cancelled or journal.matcher.oldest() is None:
            return
        if error is None:
            session.cut_short(journal.matcher.mismatch("now returns"))
        elif not isinstance(error, MissingCode):  # which blocks for a better reason
            info = describe(error)
            session.cut_short(journal.matcher.mismatch(f"now raises {info}", info.traceback))


class PlainInstance(Instance):
    """With a long journal it has a thread of its own, and its activities run on the executor's."""

    _thread: threading.Thread | None = None

    def run(self) -> Any:
        if self._thread is not None:
            self._resumed.set_result(True)
            return self._serve()
        drive(self._catch_up(), self._journal)
        if self._parking is None or len(self._journal.entries) < PARK_FROM:
            return self._call()
        self._to_executor: SimpleQueue[tuple[Callable[[], Any], BlockingReply | None]] = (
            SimpleQueue()
        )
        self._journal.park, self._journal.call_outside = self._park, self._call_outside
        self._thread = threading.Thread(
            target=copy_context().run, args=[self._main], name="perdure-function", daemon=True
        )
        self._thread.start()
        return self._serve()

    def drop(self) -> None:
        self._journal.is_unwinding = True
        self._resumed.set_result(False)

    def _call(self) -> Any:
        try:
            result = run_to_end(self._definition(self.context))
        except BaseException as error:
            self._check_replayed_all(error)
            raise
        self._check_replayed_all(None)
        return result

    def _serve(self) -> Any:
        """On the executor's thread: make the function's calls, until it ends or is parked."""
        while True:
            call, reply = self._to_executor.get()
            if reply is None:
                return call()
            _answer(reply, call)

    def _main(self) -> None:
        _answer(ending := BlockingReply(), self._call)
        self._to_executor.put((ending.wait, None))

    def _call_outside(self, call: Callable[[], Any]) -> Any:
        if threading.current_thread() is not self._thread:
            return call()
        self._to_executor.put((call, reply := BlockingReply()))
        return reply.wait()

    def _park(self, outcome: tasks.Suspended) -> bool:
        if threading.current_thread() is not self._thread:
            return False
        self._resumed = resumed = BlockingReply()
        if not self._leave_parked(outcome):
            return False
        self._to_executor.put((lambda: None, None))
        return cast(bool, resumed.wait())


class AsyncInstance(Instance):
    """It is a task of its own, which each execution awaits until it ends or is parked."""

    _task: "asyncio.Task[None] | None" = None

    async def run(self) -> Any:
        import asyncio

        if self._task is None:
            await drive_async(self._catch_up(), self._journal)
        if (branches := self._journal.branches()) is None:
            raise StepMisuse("an async workflow function needs an event loop")
        self._branches, self._stopped = branches, asyncio.Event()
        if self._task is None:
            self._ending = BlockingReply()
            self._task = branches.main = asyncio.create_task(self._main())
            self._task.add_done_callback(lambda _: self._stopped.set())
            branches.park = self._park
        else:
            branches.go_on()
        try:
            await self._stopped.wait()
        except asyncio.CancelledError:  # the execution is being killed
            self._journal.session.cancelled = True
            self._task.cancel()
            await asyncio.wait([self._task])
            raise
        return self._ending.wait() if self._task.done() and not self._task.cancelled() else None

    def go_on(self, program: Program, session: Session) -> bool:
        import asyncio

        is_alive = self._task is not None and not self._task.done()
        is_here = self._branches.loop is asyncio.get_running_loop()
        return is_alive and is_here and super().go_on(program, session)

    def drop(self) -> None:
        self._journal.is_unwinding = True
        with contextlib.suppress(RuntimeError):  # its loop is closed
            self._branches.loop.call_soon_threadsafe(self._branches.unwind)

    async def _main(self) -> None:
        failure = None
        try:
            self._ending.set_result(await self._definition(self.context))
        except GeneratorExit:  # its loop was closed while it was parked
            raise
        except BaseException as error:
            self._ending.set_exception(failure := error)
        self._check_replayed_all(failure)
        self._journal.is_unwinding = True
        await self._branches.cancel_calls()

    def _park(self, outcome: tasks.Suspended) -> bool:
        if is_parked := self._leave_parked(outcome):
            self._stopped.set()
        return is_parked


def _answer(reply: BlockingReply, call: Callable[[], Any]) -> None:
    try:
        reply.set_result(call())
    except BaseException as error:
        reply.set_exception(error)
