"""DBOS, with the quickest settings found that keep every commit synced."""

import asyncio
import os
import sqlite3
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Any

from dbos import DBOS, DBOSConfig, WorkflowHandle

from benchmarks.engines import DELAY_VARIABLE, Engine, hold

POLL = 0.01  # only recovered runs are polled for; polling faster takes time from their steps
SYNCHRONOUS_FULL = 2
THREADS_WITH_DELAY = 8  # more threads overlap more round trips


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
    def __init__(self, directory: str) -> None:
        from benchmarks import database  # here, so that it is no part of SQLite's cold start

        self._schema = database.schema_for(directory)
        self._has_delay = DELAY_VARIABLE in os.environ
        self._launch(
            {
                "system_database_url": database.url(),
                "dbos_system_schema": self._schema,
                "max_executor_threads": THREADS_WITH_DELAY if self._has_delay else 2,
            }
        )

    def start_many(self, shape: str, values: Iterable[Any]) -> list[Any]:
        if not self._has_delay:
            return super().start_many(shape, values)
        with ThreadPoolExecutor(THREADS_WITH_DELAY) as threads:
            return list(threads.map(partial(self.start, shape), values))

    def stored_bytes(self) -> int:
        from benchmarks import database

        return database.size_of(self._schema)
