"""A follower's calls that have no answer yet, kept so that the next owner can be asked too."""

import contextlib
import time
from collections import deque
from collections.abc import Iterator
from typing import Any

from msgspec.structs import replace

from perdure._base.pending import PendingRequests
from perdure.actors.protocol import calls, commands, queries
from perdure.storage.backends.lmdb.directory import Directory
from perdure.storage.backends.postgres.address import PostgresStore

WAITS = (queries.AwaitRun, queries.AwaitStep, queries.AwaitPurge, queries.ReadStream)


class PendingCall:
    """A call, and the reply that waits for it."""

    __slots__ = ("_had_room", "began", "call", "reply")

    def __init__(self, call: calls.Call[Any], reply: calls.Reply) -> None:
        self.call, self.reply = call, reply
        self.began = time.monotonic()
        self._had_room = False

    def remainder(self) -> calls.Call[Any]:
        """The call as it must be sent now, when an earlier owner may have done part of it."""
        call = self.call
        if isinstance(call, WAITS):
            return replace(call, timeout=max(call.timeout - (time.monotonic() - self.began), 0.0))
        if isinstance(call, commands.CopyStore) and _is_path(call.destination):
            with contextlib.suppress(OSError):  # the owner will say what is wrong with it
                return self._rest_of_backup(Directory(str(call.destination)))
        return call

    def _rest_of_backup(self, target: Directory) -> calls.Call[Any]:
        if not self._had_room:
            self._had_room = not (target.path.exists() and target.names())
        elif target.holds_store():
            target.in_doubt = True  # the owner may have died before its last sync
            target.settle()
            return commands.Flush()  # only the answer was lost, and this one's is the same
        else:
            target.discard_backup()
        return self.call


def _is_path(destination: str | None) -> bool:
    return destination is not None and PostgresStore._from_destination(destination) is None


class PendingCalls:
    """Calls that are queued, and calls that were sent to the present owner.

    Any thread may `add` or `drain`. All else is for the follower's thread.
    """

    def __init__(self) -> None:
        self.queued: deque[PendingCall] = deque()
        self.sent: PendingRequests[PendingCall] = PendingRequests()

    def __bool__(self) -> bool:
        return bool(self.queued or self.sent)

    def add(self, call: calls.Call[Any], reply: calls.Reply) -> None:
        self.queued.append(PendingCall(call, reply))

    def drain(self) -> Iterator[PendingCall]:
        """Take the queued calls, oldest first."""
        with contextlib.suppress(IndexError):
            while True:
                yield self.queued.popleft()

    def requeue(self) -> None:
        """Count nothing as sent any more. The order of the calls is kept."""
        self.queued.extendleft(reversed(list(self.sent.drain())))

    def fail(self, error: Exception) -> None:
        self.requeue()
        for pending in self.drain():
            pending.reply.set_exception(type(error)(*error.args))
