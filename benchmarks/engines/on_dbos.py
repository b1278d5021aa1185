"""DBOS, with the quickest settings found that keep every commit synced."""

import asyncio
import os
import sqlite3
from collections.abc import Callable
from contextlib import closing
from typing import Any
from zlib import crc32

import sqlalchemy
from dbos import DBOS, DBOSConfig, WorkflowHandle

from benchmarks.engines import POSTGRES_URL_VARIABLE, Engine, hold

POLL = 0.01  # only recovered runs are polled for; polling faster takes time from their steps
SYNCHRONOUS_FULL = 2


@DBOS.step()
def add_one(value: int) -> int:
    return value + 1


@DBOS.step()
def hold_and_add_one(value: int) -> int:
    hold()
    return value + 1


@DBOS.step()
def reverse(value: bytes) -> bytes:
    return value[::-1]


@DBOS.step()
async def add_one_async(value: int) -> int:
    return value + 1


@DBOS.step()
async def count_to(size: int) -> list[int]:
    return list(range(size))


@DBOS.workflow()
def single(value: int) -> int:
    return add_one(value)


@DBOS.workflow()
def triple(value: int) -> int:
    return add_one(add_one(add_one(value)))


@DBOS.workflow()
def held(value: int) -> int:
    return add_one(add_one(hold_and_add_one(value)))


@DBOS.workflow()
def relay(value: bytes) -> bytes:
    return reverse(reverse(reverse(value)))


@DBOS.workflow()
def chain(size: int) -> int:
    value = 0
    for _ in range(size):
        value = add_one(value)
    return value


# Gathering async steps is about four times as fast as a child workflow for each branch.
@DBOS.workflow()
async def fan_out(size: int) -> int:
    return sum(await asyncio.gather(*map(add_one_async, range(size))))


@DBOS.workflow()
async def map_items(size: int) -> int:
    return sum(await asyncio.gather(*map(add_one_async, await count_to(size))))


SHAPES: dict[str, Callable[[Any], Any]] = {
    "single": single,
    "triple": triple,
    "held": held,
    "relay": relay,
    "chain": chain,
    "once": chain,
    "activities": chain,
    "three_activities": triple,
    "fan_out": lambda size: asyncio.run(fan_out(size)),
    "map": lambda size: asyncio.run(map_items(size)),
}


class Dbos(Engine):
    def _launch(self, settings: DBOSConfig) -> None:
        DBOS(config={"name": "benchmark", "log_level": "WARNING", **settings})
        DBOS.launch()

    def start(self, shape: str, value: Any) -> WorkflowHandle[Any]:
        return DBOS.start_workflow(SHAPES[shape], value)

    def call(self, shape: str, value: Any) -> Any:
        return SHAPES[shape](value)  # just as durable, and saves a hop to another thread

    def result(self, handle: WorkflowHandle[Any]) -> Any:
        return handle.get_result(polling_interval_sec=POLL)

    def id_of(self, handle: WorkflowHandle[Any]) -> str:
        return handle.get_workflow_id()

    def find(self, id: str) -> WorkflowHandle[Any]:
        return DBOS.retrieve_workflow(id, existing_workflow=False)

    def close(self) -> None:
        DBOS.destroy()


class DbosOnSqlite(Dbos):
    def __init__(self, directory: str) -> None:
        self._file = os.path.join(directory, "dbos.sqlite")
        with closing(sqlite3.connect(self._file)) as connection:
            connection.execute("pragma journal_mode=wal")  # stays with the file
            if connection.execute("pragma synchronous").fetchone() != (SYNCHRONOUS_FULL,):
                raise RuntimeError("this build of SQLite does not sync each commit by default")
        # More threads only contend for SQLite's one write lock.
        self._launch({"system_database_url": f"sqlite:///{self._file}", "max_executor_threads": 1})

    def stored_bytes(self) -> int:
        with closing(sqlite3.connect(self._file)) as connection:
            query = "select page_count * page_size from pragma_page_count, pragma_page_size"
            return int(connection.execute(query).fetchone()[0])


class DbosOnPostgres(Dbos):
    """Each directory stands for a schema of its own, so nothing else in the database is touched."""

    def __init__(self, directory: str) -> None:
        self._schema = _schema_for(directory)
        self._launch(
            {
                "system_database_url": os.environ[POSTGRES_URL_VARIABLE],
                "dbos_system_schema": self._schema,
                "max_executor_threads": 2,
            }
        )

    def stored_bytes(self) -> int:
        return int(
            _execute(
                "select sum(pg_total_relation_size(oid)) from pg_class"
                f" where relkind = 'r' and relnamespace = '{self._schema}'::regnamespace"
            )
        )

    @classmethod
    def discard(cls, directory: str) -> None:
        _execute(f"drop schema if exists {_schema_for(directory)} cascade")


def postgres_version() -> str:
    try:
        return str(_execute("show server_version")).split()[0]
    except sqlalchemy.exc.SQLAlchemyError as error:
        raise ConnectionError(f"cannot use the PostgreSQL URL: {error}") from error


def _schema_for(directory: str) -> str:
    return f"perdure_benchmark_{crc32(os.fsencode(directory)):08x}"


def _execute(statement: str) -> Any:
    url = sqlalchemy.make_url(os.environ[POSTGRES_URL_VARIABLE])
    database = sqlalchemy.create_engine(
        url.set(drivername="postgresql+psycopg"), poolclass=sqlalchemy.NullPool
    )
    with database.begin() as connection:
        result = connection.exec_driver_sql(statement)
        return result.scalar() if result.returns_rows else None
