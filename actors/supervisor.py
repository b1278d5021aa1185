"""Delivers messages, and rebuilds an actor whose handler raises."""

from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from perdure.actors import calls, logs, tasks
from perdure.actors.actor import Actor, Envelope, Mailbox, Wake
from perdure.actors.errors import ActorCrashed, Refusal
from perdure.actors.execution import INTERRUPTED, Reported
from perdure.storage.errors import CorruptStore

if TYPE_CHECKING:
    from perdure.actors.engine import Engine

# After this many crashes with no progress between them, an actor is not woken again unasked.
MAX_CRASHES = 10


class Supervisor:
    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self._turns: deque[Mailbox] = deque()  # one entry for each waiting message
        self._outbox: list[tuple[Mailbox, Envelope[Any]]] = []
        self.restarts = 0

    @property
    def busy(self) -> bool:
        return bool(self._outbox or self._turns)

    def mailbox(self, name: str | int, build: Callable[[Mailbox], Actor]) -> Mailbox:
        return Mailbox(name, self._turns, build)

    def tell(self, mailbox: Mailbox, message: object, reply: Any = None) -> None:
        """Send a message. If a handler sends it and then raises, it is never delivered."""
        self._outbox.append((mailbox, Envelope(message, reply)))

    def drain(self) -> None:
        """Deliver until every mailbox is empty, so that a message commits with its cause."""
        outbox, turns = self._outbox, self._turns
        while outbox or turns:
            for mailbox, envelope in outbox:
                mailbox.put(envelope)
            outbox.clear()
            mailbox = turns.popleft()
            envelope = mailbox.get()
            error = self.attempt(self._deliver, mailbox, envelope)
            if error is not None:
                self._handle_failure(mailbox, envelope, error)

    def attempt(self, action: Callable[..., None], *arguments: object) -> Exception | None:
        """Run `action`. If it raises, take back what it staged and return the error."""
        commits, store = self._engine.commits, self._engine.store
        marks = store.mark(), len(commits.actions), len(self._outbox)
        try:
            action(*arguments)
        except Exception as error:
            store.roll_back(marks[0])
            del commits.actions[marks[1] :], self._outbox[marks[2] :]
            return error
        return None

    def discard(self, mailbox: Mailbox) -> None:
        """Stop an actor and its steps, at no cost to them. Its next message rebuilds it."""
        stopped, mailbox.actor, mailbox.crashes = mailbox.actor, None, max(mailbox.crashes, 1)
        if stopped is not None:
            stopped.actor_stopped.set()
        self._engine.broker.withdraw(mailbox)
        self._engine.broker.fence_off(mailbox.executions.values(), kill=True)

    def _deliver(self, mailbox: Mailbox, envelope: Envelope[Any]) -> None:
        actor = mailbox.actor
        if actor is None:
            actor = mailbox.actor = mailbox.build(mailbox)
            actor.on_start()
            if not isinstance(envelope.message, Wake):
                # What starting staged must stand even if this message is refused.
                actor.on_receive(Wake())
                mailbox.put_first(envelope)
                return
        if isinstance(envelope.message, calls.CrashActor):
            raise ActorCrashed("crash_actor was called")
        result = actor.on_receive(envelope.message)
        if envelope.reply_to is not None:
            self._engine.commits.reply(_reply_of(envelope), result)

    def _handle_failure(self, mailbox: Mailbox, envelope: Envelope[Any], error: Exception) -> None:
        engine, message = self._engine, envelope.message
        if envelope.reply_to is not None:
            engine.commits.reply(_reply_of(envelope), _answer_to_failure(message, error))
        if isinstance(error, Refusal) and (envelope.reply_to is not None or mailbox.actor is None):
            return  # the call was turned down, or the message was for a run that is gone
        self._restart(mailbox, error)
        if isinstance(message, Reported):
            self._make_good(mailbox, message)
        if mailbox.crashes > MAX_CRASHES or isinstance(error, CorruptStore):
            engine.give_up_on(mailbox, error)
        elif envelope.reply_to is not None or isinstance(message, Reported):
            mailbox.put_first(Envelope(Wake()))
        else:
            mailbox.put_first(envelope)  # nobody is there to send it again

    def _restart(self, mailbox: Mailbox, error: Exception) -> None:
        logs.error("actor %s crashed and is rebuilt from the log", mailbox.name, exc_info=error)
        self.restarts += 1
        mailbox.crashes += 1
        if mailbox.actor is not None:
            mailbox.actor.salvage()
        self.discard(mailbox)

    def _make_good(self, crashed: Mailbox, dropped: Reported) -> None:
        """A step that has ended runs again if the crash lost its outcome, or output before it."""
        execution, report = dropped.execution, dropped.report
        if (
            report.token not in self._engine.broker.live
            and execution.owner.executions.get(execution.node) is execution
        ):
            if crashed is execution.owner:  # it is rebuilt as if the step had never been there
                del crashed.executions[execution.node]
            else:
                interrupted = tasks.Ended(report.token, INTERRUPTED)
                self.tell(execution.owner, Reported(execution, interrupted))


def _reply_of(envelope: Envelope[Any]) -> calls.Reply:
    return envelope.reply_to  # type: ignore[return-value]


def _answer_to_failure(message: object, error: Exception) -> Exception | None:
    if isinstance(error, Refusal | CorruptStore):
        return error
    if isinstance(message, calls.CrashActor):
        return None
    return ActorCrashed(f"the call crashed its actor ({error!r}) and changed nothing; repeat it")
