"""Serves what workers ask of the host itself: handling a log record, or a name in `__main__`."""

import contextlib
import queue
from collections.abc import Callable
from threading import Thread

from perdure._worker import logs, wire
from perdure._worker.code_loader import UnsendableClass, main_globals
from perdure._worker.shipping import dumps
from perdure.actors.core import logs as own_log

Job = tuple[wire.ServiceRequest, Callable[[wire.Served], object]]


def serve(request: wire.ServiceRequest) -> wire.Served:
    """A handler that raises, a missing name, or data that will not pickle gives no value."""
    with contextlib.suppress(BaseException):
        if isinstance(request, wire.Fetch):
            return wire.Served(request.request, _pickle_of(request.name))
        logs.replay(request.fields)
    return wire.Served(request.request, None)


def _pickle_of(name: str) -> bytes:
    value = main_globals()[name]
    try:
        return dumps(value)
    except Exception as error:
        if not isinstance(value, type):
            raise
        return dumps(UnsendableClass(f"the host cannot send its {name} to a worker: {error}"))


class HostServices:
    """Serves requests in order. That runs users' code, so it has a thread of its own."""

    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()  # gevent replaces the class
        self._thread: Thread | None = None

    def submit(self, request: wire.ServiceRequest, done: Callable[[wire.Served], object]) -> None:
        """Queue a request. `done` is called with the answer, on any thread."""
        if self._thread is None:
            thread = Thread(target=self._serve, name="perdure-services", daemon=True)
            try:
                thread.start()
            except RuntimeError as error:  # the worker must not be left waiting
                own_log.error("a worker's log record or request was dropped: %s", error)
                done(wire.Served(request.request, None))
                return
            self._thread = thread
        self._jobs.put((request, done))

    def close(self) -> None:
        if self._thread is not None:
            self._jobs.put(None)
            self._thread.join(1.0)

    def _serve(self) -> None:
        while (job := self._jobs.get()) is not None:
            job[1](serve(job[0]))
