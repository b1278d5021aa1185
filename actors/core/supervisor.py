"""Delivers messages to actors, and rebuilds an actor whose handler raises."""

from collections.abc import Callable
from functools import partial
from typing import Protocol

from perdure.actors.core import logs
from perdure.actors.core.actor import WAKE, Actor, ActorRef, ActorSpec, Mailbox
from perdure.actors.core.clock import Timers
from perdure.actors.core.unit_of_work import UnitOfWork
from perdure.actors.protocol import commands
from perdure.actors.protocol.calls import Reply
from perdure.actors.protocol.errors import ActorCrashed, Refusal
from perdure.storage.errors import CorruptStore

# After this many crashes with no progress between them, an actor is not woken again unasked.
MAX_CRASHES = 10
REST_AFTER_CRASHES = 1.0


class CrashWatcher(Protocol):
    """Looks after what an actor has under way outside the engine."""

    def actor_discarded(self, ref: ActorRef) -> None: ...

    def message_lost(self, ref: ActorRef, message: object) -> bool:
        """True if it makes up for a message that crashed an actor, which is then not sent again."""


class Supervisor:
    """Holds every actor and its mailbox. All others know an actor only by its `ActorRef`."""

    def __init__(self, work: UnitOfWork, timers: Timers) -> None:
        self._work = work
        self._timers = timers
        self._mailboxes: dict[ActorRef, Mailbox] = {}
        self._watchers: list[CrashWatcher] = []
        self.restarts = 0

    def watch(self, watcher: CrashWatcher) -> None:
        self._watchers.append(watcher)

    def spawn(
        self, name: str | int, spec: ActorSpec, new: Callable[[Mailbox], Actor] | None = None
    ) -> ActorRef:
        """An actor that is built at its first message; or now by `new`, if it has no past."""
        ref = ActorRef(name, self._work.outbox)
        mailbox = self._mailboxes[ref] = Mailbox(ref, spec)
        if new is not None:
            mailbox.actor = new(mailbox)
        return ref

    def stop(self, ref: ActorRef) -> None:
        """Let go of an actor for good. Later messages to `ref` are dropped."""
        if (actor := (mailbox := self._mailboxes.pop(ref)).actor) is not None:
            mailbox.actor = None  # which frees both with no garbage collection
            actor.on_stop()

    def discard(self, ref: ActorRef) -> None:
        """Throw away an actor's state, as after a crash. Its next message rebuilds it."""
        if (mailbox := self._mailboxes.get(ref)) is not None:
            if mailbox.actor is not None:
                mailbox.actor.actor_stopped.set()
            mailbox.actor, mailbox.crashes = None, max(mailbox.crashes, 1)
            for watcher in self._watchers:
                watcher.actor_discarded(ref)

    def drain(self) -> None:
        """Deliver until no message is left, so that each commits with its cause."""
        work = self._work
        while work.outbox:
            ref, message, reply = work.outbox.popleft()
            if (mailbox := self._mailboxes.get(ref)) is not None:
                mark = work.mark()
                try:
                    self._deliver(mailbox, message, reply)
                except Exception as error:
                    work.roll_back(mark)
                    self._handle_failure(mailbox, message, reply, error)

    def _deliver(self, mailbox: Mailbox, message: object, reply: Reply | None) -> None:
        actor = mailbox.actor
        if actor is None:
            actor = mailbox.actor = mailbox.spec.build(mailbox)
            actor.on_start()
            if message is not WAKE:
                # What starting staged must stand even if this message is refused.
                actor.on_receive(WAKE)
                self._work.outbox.appendleft((mailbox.ref, message, reply))
                return
        if type(message) is commands.CrashActor:
            raise ActorCrashed("crash_actor was called")
        result = actor.on_receive(message)
        if reply is not None:
            self._work.reply(reply, result)

    def _handle_failure(
        self, mailbox: Mailbox, message: object, reply: Reply | None, error: Exception
    ) -> None:
        ref, is_call = mailbox.ref, reply is not None
        if reply is not None:
            self._work.reply(reply, _answer_to_failure(message, error))
        if isinstance(error, Refusal) and (is_call or mailbox.actor is None):
            return  # the call was turned down, or the message was for a run that is gone
        logs.error("actor %s crashed and is rebuilt from the log", ref.name, exc_info=error)
        self.restarts += 1
        mailbox.crashes += 1
        self.discard(ref)
        is_made_up_for = any(watcher.message_lost(ref, message) for watcher in self._watchers)
        if mailbox.crashes > MAX_CRASHES or isinstance(error, CorruptStore):
            self._give_up(mailbox, error)
        elif is_call or is_made_up_for:
            self._work.outbox.appendleft((ref, WAKE, None))
        else:
            self._work.outbox.appendleft((ref, message, None))  # nobody is there to send it again

    def _give_up(self, mailbox: Mailbox, error: Exception) -> None:
        if mailbox.spec.give_up is not None:
            mailbox.spec.give_up(mailbox.ref, error)
        else:
            mailbox.crashes = 0
            self._timers.call_later(REST_AFTER_CRASHES, partial(mailbox.ref.tell, WAKE))


def _answer_to_failure(message: object, error: Exception) -> Exception | None:
    if isinstance(error, Refusal | CorruptStore):
        return error
    if isinstance(message, commands.CrashActor):
        return None
    return ActorCrashed(f"the call crashed its actor ({error!r}) and changed nothing; repeat it")
