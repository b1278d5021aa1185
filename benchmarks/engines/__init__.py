"""The engines under test, behind one interface, so that each is timed by the same code.

Every engine runs these shapes of workflow, given a value `x`:

    single    one step                                      -> x + 1
    triple    three steps in a row                          -> x + 3
    held      `triple`, whose first step calls `hold`       -> x + 3
    relay     three steps in a row that pass on large bytes -> x, reversed
    chain     x steps in a row                              -> x
    once      x recorded calls from one function            -> x
    fan_out   x steps side by side, and a join              -> 1 + 2 + ... + x
    map       the same, over a list that a step returns     -> 1 + 2 + ... + x

`activities` and `three_activities` are `chain` and `triple`, written as functions. DBOS has no
other way to write them.

Importing this module is part of the timed cold start, so it stays light.
"""

import os
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from importlib import import_module
from typing import Any, Self

PERDURE, DBOS_SQLITE, DBOS_POSTGRES, HUEY = "perdure", "dbos-sqlite", "dbos-postgres", "huey"
PERDURE_POSTGRES = "perdure-postgres"  # only in the workloads on PostgreSQL
TEMPORAL = "temporal"  # only if it is asked for
TITLES = {
    PERDURE: "Perdure",
    DBOS_SQLITE: "DBOS, SQLite",
    DBOS_POSTGRES: "DBOS, PostgreSQL",
    HUEY: "huey, SQLite",
    TEMPORAL: "Temporal, SQLite",
}
CLASSES = {
    PERDURE: ("on_perdure", "Perdure"),
    PERDURE_POSTGRES: ("on_postgres", "PerdureOnPostgres"),
    DBOS_SQLITE: ("on_dbos", "DbosOnSqlite"),
    DBOS_POSTGRES: ("on_dbos", "DbosOnPostgres"),
    HUEY: ("on_huey", "Huey"),
    TEMPORAL: ("on_temporal", "Temporal"),
}

POSTGRES_URL_VARIABLE = "BENCH_POSTGRES_URL"
DELAY_VARIABLE = "BENCH_DELAY"  # set if the way to the database is slowed
HOLD_VARIABLE = "BENCH_HOLD"
TEMPORAL_PROGRAM_VARIABLE = "BENCH_TEMPORAL"


class Engine(ABC):
    """Constructed with a directory, and ready for work on return. A handle is the engine's own."""

    @abstractmethod
    def __init__(self, directory: str) -> None: ...

    @abstractmethod
    def start(self, shape: str, value: Any) -> Any:
        """Start a run, and return its handle once the start is on disk."""

    @abstractmethod
    def result(self, handle: Any) -> Any: ...

    @abstractmethod
    def stored_bytes(self) -> int: ...

    @abstractmethod
    def close(self) -> None: ...

    def define(self, shape: str, value: Any) -> None:  # noqa: B027
        """Do ahead of the clock what a program does once, as it loads."""

    def start_many(self, shape: str, values: Iterable[Any]) -> list[Any]:
        return [self.start(shape, value) for value in values]

    def call(self, shape: str, value: Any) -> Any:
        """Go from start to result, the quickest way that the engine has."""
        return self.result(self.start(shape, value))

    def id_of(self, handle: Any) -> str:
        raise TypeError(f"{type(self).__name__} does not recover its runs")

    def find(self, id: str) -> Any:
        raise TypeError(f"{type(self).__name__} does not recover its runs")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def package_of(name: str) -> str:
    return "temporalio" if name == TEMPORAL else name.partition("-")[0]


def temporal_program() -> str:
    return os.environ.get(TEMPORAL_PROGRAM_VARIABLE, "temporal")


def load(name: str) -> type[Engine]:
    module, attribute = CLASSES[name]
    engine: type[Engine] = getattr(import_module(f"{__name__}.{module}"), attribute)
    return engine


def hold() -> None:
    """In a host that is about to be killed, say that a step has begun and never finish it."""
    if marker := os.environ.get(HOLD_VARIABLE):
        open(marker, "w").close()
        time.sleep(3600)
