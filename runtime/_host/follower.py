"""The thread that takes a process's calls to whoever owns the directory, or makes it the owner."""

import threading
import time
from collections.abc import Callable, Iterable
from selectors import EVENT_READ, EVENT_WRITE
from typing import Any

from perdure._base.replies import Latch
from perdure._client.transport import closed
from perdure._host import sockets
from perdure._host.claim import claim
from perdure._host.config import OwnerConfig
from perdure._host.connection import OwnerConnection
from perdure._host.owner import Owner
from perdure._host.pending import PendingCalls
from perdure._os.poller import Poller
from perdure.actors.core import logs
from perdure.actors.protocol.calls import Call, Reply
from perdure.actors.protocol.commands import Register
from perdure.storage.backends.lmdb.directory import Directory
from perdure.storage.descriptors import occupy_standard_streams
from perdure.storage.errors import PerdureError, StorageError

SILENCE_TIMEOUT = 15.0  # how long calls wait without a sign of life from any owner
TICK = 0.5
RECONNECT_EVERY = 0.01
PASSIVE_CLAIM_DELAY = 0.25  # how long `connect` leaves a directory with no owner to the systems
PASSIVE_IDLE_TIMEOUT = 5.0
BACKOFF_AFTER_FAILURE = 5.0


class Follower:
    """Sends calls to the directory's owner, and claims the directory when it has none.

    With no `config` it never claims. With a passive one, it owns only while it has calls and no
    system wants to. It then calls its own engine through the socket, so that stepping down is an
    ordinary takeover.
    """

    def __init__(
        self, directory: Directory, config: OwnerConfig | None, code: Iterable[Register]
    ) -> None:
        self._directory, self._config, self._code = directory, config, code
        self._runs_steps = config is not None and not config.options.passive
        self._pending = PendingCalls()
        self._owner: Owner | None = None
        self._passive_owner: Owner | None = None
        self._closing_timeout: float | None = None
        self._may_claim_at = 0.0
        self._silence = 0.0  # the seconds for which calls have waited with no word from an owner
        self._has_heard = False  # in the latest wait
        self._owner_pid: int | None = None
        occupy_standard_streams()
        self._poller, self._ended = Poller(), Latch()
        self._has_left = False
        self._thread = threading.Thread(target=self._run, name="perdure-follower", daemon=True)
        self._thread.start()

    def submit(self, call: Call[Any], reply: Reply) -> None:
        if self._owner is not None:
            self._owner.submit(call, reply)
            return
        self._pending.add(call, reply)
        self._poller.wake()
        if self._has_left:
            self._hand_over()

    def begin_closing(self, timeout: float) -> None:
        self._closing_timeout = timeout
        self._poller.wake()
        if self._owner is not None:
            self._owner.begin_closing(timeout)

    def join(self) -> None:
        if threading.current_thread() is not self._thread:
            self._ended.wait()
            self._thread.join()
        if self._owner is not None:
            self._owner.join()

    def _run(self) -> None:
        try:
            while self._closing_timeout is None and self._owner is None:
                try:
                    self._connect_or_claim()
                except Exception as error:
                    self._give_up_for_now(error)
        finally:
            self._close_passive_owner()
            self._has_left = True
            self._pending.requeue()
            self._hand_over()
            if self._owner is not None and self._closing_timeout is not None:
                self._owner.begin_closing(self._closing_timeout)
            self._poller.close()
            self._ended.open()

    def _connect_or_claim(self) -> None:
        if not (self._runs_steps or self._pending):
            self._wait(TICK, self._has_calls)
        elif (channel := sockets.connect(self._directory)) is not None:
            try:
                self._exchange(channel)
            except OSError:  # the owner has gone
                self._silence = 0.0
            finally:
                self._poller.watch(channel.descriptor, 0, channel.close)
                channel.close()
                self._pending.requeue()
                self._close_passive_owner()
            self._may_claim_at = time.monotonic() + (
                0.0 if self._runs_steps else PASSIVE_CLAIM_DELAY
            )
        elif not self._claim():
            self._owner_pid = None
            self._wait(RECONNECT_EVERY, lambda: False)

    def _claim(self) -> bool:
        if self._config is None or time.monotonic() < self._may_claim_at:
            return False
        self._close_passive_owner()
        owner = claim(self._directory, self._config, list(self._code))
        if self._runs_steps:
            self._owner = owner
        else:
            self._passive_owner = owner
        return owner is not None

    def _exchange(self, channel: sockets.Channel) -> None:
        """Talk to one owner, until closing or until this process's passive one is not needed."""

        def receive() -> None:
            self._has_heard = connection.receive()
            self._owner_pid = connection.owner_pid

        connection = OwnerConnection(channel, self._pending, self._code, self._runs_steps)
        needed_at = time.monotonic()
        while self._closing_timeout is None:
            connection.send()
            if self._pending:
                needed_at = time.monotonic()
            elif self._passive_owner and time.monotonic() - needed_at > PASSIVE_IDLE_TIMEOUT:
                return
            events = EVENT_READ | (EVENT_WRITE if channel.unsent else 0)
            self._poller.watch(channel.descriptor, events, receive)
            self._wait(TICK, connection.has_calls_to_send)

    def _wait(self, longest: float, has_work: Callable[[], bool]) -> None:
        """Poll once. Raises when calls have waited too long with no word from an owner."""
        began, had_calls, self._has_heard = time.monotonic(), self._has_calls(), False
        self._poller.poll(longest, lambda: self._closing_timeout is not None or has_work())
        if self._has_heard:
            self._silence = 0.0
        elif had_calls:
            # Capped, since a time in which this process stood still is not the owner's fault.
            self._silence += min(time.monotonic() - began, longest)
            if self._silence >= SILENCE_TIMEOUT:
                raise self._overdue()

    def _has_calls(self) -> bool:
        return bool(self._pending)

    def _overdue(self) -> StorageError:
        who = "no owner" if self._owner_pid is None else f"process {self._owner_pid}, the owner"
        return StorageError(
            f"nothing was heard from {who} of {self._directory.path} for "
            f"{SILENCE_TIMEOUT:g} s, so the call is not known to have happened; resume or kill a "
            "frozen owner, and repeat it"
        )

    def _give_up_for_now(self, error: Exception) -> None:
        if not isinstance(error, PerdureError):
            error = StorageError(f"cannot reach the owner of {self._directory.path}: {error!r}")
        self._silence = 0.0
        if self._pending:  # with no backoff, since a frozen owner may be killed at any moment
            self._pending.fail(error)
        else:
            logs.error("cannot follow or take over %s: %s", self._directory.path, error)
            self._wait(BACKOFF_AFTER_FAILURE, self._has_calls)

    def _close_passive_owner(self) -> None:
        if self._passive_owner is not None:
            self._passive_owner.close()
            self._passive_owner = None

    def _hand_over(self) -> None:
        """Once the thread has ended: pass the calls to this process's owner, or fail them."""
        for pending in self._pending.drain():
            if self._owner is None:
                pending.reply.set_exception(closed())
            else:
                self._owner.submit(pending.remainder(), pending.reply)
