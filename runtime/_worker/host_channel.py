"""A worker's line to its host, which all of its threads share."""

import itertools
import os
import signal
import threading
from collections.abc import Callable
from typing import NoReturn

from perdure._base.errors import StepMisuse
from perdure._base.replies import BlockingReply
from perdure._worker import wire
from perdure.actors.protocol import tasks


class Line:
    """`listener` is the thread that passes the host's answers to `deliver`."""

    def __init__(self, descriptor: int, listener: threading.Thread) -> None:
        self.in_fork = False  # a step's forked child, whose copy of the line leads nowhere
        self._descriptor = descriptor
        self._listener = listener
        self._unsent = bytearray()
        # Re-entrant, since a signal handler or a finaliser may log at any point.
        self._lock = threading.RLock()
        self._writing = False
        self._is_answered = True
        self._requests = itertools.count()
        self._awaited: dict[int, BlockingReply] = {}
        os.register_at_fork(after_in_child=self._cut)

    def hold(self, message: tasks.Message) -> None:
        """Have the message go with the next one."""
        with self._lock:
            wire.frame_into(self._unsent, message)

    def send(self, message: tasks.Message) -> None:
        if not self.in_fork:
            with self._lock:
                wire.frame_into(self._unsent, message)
                self._write()
        elif isinstance(message, tasks.Asked):
            raise StepMisuse("a step's forked child cannot use ctx for this; do it before the fork")

    def flush(self) -> None:
        with self._lock:
            self._write()

    def ask(self, question: Callable[[int], tasks.Message]) -> bytes | None:
        """The host's answer; or None, if this thread is one that the answer would depend on."""
        request, reply = next(self._requests), BlockingReply()
        self._awaited[request] = reply
        with self._lock:
            self.send(question(request))
            if self.in_fork or self._writing or threading.current_thread() is self._listener:
                return None
        if not self._is_answered:
            return None
        return reply.wait()  # type: ignore[no-any-return]

    def deliver(self, served: wire.Served) -> None:
        if (reply := self._awaited.pop(served.request, None)) is not None:
            reply.set_result(served.value)

    def expect_no_answers(self) -> None:
        """A host that is closing still takes log records, but answers nothing."""
        self._is_answered = False
        for request in list(self._awaited):
            self.deliver(wire.Served(request, None))

    def _write(self) -> None:
        if self._writing:  # further up this thread's stack, where the rest will be written too
            return
        self._writing = True
        try:
            while self._unsent:
                del self._unsent[: os.write(self._descriptor, self._unsent)]
        except BrokenPipeError:
            follow_the_host()
        finally:
            self._writing = False

    def _cut(self) -> None:
        self.in_fork, self._lock = True, threading.RLock()


def follow_the_host() -> NoReturn:
    """The host is dead, so end this worker and all that it has started."""
    os.killpg(0, signal.SIGKILL)
    raise SystemExit
