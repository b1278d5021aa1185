"""Finds a store's schema, creates it if need be, and refuses one that this release cannot use."""

import contextlib
from importlib import resources
from typing import NamedTuple

from perdure.storage.backends.postgres.address import PostgresStore
from perdure.storage.backends.postgres.connection import Connection, DatabaseError, within
from perdure.storage.backends.protocol import NEWEST_FORMAT
from perdure.storage.errors import CorruptStore, StorageError

VERSION = 1
TIME_TO_ANSWER = 10.0
# Plans are made once, perhaps while the tables are still empty, so they must not scan. A bitmap
# scan does not mark dead index entries, of which a queue leaves many.
SETTINGS = (
    "SET search_path FROM CURRENT SET enable_seqscan = off SET enable_bitmapscan = off "
    "SET jit = off SET plan_cache_mode = force_generic_plan "
)
ALREADY_THERE = ("23505", "42P06", "42P07")
NOT_A_STORE, NO_PRIVILEGE = "42703", "42501"
LOOK = """
    SELECT count(n.oid), count(c.oid) FILTER (WHERE c.relname = 'store'), count(c.oid),
        current_database()::text
    FROM pg_catalog.pg_namespace n LEFT JOIN pg_catalog.pg_class c ON c.relnamespace = n.oid
    WHERE n.nspname = $1::text
"""
SIZE = """
    SELECT sum(pg_total_relation_size(c.oid))::bigint FROM pg_catalog.pg_namespace n
    JOIN pg_catalog.pg_class c ON c.relnamespace = n.oid AND c.relkind = 'r'
    WHERE n.nspname = $1::text
"""


class Identity(NamedTuple):
    """Tells a store from every other, and from a clone of its database."""

    id: str
    database: str


def find(
    store: PostgresStore, connection: Connection, *, for_copy: bool = False
) -> Identity | None:
    """The store, if there is one. Only `for_copy` may it be a copy that was never finished."""
    _, has_store, _, database = _look(store, connection)
    if not has_store:
        return None
    query = f"SELECT version, format, is_whole, id FROM {store._quoted_schema}.store"
    try:
        rows = connection.execute(query, [], within(TIME_TO_ANSWER))
    except DatabaseError as error:
        if error.sqlstate != NOT_A_STORE:
            raise _explained(error) from None
        rows = []
    if len(rows) != 1:
        raise CorruptStore(f"{store} holds something other than a store; name another schema")
    version, format_version, is_whole, store_id = rows[0]
    if version > VERSION or format_version > NEWEST_FORMAT:
        raise CorruptStore(f"{store} was written by a newer release of perdure; upgrade this one")
    if not (is_whole or for_copy):
        raise CorruptStore(f"{store} is a backup that is not finished; wait, or back up again")
    return Identity(store_id, database)


def holds_store(store: PostgresStore) -> bool:
    with contextlib.closing(Connection(store)) as connection:
        return find(store, connection) is not None


def size_of(store: PostgresStore) -> int:
    """How many bytes its tables take, with their indexes."""
    with contextlib.closing(Connection(store)) as connection:
        return int(connection.execute(SIZE, [store._schema], within(TIME_TO_ANSWER))[0][0])


def find_or_create(
    store: PostgresStore, connection: Connection, *, for_copy: bool = False
) -> Identity:
    """Of several that race, one creates it. The others wait for its transaction, and then fail."""
    if (found := find(store, connection, for_copy=for_copy)) is not None:
        return found
    has_schema, has_store, has_tables, _ = _look(store, connection)
    if has_tables and not has_store:
        raise StorageError(f"{store} has other tables; a store needs a schema of its own")
    # Even with IF NOT EXISTS, this would take a privilege that the schema's owner may lack.
    script = "" if has_schema else f"CREATE SCHEMA {store._quoted_schema};"
    script += f"SET LOCAL search_path = {store._quoted_schema}, pg_temp;"
    text = resources.files(__package__).joinpath("schema.sql").read_text()
    try:
        connection.execute(
            script + text.replace("SETTINGS ", SETTINGS), None, within(TIME_TO_ANSWER)
        )
    except DatabaseError as error:
        if error.sqlstate not in ALREADY_THERE or find(store, connection, for_copy=True) is None:
            raise _explained(error) from None
    return find_or_create(store, connection, for_copy=for_copy)


def _look(store: PostgresStore, connection: Connection) -> tuple[bool, bool, bool, str]:
    """Whether there is the schema, its table `store`, and any table; and the database's name."""
    [(*counts, database)] = connection.execute(LOOK, [store._schema], within(TIME_TO_ANSWER))
    return bool(counts[0]), bool(counts[1]), bool(counts[2]), database


def _explained(error: DatabaseError) -> StorageError:
    if error.sqlstate == NO_PRIVILEGE:
        return StorageError(f"{error}; have the role own the schema, or let it create one")
    if error.sqlstate in ALREADY_THERE:
        return StorageError(f"{error}; a store needs a schema of its own")
    return StorageError(*error.args)
