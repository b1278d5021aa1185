"""Turns the location that a user gives for a backup into a draft of the right kind of backend."""

from perdure.storage.backends.lmdb.backend import DirectoryBackend
from perdure.storage.backends.lmdb.directory import Directory
from perdure.storage.backends.protocol import Backend, Draft


def begin_backup(source: Backend, location: str) -> Draft:
    """The draft of a new store at `location`. `ValueError` if `source` cannot be copied there."""
    if not isinstance(source, DirectoryBackend):
        raise ValueError("a store in memory has no files to back up; use an ActorSystem")
    return source.begin_backup(Directory(location))
