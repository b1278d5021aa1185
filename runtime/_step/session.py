"""One execution's line to the engine, and what may cut that execution short."""

import itertools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from perdure._base.errors import StepMisuse
from perdure._base.ops import Op
from perdure._base.replies import AwaitedReply, BlockingReply
from perdure._base.values import MissingClass, decode, describe
from perdure._step.effects import Ledger
from perdure.actors.protocol import tasks
from perdure.storage.schema.values import Value, storable

TURNED_AWAY = tasks.Killed()


class Interrupted(BaseException):
    """Unwinds a step that suspends or may not go on. Catching it changes nothing."""


class Invoke(NamedTuple):
    """Asks the port, rather than the engine, to call a function and await it if need be."""

    call: Callable[[], Any]


class Session:
    def __init__(self, task: tasks.Task, send: Callable[[tasks.Report], None]) -> None:
        self.task = task
        self.send = send
        self.cancelled = False
        self.cut_short_as: tasks.Outcome | None = None  # overrides however the function ends
        self.ledger: Ledger | None = None
        self.over = False
        self._requests = itertools.count()
        self._awaited: dict[int, BlockingReply | AwaitedReply] = {}

    def open_ledger(self) -> Ledger:
        if self.ledger is None:
            self.ledger = Ledger()
            self.ledger.sealed = self.over
        return self.ledger

    def interrupt(self, outcome: tasks.Outcome) -> NoReturn:
        self.cut_short_as = self.cut_short_as or outcome
        raise Interrupted

    def load(self, value: Value) -> Op[Any]:
        encoded = value if isinstance(value, bytes) else (yield tasks.ReadBlob(value))
        try:
            return decode(encoded)
        except MissingClass as error:
            self.interrupt(tasks.Missing(storable(str(error)), describe(error).traceback))

    def perform(self, request: tasks.Question | Invoke) -> Any:
        if isinstance(request, Invoke):
            result = request.call()
            if hasattr(result, "cr_await"):
                result.close()
                raise StepMisuse("ctx.once was given an async function; use await ctx.aio.once")
            return result
        reply = BlockingReply()
        self._ask(request, reply)
        return self._accept(reply.wait())

    async def perform_async(self, request: tasks.Question | Invoke) -> Any:
        if isinstance(request, Invoke):
            result = request.call()
            return await result if hasattr(result, "__await__") else result
        reply = AwaitedReply()
        self._ask(request, reply)
        return self._accept(await reply.future)

    def notify(self, notice: tasks.Notice) -> None:
        if isinstance(notice, tasks.Cancelled):
            self.cancelled = True
        elif (reply := self._awaited.pop(notice.request, None)) is not None:
            reply.set_result(notice)

    def end(self) -> None:
        """Nothing more is answered, so turn away whatever the step has left running."""
        self.over = True
        if self.ledger is not None:
            self.ledger.sealed = True
        for request in list(self._awaited):
            self.notify(tasks.Answer(self.task.token, request, refused=True))

    def _ask(self, question: tasks.Question, reply: BlockingReply | AwaitedReply) -> None:
        request = next(self._requests)
        self._awaited[request] = reply
        if self.over:
            self.end()
        else:
            self.send(tasks.Asked(self.task.token, request, question))

    def _accept(self, answer: tasks.Answer) -> Any:
        if answer.refused:
            self.interrupt(TURNED_AWAY)
        return answer.value
