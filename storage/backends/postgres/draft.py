"""A copy in progress: the table `draft`, which becomes `records` when it is complete."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from typing import Protocol

from perdure.storage.backends.postgres import schema
from perdure.storage.backends.postgres.address import PostgresStore
from perdure.storage.backends.postgres.connection import Connection, Parameter, within
from perdure.storage.backends.postgres.records import columns
from perdure.storage.backends.protocol import Batch
from perdure.storage.errors import LeaseLost, StorageError

TIME_TO_WRITE = 60.0


class Write(Protocol):
    """Calls a function of the schema, with the caller's epoch before the arguments."""

    def __call__(self, function: str, /, *arguments: Parameter, size: int = 0) -> None: ...


class TableDraft:
    """The `Draft` of a schema. To finish, it calls `install` with its format."""

    def __init__(self, write: Write, steps: Iterator[int], install: Callable[[int], None]) -> None:
        self._write, self._steps, self._install = write, steps, install

    def clear(self) -> None:
        self._write("clear_draft", next(self._steps))

    def commit(self, batch: Batch) -> None:
        if batch:
            keys, values, deleted = columns(batch)
            size = sum(map(len, values))
            self._write("write_draft", next(self._steps), keys, values, deleted, size=size)

    def finish(self, format_version: int) -> None:
        self._install(format_version)

    def abandon(self) -> None:
        with contextlib.suppress(StorageError, LeaseLost):  # the next draft begins by clearing it
            self.clear()


class NewStore(TableDraft):
    """A draft that becomes a store of its own. Until then no system opens its schema."""

    def __init__(self, store: PostgresStore) -> None:
        super().__init__(self._call, itertools.count(1), self._make_whole)
        self._connection = connection = Connection(store)
        try:
            schema.find_or_create(store, connection, for_copy=True)
            claimed = connection.call("claim_for_copy", time_left=within(TIME_TO_WRITE))
            if not claimed:
                raise ValueError(f"{store} is not empty; back up into a new schema or database")
            self._epoch: int = claimed[0][0]
            self.clear()
        except BaseException:
            connection.close()
            raise

    def abandon(self) -> None:
        super().abandon()
        self._connection.close()

    def _call(self, function: str, /, *arguments: Parameter, size: int = 0) -> None:
        self._connection.call(function, self._epoch, *arguments, time_left=within(TIME_TO_WRITE))

    def _make_whole(self, format_version: int) -> None:
        self._call("install_draft", next(self._steps), 0, format_version)
        self._connection.close()
