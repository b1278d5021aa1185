"""The transport to the engine of a store in PostgreSQL, whichever replica has it just now."""

import contextlib
from collections.abc import Iterable
from functools import partial
from threading import Thread
from typing import Any

from perdure._client.transport import ReplicaView, closed
from perdure._client.within import Inbox, Insert
from perdure._host.cluster.local import LocalCode
from perdure._host.cluster.replica import Replica
from perdure._host.config import OwnerConfig
from perdure._host.transport import HostTransport, Role
from perdure._os import lock_marks
from perdure.actors.core.replies import answer
from perdure.actors.protocol.calls import Call, Reply
from perdure.actors.protocol.commands import CollectGarbage, CopyStore, Register
from perdure.storage.backends.backups import begin_backup
from perdure.storage.backends.postgres import schema
from perdure.storage.backends.postgres.address import PostgresStore
from perdure.storage.backends.postgres.connection import Connection
from perdure.storage.backends.postgres.snapshot import snapshot_of
from perdure.storage.copy import copy_whole


class ClusterTransport(HostTransport):
    """Sends calls to this process's `Replica`."""

    def __init__(
        self, store: PostgresStore, config: OwnerConfig, code: Iterable[Register] = ()
    ) -> None:
        with contextlib.closing(Connection(store)) as connection:
            self._identity = schema.find_or_create(store, connection)
        self._store, self._options = store, config.options
        self._code = LocalCode(config.executors)
        for registration in code:
            self._code.add(registration)
        super().__init__()

    def submit(self, call: Call[Any], reply: Reply) -> None:
        if type(call) is CopyStore and call.destination is not None:
            back_up = partial(self._back_up, call.destination, reply)
            Thread(target=back_up, name="perdure-backup", daemon=True).start()
        else:
            super().submit(call, reply)

    def perform(self, call: Call[Any] | Insert, /) -> Any:
        return call.perform() if isinstance(call, Insert) else super().perform(call)

    async def perform_async(self, call: Call[Any] | Insert, /) -> Any:
        if isinstance(call, Insert):
            return await call.perform_async()
        return await super().perform_async(call)

    def inbox(self) -> Inbox:
        if self._closing:
            raise closed()
        return Inbox(self._store._schema, self._store._quoted_schema, *self._identity)

    def replicas(self) -> list[ReplicaView]:
        return self._role.replicas() if isinstance(self._role, Replica) else []

    def _back_up(self, destination: str, reply: Reply) -> None:
        """This process makes the copy, since a path means a place on its machine."""
        outcome = None
        try:
            self.perform(CollectGarbage())
            with snapshot_of(self._store) as source:
                copy_whole(source, begin_backup(None, destination))
        except Exception as error:
            outcome = error
        answer(reply, outcome)

    def _keep_code(self, registration: Register) -> None:
        self._code.add(registration)

    def _is_in_step(self) -> bool:
        return self._code.mark in lock_marks.current()

    def _could_own(self) -> bool:
        return not any(lock_marks.current())

    def _join(self) -> Role:
        return Replica(self._store, self._options if self._may_own else None, self._code)
