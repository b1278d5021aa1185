"""Looking inside a test's store, which is a directory or, with --on-postgres, a database's URL."""

import contextlib
from pathlib import Path

from perdure import PostgresStore
from perdure.storage.backends.lmdb.backend import DirectoryBackend
from perdure.storage.backends.lmdb.directory import Directory
from perdure.storage.store import Store


def _on_postgres():
    from tests.postgres import stores  # the short suites run without psycopg

    return stores


def is_directory(location):
    return isinstance(location, Path)


def exists(location):
    return location.exists() if is_directory(location) else _on_postgres().exists(location)


@contextlib.contextmanager
def tables(location):
    """The tables of a store that nobody has open."""
    if is_directory(location):
        opened = contextlib.closing(DirectoryBackend.open(Directory(location)))
    else:
        opened = _on_postgres().borrowed(PostgresStore(location))
    with opened as backend:
        yield Store(backend)


def files_holding(location, text):
    if not is_directory(location):
        return _on_postgres().files_holding(location, text.encode())
    files = [path for path in location.rglob("*") if path.is_file()]
    return [path.name for path in files if text.encode() in path.read_bytes()]


def size(location):
    """Of the files that hold data. The reserve is empty room, which follows their size."""
    if not is_directory(location):
        return _on_postgres().size(location)
    files = [path for path in location.iterdir() if path.is_file() and path.name != "reserve"]
    return sum(path.stat().st_size for path in files)


def worker_of(step, location):
    """Without the replica, which only a store in PostgreSQL names."""
    return step.worker if is_directory(location) else step.worker.partition(" on ")[0]
