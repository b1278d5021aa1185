"""Turns the location that a user gives for a store, or for a backup, into its kind of backend."""

import os
from pathlib import PurePath
from typing import TypeAlias

from perdure.storage.backends.lmdb.directory import Directory
from perdure.storage.backends.postgres.address import PostgresStore, is_url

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
