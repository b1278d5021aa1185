"""One execution's channel to the engine, and what may cut that execution short."""

from collections.abc import Callable
from typing import Any, NoReturn

from perdure._base.pending import PendingRequests
from perdure._base.replies import AwaitedReply, BlockingReply
from perdure._base.values import MissingClass, decode, describe
from perdure._step.effects import Ledger
from perdure.actors.protocol import tasks
from perdure.actors.protocol.tasks import NO_REQUEST
from perdure.storage.schema.events import Entry
from perdure.storage.schema.values import storable

TURNED_AWAY = tasks.Killed()


class Interrupted(BaseException):
    """Unwinds a step that suspends or may not go on. Catching it changes nothing."""


class Session:
    """Sends an execution's requests, and takes their answers from any thread."""

    branches: Any = None  # set once the step has made a durable call on an event loop
    may_act = True  # False in a check of a deploy, which stops short of activities and memos
    holds_up_others = False  # its worker has a queue of tiny tasks
    # Where it could have yielded to such tasks, how often it waited instead, and for how long.
    waits, seconds_waited = 0, 0.0

    def __init__(self, task: tasks.Task, send: Callable[[tasks.Report], None]) -> None:
        self.task = task
        self.send = send
        self.cancelled = False
        self.cut_short_as: tasks.Outcome | None = None  # overrides however the function ends
        self.ledger: Ledger | None = None
        self.over = False
        self.changes: list[dict[str, Entry]] = []  # to its journal, in order, not yet taken in
        self.on_changes: Callable[[], None] | None = None
        self._awaited: PendingRequests[BlockingReply | AwaitedReply] = PendingRequests()

    def open_ledger(self) -> Ledger:
        if self.ledger is None:
            self.ledger = Ledger()
            self.ledger.sealed = self.over
        return self.ledger

    def cut_short(self, outcome: tasks.Outcome) -> None:
        self.cut_short_as = self.cut_short_as or outcome

    def interrupt(self, outcome: tasks.Outcome) -> NoReturn:
        self.cut_short(outcome)
        raise Interrupted

    def decode(self, encoded: bytes) -> Any:
        """A stored value. One whose class is missing blocks the run."""
        try:
            return decode(encoded)
        except MissingClass as error:
            self.interrupt(tasks.Missing(storable(str(error)), describe(error).traceback))

    def tell(self, question: tasks.Question) -> None:
        """Make a request whose answer is not needed. Requests are taken in order."""
        if not self.over:
            self.send(tasks.Asked(self.task.token, NO_REQUEST, question))

    def perform(self, question: tasks.Question) -> Any:
        reply = BlockingReply()
        self._ask(question, reply)
        return self._accept(reply.wait())

    async def perform_async(self, question: tasks.Question) -> Any:
        reply = AwaitedReply()
        self._ask(question, reply)
        return self._accept(await reply.future)

    def notify(self, notice: tasks.Notice) -> None:
        if isinstance(notice, tasks.Cancelled):
            self.cancelled = True
            return
        if notice.entries:
            self.changes.append(notice.entries)
            if self.on_changes is not None:
                self.on_changes()
        if (reply := self._awaited.pop(notice.request)) is not None:
            reply.set_result(notice)

    def end(self) -> None:
        """Nothing more is answered, so turn away whatever the step has left running."""
        self.over = True
        if self.ledger is not None:
            self.ledger.sealed = True
        if self._awaited:
            for reply in self._awaited.drain():
                reply.set_result(tasks.Answer(self.task.token, NO_REQUEST, refused=True))

    def _ask(self, question: tasks.Question, reply: BlockingReply | AwaitedReply) -> None:
        request = self._awaited.add(reply)
        if self.over:
            self.end()
        else:
            self.send(tasks.Asked(self.task.token, request, question))

    def _accept(self, answer: tasks.Answer) -> Any:
        if answer.refused:
            self.interrupt(TURNED_AWAY)
        return answer.value
