"""What workers ask of the host itself. It runs users' code, so it has a thread of its own."""

import contextlib
from collections.abc import Callable
from queue import SimpleQueue
from threading import Thread

from perdure._shipping import dumps
from perdure._worker import logs, wire
from perdure._worker.library import UnsendableClass, main_globals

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
        self._jobs: SimpleQueue[Job | None] = SimpleQueue()
        self._thread: Thread | None = None

    def submit(self, request: wire.Log | wire.Fetch, done: Callable[[wire.Served], object]) -> None:
        self._jobs.put((request, done))
        if self._thread is None:
            self._thread = Thread(target=self._serve, name="perdure-services", daemon=True)
            self._thread.start()

    def close(self) -> None:
        if self._thread is not None:
            self._jobs.put(None)
            self._thread.join(1.0)

    def _serve(self) -> None:
        while (job := self._jobs.get()) is not None:
            job[1](serve(job[0]))
