"""Looking inside a store in PostgreSQL, past the engine."""

import contextlib
import time

from perdure.storage.backends.postgres import schema
from perdure.storage.backends.postgres.backend import PostgresBackend
from perdure.storage.backends.postgres.connection import Connection, within
from perdure.storage.backends.postgres.lease import Lease
from tests.postgres.flows import query
from tests.postgres.servers import database_of, server_of

HOLDER, LONG = "the test", 3600.0
USERS_FILES = "[1-9][0-9][0-9][0-9][0-9]*"  # not the catalogue, which holds any short text
VALUE_COLUMNS = {"records": "key || value", "batches": "body", "inbox": "body", "messages": "body"}


def take_over(store):
    with contextlib.closing(Connection(store)) as connection:
        schema.find_or_create(store, connection)
        [(epoch,)] = connection.call("claim", HOLDER, LONG, time_left=within(30))
    return PostgresBackend(store, Lease(epoch, LONG, time.monotonic()))


@contextlib.contextmanager
def borrowed(store):
    """The backend, whose lease is given up again afterwards."""
    with contextlib.closing(take_over(store)) as backend:
        yield backend
    with contextlib.closing(Connection(store)) as connection:
        connection.call("release", HOLDER, True, time_left=within(30))


def exists(url):
    return bool(query(url, "SELECT 1 FROM pg_namespace WHERE nspname = 'perdure'"))


def files_holding(url, content):
    """Files show dead rows too. Tables are asked as well, since large values are compressed."""
    server = server_of(url)
    [(oid,)] = server.admin("SELECT oid FROM pg_database WHERE datname = %s", [database_of(url)])
    server.admin("CHECKPOINT")
    files = (server.folder / "data" / "base" / str(oid)).glob(USERS_FILES)
    return [file.name for file in files if content in file.read_bytes()] + [
        table
        for table, column in VALUE_COLUMNS.items()
        if query(url, f"SELECT 1 FROM perdure.{table} WHERE position(%s IN {column}) > 0", content)
    ]


def size(url):
    stored = "SELECT pg_total_relation_size('perdure.records')"
    return query(url, f"{stored} + pg_total_relation_size('perdure.batches')")[0][0]
