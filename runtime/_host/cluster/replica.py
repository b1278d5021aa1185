"""The thread by which a process takes part in a store: it follows the owner, or becomes it.

Each round, it renews its lease if that is due, exchanges messages with the database, and moves to
the term that the answer calls for. A term ends when the owner changes or this replica's lease runs
out, and its steps end with it. Calls outlive terms: the next owner is asked again.
"""

import contextlib
import itertools
import os
import socket
import threading
import time
from selectors import EVENT_READ
from typing import Any

from perdure._base.replies import Latch
from perdure._client.transport import ReplicaView, closed
from perdure._executors import exits
from perdure._host.cluster import following, wire
from perdure._host.cluster.database import Listed, News, Ownership, ReplicaDatabase
from perdure._host.cluster.following import Following
from perdure._host.cluster.inbox import ROWS_PER_PAGE, Page
from perdure._host.cluster.local import LocalCode
from perdure._host.cluster.owning import Owning
from perdure._host.log_writer import LogWriter
from perdure._host.pending import PendingCall, PendingCalls
from perdure._os.poller import Poller
from perdure.actors.core import logs
from perdure.actors.protocol.calls import Call, Reply
from perdure.actors.protocol.errors import SystemClosed
from perdure.actors.protocol.options import Options
from perdure.storage.backends.postgres.address import PostgresStore
from perdure.storage.backends.postgres.connection import DatabaseError
from perdure.storage.backends.postgres.lease import Lease, missing_commit
from perdure.storage.errors import LeaseLost, PerdureError, StorageError

HEARTBEATS_PER_LEASE, LONGEST_HEARTBEAT = 5, 1.0
# A notification is only a hint. With none to be had, polls slow down as the last message recedes.
FASTEST_POLL, SLOWEST_POLL, POLLS_PER_SILENCE = 0.001, 0.1, 8
# After an outage, the others get this long to show that they are alive, before one takes over.
TIME_TO_REJOIN = 0.5
SILENCE_TIMEOUT = 15.0  # how long calls wait with no owner, unless three leases are longer
PASSIVE_IDLE_TIMEOUT = 5.0


