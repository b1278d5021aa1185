"""The thread that takes a process's calls to whoever owns the directory, or makes it the owner."""

import contextlib
import select
import threading
import time
from collections.abc import Iterable
from typing import Any

from perdure._base.replies import Latch
from perdure._client.transport import closed
from perdure._host import sockets
from perdure._host.connection import Visit
from perdure._host.owner import Owner, Terms
from perdure._host.pending import Unanswered
from perdure._os.wakeup import Bell
from perdure.actors.core import logs
from perdure.actors.protocol.calls import Call, Reply
from perdure.actors.protocol.commands import Register
from perdure.storage.backends.lmdb.directory import Directory
from perdure.storage.descriptors import occupy_standard_streams
from perdure.storage.errors import PerdureError, StorageError

PATIENCE = 15.0  # how long calls wait without a sign of life from any owner
TICK = 0.5
LOOK_AGAIN_AFTER = 0.01
HEIRS_GO_FIRST = 0.25  # how long a connection leaves a vacant directory to the systems
CARETAKER_LINGERS = 5.0
REST_AFTER_FAILURE = 5.0


class Follower:
    """With no `terms` it never owns. With passive ones it is a caretaker while nobody else owns.

    A caretaker calls its own engine through the socket, so that giving way is just a takeover.
    """

    def __init__(self, directory: Directory, terms: Terms | None, code: Iterable[Register]) -> None:
        self._directory, self._terms, self._code = directory, terms, code
        self._is_heir = terms is not None and not terms.options.passive
        self._unanswered = Unanswered()
        self._successor: Owner | None = None
        self._caretaker: Owner | None = None
        self._closing_timeout: float | None = None
        self._may_claim_at = 0.0
        self._silence = 0.0
        self._owner_pid: int | None = None
        occupy_standard_streams()
        self._bell, self._ended = Bell(), Latch()
        self._has_left = False
        self._thread = threading.Thread(target=self._run, name="perdure-follower", daemon=True)
        self._thread.start()

    def submit(self, call: Call[Any], reply: Reply) -> None:
        if self._successor is not None:
            self._successor.submit(call, reply)
            return
        self._unanswered.add(call, reply)
        self._bell.ring()
        if self._has_left:
            self._hand_over()

    def begin_closing(self, timeout: float) -> None:
        self._closing_timeout = timeout
        self._bell.ring()
        if self._successor is not None:
            self._successor.begin_closing(timeout)

    def join(self) -> None:
        if threading.current_thread() is not self._thread:
            self._ended.wait()
            self._thread.join()
        if self._successor is not None:
            self._successor.join()

    def _run(self) -> None:
        try:
            while self._closing_timeout is None and self._successor is None:
                try:
                    self._seek()
                except Exception as error:
                    self._give_up_for_now(error)
        finally:
            self._stop_caretaking()
            self._has_left = True
            self._unanswered.take_back()
            self._hand_over()
            if self._successor is not None and self._closing_timeout is not None:
                self._successor.begin_closing(self._closing_timeout)
            self._bell.close()
            self._ended.open()

    def _seek(self) -> None:
        if not (self._is_heir or self._unanswered):
            self._sleep(TICK, until_called=True)
        elif (channel := sockets.dial(self._directory)) is not None:
            try:
                with contextlib.suppress(OSError):  # the owner has gone
                    self._visit(channel)
            finally:
                channel.close()
                self._unanswered.take_back()
                self._stop_caretaking()
            self._may_claim_at = time.monotonic() + (0.0 if self._is_heir else HEIRS_GO_FIRST)
        elif not self._claim():
            self._owner_pid = None
            self._sleep(LOOK_AGAIN_AFTER)

    def _claim(self) -> bool:
        if self._terms is None or time.monotonic() < self._may_claim_at:
            return False
        self._stop_caretaking()
        owner = Owner.claim(self._directory, self._terms, list(self._code))
        if self._is_heir:
            self._successor = owner
        else:
            self._caretaker = owner
        return owner is not None

    def _visit(self, channel: sockets.Channel) -> None:
        visit = Visit(channel, self._unanswered, self._code, self._is_heir)
        needed_at = time.monotonic()
        while self._closing_timeout is None:
            self._bell.is_heeded = True
            visit.speak()
            if self._unanswered:
                needed_at = time.monotonic()
            elif self._caretaker and time.monotonic() - needed_at > CARETAKER_LINGERS:
                return
            if self._sleep(TICK, channel):
                self._silence = 0.0
                visit.listen()
                self._owner_pid = visit.owner_pid

    def _sleep(
        self, longest: float, channel: sockets.Channel | None = None, *, until_called: bool = False
    ) -> bool:
        """True if there is something to read. Raises once the owner is overdue."""
        poll, began = select.poll(), time.monotonic()
        poll.register(self._bell.descriptor, select.POLLIN)
        if channel is not None:
            poll.register(channel.descriptor, select.POLLIN | select.POLLOUT * bool(channel.unsent))
        self._bell.is_heeded = True
        if self._closing_timeout is not None or (until_called and self._unanswered):
            return False
        was_waiting = bool(self._unanswered)
        ready = dict(poll.poll(1000 * longest))
        self._bell.is_heeded = False
        if ready.pop(self._bell.descriptor, None):
            self._bell.silence()
        if any(events & ~select.POLLOUT for events in ready.values()):
            return True
        # Capped, since a time in which this process itself stood still is not the owner's fault.
        self._silence += min(time.monotonic() - began, longest) if was_waiting else 0.0
        if self._silence >= PATIENCE:
            raise self._overdue()
        return False

    def _overdue(self) -> StorageError:
        who = "no owner" if self._owner_pid is None else f"process {self._owner_pid}, the owner"
        return StorageError(
            f"nothing was heard from {who} of {self._directory.path} for {PATIENCE:g} s, so the "
            "call is not known to have happened; resume or kill a frozen owner, and repeat it"
        )

    def _give_up_for_now(self, error: Exception) -> None:
        if not isinstance(error, PerdureError):
            error = StorageError(f"cannot reach the owner of {self._directory.path}: {error!r}")
        self._silence = 0.0
        if self._unanswered:  # with no rest, since a frozen owner may be killed at any moment
            self._unanswered.fail(error)
        else:
            logs.error("cannot follow or take over %s: %s", self._directory.path, error)
            self._sleep(REST_AFTER_FAILURE, until_called=True)

    def _stop_caretaking(self) -> None:
        if self._caretaker is not None:
            self._caretaker.close()
            self._caretaker = None

    def _hand_over(self) -> None:
        for pending in self._unanswered.drain():
            if self._successor is None:
                pending.reply.set_exception(closed())
            else:
                self._successor.submit(pending.what_is_left(), pending.reply)
