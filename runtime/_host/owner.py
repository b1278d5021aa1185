"""Owning a directory: holding its lock, and running its engine in this process."""

import atexit
import contextlib
import fcntl
import os
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

from perdure import _forks
from perdure._executors.protocol import TaskExecutor
from perdure._host.dispatcher import Dispatcher
from perdure._host.link import Link
from perdure._replies import BlockingReply
from perdure.actors.calls import Call, Register, Reply
from perdure.actors.engine import Options
from perdure.storage.directory import Directory, writing
from perdure.storage.errors import StorageError
from perdure.storage.lmdb_backend import LmdbBackend


class Owner(Link):
    def __init__(
        self,
        directory: Directory,
        executors: Mapping[str, TaskExecutor],
        options: Options,
        registrations: Iterable[Register],
    ) -> None:
        directory.create()
        with contextlib.ExitStack() as on_failure:
            unlock = partial(_forks.close, _lock(directory))
            on_failure.callback(unlock)
            backend = LmdbBackend.open(directory)
            on_failure.callback(backend.close)
            self._dispatcher = Dispatcher(backend, executors, options, unlock)
            recovered = BlockingReply()
            self._dispatcher.start(registrations, recovered)
            on_failure.pop_all()
            on_failure.callback(self.close, 0.0)
            with contextlib.suppress(StorageError):  # on a full disk, reads work all the same
                recovered.wait()
            on_failure.pop_all()
        atexit.register(self.close)

    def submit(self, call: Call[Any], reply: Reply) -> None:
        self._dispatcher.engine.call(call, reply)

    def close(self, timeout: float = 0.0) -> None:
        atexit.unregister(self.close)
        self._dispatcher.close(timeout)


def _lock(directory: Directory) -> int:
    with writing(directory.path):
        lock = os.open(directory.path / "owner.lock", os.O_RDWR | os.O_CREAT, 0o600)
    _forks.keep_from_forks(lock)
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        _forks.close(lock)
        raise StorageError(f"{directory.path} is open in another system") from None
    return lock
