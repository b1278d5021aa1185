"""The PostgreSQL database that a trial uses. Each trial's directory stands for a schema in it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit
from zlib import crc32

import psycopg

from benchmarks.engines import POSTGRES_URL_VARIABLE
from tests.postgres.proxy import Proxy


def url() -> str:
    return os.environ[POSTGRES_URL_VARIABLE]


def schema_for(directory: str | os.PathLike[str]) -> str:
    return f"perdure_benchmark_{crc32(os.fsencode(directory)):08x}"


def execute(statement: str) -> Any:
    """Gives the first value of its answer, if it has one."""
    with psycopg.connect(url(), autocommit=True) as connection:
        cursor = connection.execute(statement)
        return next(cursor)[0] if cursor.description else None


def size_of(schema: str) -> int:
    """The bytes of its tables and their indexes."""
    return int(
        execute(
            "select sum(pg_total_relation_size(oid)) from pg_class"
            f" where relkind = 'r' and relnamespace = '{schema}'::regnamespace"
        )
    )


def discard(directory: str | os.PathLike[str]) -> None:
    execute(f"drop schema if exists {schema_for(directory)} cascade")


def version() -> str:
    """Also checks that the server syncs every commit, without which nothing can be compared."""
    try:
        for setting in "fsync", "synchronous_commit":
            if execute(f"show {setting}") == "off":
                raise ConnectionError(f"the PostgreSQL server has {setting} off")
        return str(execute("show server_version")).split()[0]
    except psycopg.Error as error:
        raise ConnectionError(f"cannot use the PostgreSQL URL: {error}") from error


@contextmanager
def own_server() -> Iterator[str]:
    """The URL of a new server with PostgreSQL's default settings, on a disk and not in memory."""
    from tests.postgres.servers import Postgres

    with Postgres(parent="/var/tmp", fsync="on") as server:
        yield server.create_database()


@contextmanager
def behind_proxy(delay: float = 0) -> Iterator[tuple[Proxy, str]]:
    """A proxy that adds `delay` seconds to each round trip, and the database's URL through it."""
    parts = urlsplit(url())
    with Proxy((parts.hostname or "localhost", parts.port or 5432), delay=delay) as proxy:
        user, at, _ = parts.netloc.rpartition("@")
        yield proxy, parts._replace(netloc=f"{user}{at}{proxy.host}:{proxy.port}").geturl()