class Replica:
    """With no `options` it never becomes the owner. With passive ones, only while no system is."""

    def __init__(self, store: PostgresStore, options: Options | None, code: LocalCode) -> None:
        self._store, self._options, self._code = store, options, code
        self._runs_steps = options is not None and not options.passive
        self._name = f"{socket.gethostname()}:{os.getpid()}:{os.urandom(3).hex()}"
        self._poller, self._pending = Poller(), PendingCalls()
        self._database = ReplicaDatabase(store, self._name, self._poller.wake)
        self._term: Owning | Following | None = None
        self._owner: Owning | None = None  # the term, once it takes calls from any thread
        self._links = itertools.count(1)
        self._listed: list[Listed] = []
        self._ownership = Ownership(0, None, False)
        self._last_batch = 0  # the newest commit that this process knows of
        self._joined_at: float | None = None  # by the database's clock
        self._trouble: str | None = None  # why the database cannot be reached
        # All these are by the monotonic clock.
        self._heartbeat_at = self._exchange_at = self._renewed_at = 0.0
        self._in_touch_since = self._busy_at = self._inbox_busy_at = 0.0
        self._needed_at = self._served_at = time.monotonic()
        self._close_by: float | None = None
        self._leaving_by: float | None = None  # as the term was told
        self._ended: PerdureError | None = None
        self._gone, self._log_writer = Latch(), LogWriter()
        self._thread = threading.Thread(target=self._run, name="perdure-replica", daemon=True)
        self._thread.start()

    # For any thread.

    def submit(self, call: Call[Any], reply: Reply) -> None:
        if (owner := self._owner) is not None:
            owner.submit(PendingCall(call, reply))
            if owner is self._owner:
                return
            self._pending.queued.extend(owner.unanswered.drain())
        else:
            self._pending.add(call, reply)
        self._poller.wake()
        if self._ended is not None:
            self._fail_queued(self._ended)

    def begin_closing(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        self._close_by = min(deadline, self._close_by or deadline)
        self._poller.wake()

    def join(self) -> None:
        current, term = threading.current_thread(), self._term
        if current is not self._thread and not (type(term) is Owning and term.dispatcher.is_here):
            self._gone.wait()
            self._thread.join()
            self._log_writer.join()

    def replicas(self) -> list[ReplicaView]:
        """The systems that run steps, as of the last heartbeat."""
        owner = self._ownership.holder
        return [
            ReplicaView(r.name, r.joined_at, r.name == owner) for r in self._listed if r.runs_steps
        ]

    # On its own thread.

    def _run(self) -> None:
        logs.writer.set(self._log_writer.add)
        exits.time_left.set(lambda: (self._close_by or 0.0) - time.monotonic())
        error: PerdureError = closed()
        with contextlib.ExitStack() as stack:
            for last in (self._gone.open, self._log_writer.close, self._poller.close, self._leave):
                stack.callback(last)
            stack.callback(lambda: self._stop_taking_calls(error))
            stack.callback(self._end_term)
            try:
                while self._close_by is None or self._term is not None:
                    self._round()
            except BaseException as failure:
                logs.critical("the system has stopped", exc_info=failure)
                stopped = SystemClosed(f"the system stopped on {failure!r}; open the store again")
                error = failure if isinstance(failure, PerdureError) else stopped

    def _round(self) -> None:
        rest = self._tend_term()
        if self._is_unneeded():
            self._end_term()
            self._leave()
            self._poller.poll(60.0, lambda: self._pending or self._close_by)
            self._served_at = time.monotonic()
            return
        try:
            if self._is_heartbeat_due():
                self._heartbeat()
            if self._is_exchange_due():
                self._exchange()
                rest = 0.0
        except DatabaseError as error:
            self._note_outage(error)
        self._fail_overdue_calls()
        if rest > 0:
            self._wait(rest)

    def _tend_term(self) -> float:
        """Give the term its turn, or end it. The result is how long it can be left alone."""
        term = self._term
        if term is None:
            return SLOWEST_POLL
        if self._close_by is not None and self._close_by != self._leaving_by:
            self._leaving_by = self._close_by
            if isinstance(term, Owning):
                term.dispatcher.begin_closing(max(self._close_by - time.monotonic(), 0.0))
            else:
                term.begin_leaving(self._close_by)
        if term.has_ended or not term.lease.left():
            self._end_term()
            return 0.0
        if isinstance(term, Following):
            return min(term.turn(), term.lease.left(), 0.0 if term.has_ended else SLOWEST_POLL)
        if term.recovered.done():  # calls find the store as a directory's opener does
            for pending in self._pending.drain():
                term.submit(pending)
            self._owner = term
        return SLOWEST_POLL

    def _end_term(self) -> None:
        term, self._owner, self._leaving_by = self._term, None, None
        if term is None:
            return
        self._heartbeat_at = self._exchange_at = 0.0
        self._database.lease = None
        if isinstance(term, Following):
            self._term = None
            term.close()
            return
        if not term.has_ended:
            term.depose()
        term.dispatcher.join()
        self._term = None
        self._pending.queued.extendleft(reversed(list(term.unanswered.drain())))
        self._last_batch = max(self._last_batch, term.lease.last_batch)
        if (failure := term.lease.damage or term.dispatcher.failure) is not None:
            raise failure
        if not term.dispatcher.has_lost_lease and self._close_by is None:
            with contextlib.suppress(DatabaseError):  # it then runs out
                self._database.release(for_good=False)

    def _is_unneeded(self) -> bool:
        """A process that runs no steps lets go of the database between its bursts of calls."""
        now, owner = time.monotonic(), self._owner
        if self._runs_steps or self._pending or (owner is not None and owner.unanswered):
            self._needed_at = now
        elif self._close_by is None and now - self._needed_at > PASSIVE_IDLE_TIMEOUT:
            if isinstance(self._term, Owning):
                self._term.dispatcher.begin_closing(0.0)
                return False
            return True
        return self._joined_at is None and not (self._runs_steps or self._pending)

    def _is_heartbeat_due(self) -> bool:
        database = self._database
        is_stale = database.is_new_connection or not database.has_published(self._manifest)
        return time.monotonic() >= self._heartbeat_at or (is_stale and self._trouble is None)

    @property
    def _manifest(self) -> wire.Manifest | None:
        return self._code.manifest if self._runs_steps else None

    def _heartbeat(self) -> None:
        asked_at, term, seconds = time.monotonic(), self._term, self._store._lease
        owned = term.lease if isinstance(term, Owning) else None
        known = max(self._last_batch, owned.last_batch if owned else 0)
        is_renewed, self._last_batch = self._database.heartbeat(
            self._manifest, owned.epoch if owned else None
        )
        if self._last_batch < known:
            raise missing_commit(self._store, f"the last is {self._last_batch}, not {known}")
        if term is not None and (is_renewed or owned is None):
            term.lease.renew(asked_at)
        elif term is not None:
            term.lease.end()
        self._listed = self._database.replicas()
        joined_at = next((each.joined_at for each in self._listed if each.name == self._name), None)
        if joined_at != self._joined_at or asked_at - self._renewed_at > seconds or self._trouble:
            self._in_touch_since = time.monotonic()
        if joined_at != self._joined_at and self._joined_at is not None:  # messages may be lost
            self._database.forget_published()
            if isinstance(term, Following):
                term.has_ended = True
        if self._trouble is not None:
            logs.warning("%s can be reached again", self._store)
        self._joined_at, self._renewed_at, self._trouble = joined_at, asked_at, None
        self._heartbeat_at = asked_at + min(seconds / HEARTBEATS_PER_LEASE, LONGEST_HEARTBEAT)
        if isinstance(term, Owning) and asked_at - self._in_touch_since > seconds:
            term.note_live({each.name for each in self._listed})

    def _has_news_to_give(self) -> bool:
        term = self._term
        holds_calls = isinstance(term, Owning) and term.inbox.is_idle and term.inbox.held
        return self._trouble is None and bool(self._database.has_unsent or holds_calls)

    def _is_exchange_due(self) -> bool:
        is_due = time.monotonic() >= self._exchange_at or self._has_news_to_give()
        return self._trouble is None and (self._database.connection.was_notified() or is_due)

    def _exchange(self) -> None:
        term, has_sent = self._term, self._database.has_unsent
        inbox = term.inbox if isinstance(term, Owning) and term.inbox.is_idle else None
        held = 0 if inbox is None else len(inbox.held)
        news = self._database.exchange(0 if inbox is None else ROWS_PER_PAGE)
        if inbox is not None:
            calls = [inbox.held.popleft() for _ in range(held)]
            inbox.apply(Page(news.inbox, news.last_inbox_row, calls))
        self._plan_next_exchange(news, has_sent)
        self._ownership = news.ownership
        if news.ownership.holder not in (None, self._name) or self._owner is not None:
            self._served_at = time.monotonic()
        if term is not None and news.chunks:
            self._deliver(term, news.chunks)
        if isinstance(term, Owning) and not news.has_more:
            term.note_all_received()
        self._follow_ownership(news.ownership)

    def _deliver(self, term: Owning | Following, chunks: list[wire.Chunk]) -> None:
        try:
            term.receive(chunks)
        except StorageError as refusal:
            logs.error("%s", refusal)
            self._pending.fail(refusal)
            self._exchange_at = self._heartbeat_at
            time.sleep(LONGEST_HEARTBEAT)

    def _plan_next_exchange(self, news: News, has_sent: bool) -> None:
        now = time.monotonic()
        if news.inbox:
            self._inbox_busy_at = now
        if (news.chunks or has_sent) and not self._database.listens:
            self._busy_at = now
        silence = now - max(self._busy_at, self._inbox_busy_at)
        pause = min(max(silence / POLLS_PER_SILENCE, FASTEST_POLL), SLOWEST_POLL)
        self._exchange_at = now if news.has_more else now + pause

    def _follow_ownership(self, ownership: Ownership) -> None:
        term, (epoch, holder, _) = self._term, ownership
        if term is not None and (term.lease.epoch != epoch or holder is None):
            self._end_term()
        if self._term is not None or self._close_by is not None:
            return
        if holder is not None and holder != self._name:
            self._follow(holder, epoch)
        elif self._may_claim(ownership):
            self._claim()

    def _follow(self, owner: str, epoch: int) -> None:
        if not (lease := Lease(epoch, self._store._lease, self._renewed_at)).left():
            return
        number, send = next(self._links), self._database.send
        link = wire.Link(self._name, owner, epoch, number, following.decoder, send)
        code = self._code if self._runs_steps else None
        self._database.drop_unsent()
        self._term = Following(link, lease, self._name, code, self._pending, self._poller)
        self._database.lease = lease

    def _may_claim(self, ownership: Ownership) -> bool:
        if self._options is None:
            return False
        if not self._runs_steps:
            self._listed = self._database.replicas()
            return not any(each.runs_steps for each in self._listed)
        return ownership.was_released or time.monotonic() - self._in_touch_since >= TIME_TO_REJOIN

    def _claim(self) -> None:
        assert self._options is not None
        database = self._database
        if (lease := database.claim()) is None:
            self._exchange_at = 0.0  # another was quicker
            return
        database.drop_unsent()
        others = database.manifests()
        try:
            self._term = term = Owning(
                self._store, lease, self._name, self._code, self._options, others,
                database.send, self._poller.wake,
            )  # fmt: skip
        except LeaseLost as error:
            if lease.damage is not None:
                raise lease.damage from None
            self._note_outage(error)
            return
        database.lease, self._heartbeat_at = lease, 0.0
        self._ownership = Ownership(lease.epoch, self._name, False)
        if term.last_batch < self._last_batch:
            raise missing_commit(self._store, f"the last is {term.last_batch}")

    def _note_outage(self, error: BaseException) -> None:
        if self._trouble is None:
            logs.error("%s; trying again", error)
        self._trouble, self._heartbeat_at = str(error), time.monotonic() + SLOWEST_POLL

    def _fail_overdue_calls(self) -> None:
        now, limit = time.monotonic(), max(SILENCE_TIMEOUT, 3 * self._store._lease)
        if not self._pending:
            self._served_at = now
        elif now - self._served_at > limit and self._term is None:
            why = self._trouble or "no system that runs steps has it open"
            queued = self._pending.queued
            while queued and now - queued[0].began > limit:
                queued.popleft().reply.set_exception(
                    StorageError(
                        f"{self._store} has had no owner within reach for {limit:g} s, so the call "
                        f"is not known to have happened; repeat it later ({why})"
                    )
                )

    def _wait(self, longest: float) -> None:
        def has_work() -> bool:
            term = self._term
            if self._has_news_to_give() or self._close_by != self._leaving_by:
                return True
            if isinstance(term, Owning):
                is_ready = term.recovered.done() and (self._owner is None or self._pending.queued)
                return term.has_ended or bool(is_ready)
            return term is not None and term.has_work

        link, due = self._database.connection.link, self._heartbeat_at
        due = due if self._trouble else min(due, self._exchange_at)
        descriptor = None if link is None or self._trouble else link.socket
        if descriptor is not None:  # only for now, since the connection may be closed and replaced
            self._poller.watch(descriptor, EVENT_READ, bool)
        self._poller.poll(max(min(longest, due - time.monotonic()), 0.0), has_work)
        if descriptor is not None:
            self._poller.watch(descriptor, 0, bool)

    def _leave(self) -> None:
        """Send what is left, give up the lease, and hang up."""
        with contextlib.suppress(DatabaseError):
            if self._joined_at is not None:
                while self._database.has_unsent:
                    self._database.exchange(0)
                self._database.release(for_good=True)
        self._joined_at, self._listed = None, []
        self._database.connection.close()

    def _stop_taking_calls(self, error: PerdureError) -> None:
        self._ended = error
        self._pending.requeue()
        self._fail_queued(error)

    def _fail_queued(self, error: PerdureError) -> None:
        for pending in self._pending.drain():
            pending.reply.set_exception(type(error)(*error.args))
