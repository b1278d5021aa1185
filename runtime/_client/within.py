"""Starts and inputs that commit with the user's own transaction, as rows of the store's inbox.

A wrong connection is found from the catalog, since an error from the server would abort that
transaction. No driver is imported here: one whose connection is passed is loaded already.
"""

import sys
from collections.abc import Awaitable, Callable, Generator
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from msgspec.msgpack import encode

from perdure.actors.protocol import commands

Statement: TypeAlias = tuple[str, dict[str, object]]  # with psycopg's placeholders and escapes
Row: TypeAlias = tuple[Any, ...] | None

MAY_INSERT = """
    SELECT has_schema_privilege(n.oid, 'USAGE') AND has_table_privilege(inbox.oid, 'INSERT')
        AND has_table_privilege(store.oid, 'SELECT')
    FROM pg_catalog.pg_namespace n
    JOIN pg_catalog.pg_class inbox ON inbox.relnamespace = n.oid AND inbox.relname = 'inbox'
    JOIN pg_catalog.pg_class store ON store.relnamespace = n.oid AND store.relname = 'store'
    WHERE n.nspname = %(schema)s AND current_database() = %(database)s
"""
INSERT = """
    INSERT INTO {0}.inbox (body) SELECT CAST(%(body)s AS bytea) FROM {0}.store WHERE id = %(id)s
    RETURNING true
"""
ELSEWHERE = "within= needs a connection to the store's own database, and this is to another"


class Inbox(NamedTuple):
    """Where a store's inbox is. The `id` tells the store from one of that name elsewhere."""

    schema: str
    quoted_schema: str
    id: str
    database: str


class Insert(NamedTuple):
    """A request to put a call in the inbox, by the user's `connection`."""

    inbox: Inbox
    connection: Any
    call: commands.Start | commands.Send

    def perform(self) -> None:
        if _async_driver(self.connection) is not None:
            raise TypeError("within= is an async connection; await the call of that name on .aio")
        execute, statements, row = _blocking_driver(self.connection), self._statements(), None
        while (statement := statements.send(row)) is not None:
            row = execute(statement)

    async def perform_async(self) -> None:
        if (execute := _async_driver(self.connection)) is None:
            await _off_the_loop(self.connection, self.perform)
            return
        statements, row = self._statements(), None
        while (statement := statements.send(row)) is not None:
            row = await execute(statement)

    def _statements(self) -> Generator[Statement | None, Row, None]:
        """Each is sent its first row, if any. None is the end."""
        schema, quoted, store_id, database = self.inbox
        if (allowed := (yield MAY_INSERT, {"schema": schema, "database": database})) is None:
            raise ValueError(ELSEWHERE)
        if not allowed[0]:
            raise ValueError(
                f"within= needs a role with USAGE on schema {schema!r}, SELECT on its table "
                "store and INSERT on its table inbox; grant those"
            )
        insert = INSERT.format(quoted.replace("%", "%%"))
        if (yield insert, {"body": encode(self.call), "id": store_id}) is None:
            raise ValueError(ELSEWHERE)
        yield None


def _blocking_driver(connection: Any) -> Callable[[Statement], Row]:
    if _is_a(connection, "psycopg", "Connection"):
        return partial(_on_cursor, partial(_psycopg_cursor, connection))
    if _is_djangos(connection):
        _require_postgresql(connection.vendor)
        return partial(_on_cursor, connection.cursor)
    if _is_a(connection, "sqlalchemy.orm", "Session", "scoped_session"):
        return partial(_on_sqlalchemy, connection.connection())
    if _is_a(connection, "sqlalchemy", "Connection"):
        return partial(_on_sqlalchemy, connection)
    raise TypeError(
        "within= takes a psycopg connection, a SQLAlchemy session or connection, or Django's "
        f"connection, not a {type(connection).__name__}"
    )


def _async_driver(connection: Any) -> Callable[[Statement], Awaitable[Row]] | None:
    async def on_psycopg(statement: Statement) -> Row:
        async with _psycopg_cursor(connection) as cursor:
            await cursor.execute(*statement)
            row: Row = await cursor.fetchone()
            return row

    async def on_sqlalchemy(statement: Statement) -> Row:
        bound = connection if is_connection else await connection.connection()
        row: Row = await bound.run_sync(_on_sqlalchemy, statement)
        return row

    is_connection = _is_a(connection, "sqlalchemy.ext.asyncio", "AsyncConnection")
    sessions = "AsyncSession", "async_scoped_session"
    if is_connection or _is_a(connection, "sqlalchemy.ext.asyncio", *sessions):
        return on_sqlalchemy
    return on_psycopg if _is_a(connection, "psycopg", "AsyncConnection") else None


async def _off_the_loop(connection: Any, action: Callable[[], None]) -> None:
    if _is_djangos(connection):  # its transactions are on the thread that this uses
        await sys.modules["asgiref.sync"].sync_to_async(action)()
    else:
        import asyncio

        await asyncio.to_thread(action)


def _psycopg_cursor(connection: Any) -> Any:
    """A plain one, whatever kinds of cursor and row the user has chosen."""
    psycopg = sys.modules["psycopg"]
    kind = psycopg.Cursor if isinstance(connection, psycopg.Connection) else psycopg.AsyncCursor
    return kind(connection, row_factory=psycopg.rows.tuple_row)


def _on_cursor(open_cursor: Callable[[], Any], statement: Statement) -> Row:
    with open_cursor() as cursor:
        cursor.execute(*statement)
        row: Row = cursor.fetchone()
        return row


def _on_sqlalchemy(connection: Any, statement: Statement) -> Row:
    _require_postgresql(connection.dialect.name)
    sql, parameters = statement
    named = sql.replace(":", r"\:") % {name: f":{name}" for name in parameters}
    row: Row = connection.execute(sys.modules["sqlalchemy"].text(named), parameters).first()
    return row


def _require_postgresql(vendor: str) -> None:
    if vendor != "postgresql":
        raise ValueError(ELSEWHERE)


def _is_djangos(connection: object) -> bool:
    is_proxy = _is_a(connection, "django.utils.connection", "ConnectionProxy")
    return is_proxy or _is_a(connection, "django.db.backends.base.base", "BaseDatabaseWrapper")


def _is_a(value: object, module: str, *names: str) -> bool:
    loaded = sys.modules.get(module)
    return loaded is not None and isinstance(value, tuple(getattr(loaded, name) for name in names))
