"""The transport to a directory's engine, which is in this process or behind the owner's socket."""

import atexit
import threading
from collections.abc import Iterable
from typing import Any

from perdure._base.replies import BlockingReply
from perdure._client.transport import Transport, closed
from perdure._host import lock
from perdure._host.follower import Follower
from perdure._host.owner import Owner, OwnerConfig
from perdure._os import forks
from perdure.actors.protocol.calls import Call, Reply
from perdure.actors.protocol.commands import Register
from perdure.actors.protocol.queries import ReadStats
from perdure.storage.backends.lmdb.directory import Directory

# A forked child neither uses nor finalises what was its parent's.
_inherited: list[object] = []


class DirectoryTransport(Transport):
    """Sends calls to this process's role in the directory: its owner, or a follower.

    It keeps the registered code, for whichever owner comes next, and starts anew after a fork.
    """

    def __init__(
        self, directory: Directory, config: OwnerConfig, code: Iterable[Register] = ()
    ) -> None:
        self._directory, self._config = directory, config
        self._code = {registration.graph.workflow: registration for registration in code}
        self._role: Owner | Follower | None = None
        self._joining = threading.RLock()
        self._closing = False
        self._may_own = not lock.is_in_step_of(directory)
        lock.refuse_other_users(directory)
        directory.create()
        atexit.register(self.close)
        forks.call_in_children(self._reset_in_child)
        try:
            self._open()
        except BaseException:
            self.close()
            raise

    def submit(self, call: Call[Any], reply: Reply) -> None:
        role = self._role or self._follow()
        # The steps that closing waits for may still need the system to finish.
        if role is None or (self._closing and not lock.is_in_step_of(self._directory)):
            reply.set_exception(closed())
            return
        if type(call) is Register and call.code is not None:
            self._code[call.graph.workflow] = call
        role.submit(call, reply)

    def close(self, timeout: float = 0.0) -> None:
        with self._joining:
            self._closing = True
        if (role := self._role) is not None:
            role.begin_closing(timeout)
            if lock.is_in_step_of(self._directory) and self._may_own:
                return  # closing waits for this very step
            try:
                role.join()
            except BaseException:  # Ctrl-C: the steps get no more time
                role.begin_closing(0.0)
                role.join()
                raise
        atexit.unregister(self.close)
        forks.stop_calling(self._reset_in_child)

    def _open(self) -> None:
        if self._may_own and not self._config.options.passive:
            self._role = Owner.claim(self._directory, self._config, self._code.values())
        if self._role is None:
            self.submit(ReadStats(), reached := BlockingReply())
            reached.wait()

    def _follow(self) -> Owner | Follower | None:
        with self._joining:
            if self._role is None and not self._closing:
                config = self._config if self._may_own else None
                self._role = Follower(self._directory, config, self._code.values())
        return self._role

    def _reset_in_child(self) -> None:
        """A forked child joins at its first call, since most children never make one."""
        _inherited.append(self._role)
        self._role, self._joining = None, threading.RLock()
        self._may_own = self._may_own and not lock.is_in_step_of(self._directory)
