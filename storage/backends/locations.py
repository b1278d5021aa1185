"""Turns the location that a user gives for a store, or for a backup, into its kind of backend."""

import os
from pathlib import PurePath
from typing import TypeAlias

from perdure.storage.backends.lmdb.backend import DirectoryBackend
from perdure.storage.backends.lmdb.directory import Directory
from perdure.storage.backends.lmdb.draft import begin_new_store
from perdure.storage.backends.postgres.address import PostgresStore, is_url
from perdure.storage.backends.protocol import Backend, Draft

Location: TypeAlias = str | os.PathLike[str] | PostgresStore


def locate(location: Location) -> Directory | PostgresStore:
    if isinstance(location, PostgresStore):
        return location
    if isinstance(location, str) and is_url(location):
        return PostgresStore(location)
    if isinstance(location, PurePath) and location.parts and is_url(f"{location.parts[0]}//"):
        raise ValueError("a PostgreSQL URL must be given as a string, since a Path mangles it")
    return Directory(location)


def holds_store(location: Location) -> bool:
    """It creates nothing."""
    if isinstance(place := locate(location), Directory):
        return place.holds_store()
    from perdure.storage.backends.postgres import schema  # which needs psycopg

    return schema.holds_store(place)


def destination_of(location: Location) -> str:
    """The form in which a backup's location is sent to the engine."""
    place = locate(location)
    return str(place.path) if isinstance(place, Directory) else place._as_destination()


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
