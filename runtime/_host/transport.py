"""A host's transport, which sends calls to this process's role in a store."""

import atexit
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from perdure._client.transport import Transport, closed
from perdure._host import lock
from perdure._host.claim import claim
from perdure._host.config import OwnerConfig
from perdure._os import forks
from perdure.actors.protocol.calls import Call, Reply
from perdure.actors.protocol.commands import Register
from perdure.actors.protocol.queries import ReadStats
from perdure.storage.backends.lmdb.directory import Directory

# A forked child neither uses nor finalises what was its parent's.
_inherited: list[object] = []


class Role(Protocol):
    """A process's part in a store: a directory's owner or follower, or a replica."""

    @property
    def submit(self) -> Callable[[Call[Any], Reply], None]: ...

    @property
    def begin_closing(self) -> Callable[[float], None]: ...

    @property
    def join(self) -> Callable[[], None]: ...


class HostTransport(Transport):
    """It keeps the registered code, for whichever owner comes next, and starts anew after a fork.

    It is open once it has been made.
    """

    def __init__(self) -> None:
        self._role: Role | None = None
        self._joining = threading.RLock()
        self._closing = False
        self._may_own = self._could_own()
        atexit.register(self.close)
        forks.call_in_children(self._reset_in_child)
        try:
            self._open()
        except BaseException:
            self.close()
            raise

    def submit(self, call: Call[Any], reply: Reply) -> None:
        role = self._role or self._join_if_open()
        # The steps that closing waits for may still need the system to finish.
        if role is None or (self._closing and not self._is_in_step()):
            reply.set_exception(closed())
            return
        if type(call) is Register and call.code is not None:
            self._keep_code(call)
        role.submit(call, reply)

    def close(self, timeout: float = 0.0) -> None:
        with self._joining:
            self._closing = True
        if (role := self._role) is not None:
            role.begin_closing(timeout)
            if self._is_in_step() and self._may_own:
                return  # closing waits for this very step
            try:
                role.join()
            except BaseException:  # Ctrl-C: the steps get no more time
                role.begin_closing(0.0)
                role.join()
                raise
        atexit.unregister(self.close)
        forks.stop_calling(self._reset_in_child)

    @abstractmethod
    def _join(self) -> Role:
        """A role that finds the owner, or becomes it if `_may_own`."""

    @abstractmethod
    def _keep_code(self, registration: Register) -> None: ...

    @abstractmethod
    def _is_in_step(self) -> bool:
        """Whether the caller is one of the store's own steps, or was started by one."""

    def _could_own(self) -> bool:
        return not self._is_in_step()

    def _open(self) -> None:
        self.perform(ReadStats())

    def _join_if_open(self) -> Role | None:
        with self._joining:
            if self._role is None and not self._closing:
                self._role = self._join()
        return self._role

    def _reset_in_child(self) -> None:
        """A forked child joins at its first call, since most children never make one."""
        _inherited.append(self._role)
        self._role, self._joining = None, threading.RLock()
        self._may_own = self._may_own and self._could_own()


class DirectoryTransport(HostTransport):
    """The engine of a directory is in this process, or behind its owner's socket."""

    def __init__(
        self, directory: Directory, config: OwnerConfig, code: Iterable[Register] = ()
    ) -> None:
        self._directory, self._config = directory, config
        self._code = {registration.graph.workflow: registration for registration in code}
        lock.refuse_other_users(directory)
        directory.create()
        super().__init__()

    def _open(self) -> None:
        if self._may_own and not self._config.options.passive:
            self._role = claim(self._directory, self._config, self._code.values())
        if self._role is None:
            super()._open()

    def _join(self) -> Role:
        from perdure._host.follower import Follower  # which loads the engine; see `claim`

        config = self._config if self._may_own else None
        return Follower(self._directory, config, self._code.values())

    def _keep_code(self, registration: Register) -> None:
        self._code[registration.graph.workflow] = registration

    def _is_in_step(self) -> bool:
        return lock.is_in_step_of(self._directory)
