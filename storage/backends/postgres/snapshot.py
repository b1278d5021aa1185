"""Reads a store as it is at one moment, from any process, whether or not it has an owner."""

import contextlib
from collections.abc import Iterator

from perdure.storage.backends.postgres.address import PostgresStore
from perdure.storage.backends.postgres.connection import Connection, Parameter, Rows, within
from perdure.storage.backends.postgres.records import RecordReader
from perdure.storage.backends.protocol import Reader

TIME_TO_READ = 60.0


@contextlib.contextmanager
def snapshot_of(store: PostgresStore) -> Iterator[Reader]:
    """It writes nothing to `store`, and holds up nothing there but a compaction."""

    def read(function: str, /, *arguments: Parameter) -> Rows:
        return connection.call(function, *arguments, time_left=within(TIME_TO_READ))

    # The lock comes before the snapshot, which would see nothing in a table that is swapped later.
    begin = "BEGIN ISOLATION LEVEL REPEATABLE READ READ ONLY; LOCK {0}.records, {0}.batches "
    begin = begin.format(store._quoted_schema) + "IN ACCESS SHARE MODE"
    with contextlib.closing(Connection(store)) as connection:
        connection.execute(begin, None, within(TIME_TO_READ))
        yield RecordReader(read)
