"""A worker's channel to its host, which all of its threads share."""

import os
import threading
from collections.abc import Callable

from perdure._base.errors import StepMisuse
from perdure._base.pending import PendingRequests
from perdure._base.replies import BlockingReply
from perdure._os.framing import put_message
from perdure._os.own_group import kill_own_group
from perdure._worker import wire
from perdure.actors.protocol import tasks


class HostChannel:
    """Writes reports and requests to the host, blocking if the pipe is full.

    `listener` is the thread that passes the host's answers to `deliver`.
    """

    def __init__(self, descriptor: int, listener: threading.Thread) -> None:
        self.in_fork = False  # a step's forked child, whose copy of the channel leads nowhere
        self._descriptor = descriptor
        self._listener = listener
        self._unsent = bytearray()
        self._held_back: tasks.Began | None = None
        # Re-entrant, since a signal handler or a finaliser may log at any point.
        self._lock = threading.RLock()
        self._writing = False
        self._is_answered = True
        self._pending: PendingRequests[BlockingReply] = PendingRequests()
        os.register_at_fork(after_in_child=self._disable_in_fork)

    def hold_back(self, began: tasks.Began) -> None:
        """Have a plain step's `Began` go only with the next message."""
        self._held_back = began

    def buffer(self, ended: tasks.Ended) -> None:
        """Have a plain step's outcome go with the next message or `flush`."""
        with self._lock:
            if (began := self._held_back) is not None:
                ended.worker, self._held_back = began.worker, None
            put_message(self._unsent, ended)

    def send(self, message: tasks.Message) -> None:
        if not self.in_fork:
            with self._lock:
                if (began := self._held_back) is not None:
                    self._held_back = None
                    put_message(self._unsent, began)
                put_message(self._unsent, message)
                self._write()
        elif isinstance(message, tasks.Asked):
            raise StepMisuse("a step's forked child cannot use ctx for this; do it before the fork")

    def flush(self) -> None:
        if self._unsent:
            with self._lock:
                self._write()

    def ask(self, question: Callable[[int], tasks.Message]) -> bytes | None:
        """The host's answer; or None, if this thread is one that the answer would depend on."""
        request = self._pending.add(reply := BlockingReply())
        with self._lock:
            self.send(question(request))
            if self.in_fork or self._writing or threading.current_thread() is self._listener:
                return None
        if not self._is_answered:
            return None
        return reply.wait()  # type: ignore[no-any-return]

    def deliver(self, served: wire.Served) -> None:
        if (reply := self._pending.pop(served.request)) is not None:
            reply.set_result(served.value)

    def expect_no_answers(self) -> None:
        """A host that is closing still takes log records, but answers nothing."""
        self._is_answered = False
        for reply in self._pending.drain():
            reply.set_result(None)

    def _write(self) -> None:
        if self._writing:  # further up this thread's stack, where the rest will be written too
            return
        self._writing = True
        try:
            while self._unsent:
                del self._unsent[: os.write(self._descriptor, self._unsent)]
        except BrokenPipeError:
            kill_own_group()
        finally:
            self._writing = False

    def _disable_in_fork(self) -> None:
        self.in_fork, self._lock = True, threading.RLock()
