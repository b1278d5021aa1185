"""Begins a backup, from any kind of backend into any other."""

from perdure.storage.backends.lmdb.backend import DirectoryBackend
from perdure.storage.backends.lmdb.directory import Directory
from perdure.storage.backends.lmdb.draft import begin_new_store
from perdure.storage.backends.postgres.address import PostgresStore
from perdure.storage.backends.protocol import Backend, Draft


def begin_backup(source: Backend | None, destination: str) -> Draft:
    """The draft of a new store. `ValueError` if `source` cannot be copied there.

    There is no `source` for a copy from a database, which no destination can be inside.
    """
    if not (source is None or isinstance(source, DirectoryBackend)):
        raise ValueError("a store in memory has no files to back up; use an ActorSystem")
    if (store := PostgresStore._from_destination(destination)) is not None:
        from perdure.storage.backends.postgres.draft import NewStore  # which needs psycopg

        return NewStore(store)
    directory = Directory(destination)
    return begin_new_store(directory) if source is None else source.begin_backup(directory)
