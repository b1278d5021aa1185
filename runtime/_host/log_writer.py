"""The thread that writes the dispatcher's log records."""

import contextlib
import queue
from threading import Thread, current_thread

from perdure.actors.core import logs

MOST_WAITING = 10_000  # records; a handler that hangs must not fill the memory
TIME_TO_FINISH = 5.0


class LogWriter:
    """Writes records in order, on a thread that starts with the first. `add` never blocks."""

    def __init__(self) -> None:
        # Looked up now, since gevent may have replaced the class after this module was imported.
        self._waiting: queue.SimpleQueue[logs.Write | None] = queue.SimpleQueue()
        self._thread: Thread | None = None
        self._dropped = 0

    def add(self, write: logs.Write) -> None:
        if self._waiting.qsize() >= MOST_WAITING:
            self._dropped += 1
            return
        self._waiting.put(write)
        if self._thread is None:
            with contextlib.suppress(RuntimeError):  # no thread is to be had; the next one tries
                thread = Thread(target=self._serve, name="perdure-log", daemon=True)
                thread.start()
                self._thread = thread

    def close(self) -> None:
        """Have the thread end once it has written all that waits."""
        self._waiting.put(None)

    def join(self) -> None:
        # A handler may close its system.
        if self._thread is not None and self._thread is not current_thread():
            self._thread.join(TIME_TO_FINISH)

    def _serve(self) -> None:
        reported = 0
        while (write := self._waiting.get()) is not None:
            with contextlib.suppress(BaseException):  # a handler that raises loses its own record
                write()
                if self._dropped > reported and self._waiting.qsize() <= 1:
                    missed, reported = self._dropped - reported, self._dropped
                    logs.error("%d records were dropped, since a log handler is too slow", missed)
