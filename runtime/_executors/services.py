"""What workers ask of the host itself. It runs users' code, so it has a thread of its own."""

import contextlib
import queue
from collections.abc import Callable
from threading import Thread

from perdure._worker import logs, wire
from perdure._worker.code_loader import UnsendableClass, main_globals
from perdure._worker.shipping import dumps
from perdure.actors.core import logs as own_log

Job = tuple[wire.Log | wire.Fetch, Callable[[wire.Served], object]]


def serve(request: wire.Log | wire.Fetch) -> wire.Served:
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


class Services:
    def __init__(self) -> None:
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()  # gevent replaces the class
        self._thread: Thread | None = None

    def submit(self, request: wire.Log | wire.Fetch, done: Callable[[wire.Served], object]) -> None:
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
