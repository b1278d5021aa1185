"""Owning a directory: holding its lock, running its engine, and answering its socket."""

import contextlib
from collections.abc import Iterable
from functools import cache

from perdure._base.replies import BlockingReply
from perdure._executors.guard import GuardedExecutors
from perdure._host import lock
from perdure._host.config import OwnerConfig
from perdure._host.dispatcher import Dispatcher
from perdure._host.server import Server
from perdure._os import forks
from perdure.actors.protocol.commands import Register
from perdure.storage import descriptors
from perdure.storage.backends.lmdb.backend import DirectoryBackend
from perdure.storage.backends.lmdb.directory import Directory
from perdure.storage.errors import StorageError

REPAIR_EVERY = 1.0  # how soon a deleted lock file or socket is made anew


class Owner:
    """The handle on a running dispatcher, in the process that holds the directory's lock."""

    def __init__(
        self,
        directory: Directory,
        held: lock.Lock,
        config: OwnerConfig,
        code: Iterable[Register],
        taken: contextlib.ExitStack,
    ) -> None:
        """Recover the store. It takes over `taken`, which gives back the lock if opening fails."""
        recovered = BlockingReply()
        dispatcher = _start(directory, held, config, code, taken, recovered)
        self.submit = dispatcher.engine.call
        self.begin_closing = dispatcher.begin_closing
        self.join = dispatcher.join
        try:
            with contextlib.suppress(StorageError):  # on a full disk, reads work all the same
                recovered.wait()
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self.begin_closing(0.0)
        self.join()


@cache
def _keep_stores_from_forks() -> None:
    """Also from a fork that could not wait for the store to be at rest."""
    forks.call_in_children(descriptors.revoke_all)


def _start(
    directory: Directory,
    held: lock.Lock,
    config: OwnerConfig,
    code: Iterable[Register],
    taken: contextlib.ExitStack,
    recovered: BlockingReply,
) -> Dispatcher:
    """Once its thread runs, the dispatcher gives back all that was taken here."""

    def release() -> None:
        guard.unregister()
        server.stop_listening()
        lock.release(held)
        server.close_connections()

    def repair() -> None:
        if backend.is_in_place():  # which renews the lock
            server.listen_again_if_deleted()
        dispatcher.call_later(REPAIR_EVERY, repair)

    _keep_stores_from_forks()
    guard = forks.ForkGuard()
    with guard.in_use, contextlib.ExitStack() as on_failure:
        on_failure.callback(guard.unregister)
        on_failure.push(taken.pop_all())
        backend = DirectoryBackend.open(directory)
        on_failure.callback(backend.close)
        guard.release_in_child, backend.holds_lock = backend.disown, held.renew
        server = Server(directory, config.worker_init)
        on_failure.callback(server.stop_listening)
        executors = GuardedExecutors(config.executors)
        dispatcher = Dispatcher(
            backend, executors, config.options, held.descriptor, guard.in_use, release
        )
        on_failure.callback(dispatcher.release)
        server.open(dispatcher)
        dispatcher.call_later(REPAIR_EVERY, repair)
        dispatcher.engine.open(code, recovered)
        undo = on_failure.pop_all()
    try:
        dispatcher.start()
    except RuntimeError:  # there is no thread to be had
        undo.close()
        raise
    return dispatcher
