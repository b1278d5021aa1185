"""A copy in progress: an LMDB file that becomes a directory's data file when it is complete."""

import contextlib
from collections.abc import Callable

from perdure.storage.backends.lmdb import formats
from perdure.storage.backends.lmdb.database import ChecksummedDatabase
from perdure.storage.backends.lmdb.directory import Directory, writing
from perdure.storage.backends.protocol import FIRST_FORMAT, Batch


class DraftFile:
    """The `Draft` of a directory. To finish, it calls `install` with its database and format.

    `discard` deletes its files, if it is abandoned. `first` goes with its first batch, since each
    further commit leaves spare pages in the file.
    """

    def __init__(
        self,
        directory: Directory,
        install: Callable[[ChecksummedDatabase, int], None],
        discard: Callable[[], None],
        first: Batch | None = None,
    ) -> None:
        self._install, self._discard, self._first = install, discard, first
        with writing(directory.path):
            self._database = ChecksummedDatabase(directory, directory.draft)

    def commit(self, batch: Batch) -> None:
        self._database.commit({**batch, **self._first} if self._first else batch)
        self._first = None

    def finish(self, format_version: int) -> None:
        self._install(self._database, format_version)

    def abandon(self) -> None:
        self._database.close()
        if self._database.is_in_place():
            with contextlib.suppress(OSError):
                self._discard()

    def disown(self) -> None:
        """In a forked child: let go of the file, and leave it as it is."""
        self._database.file.close()


def begin_new_store(directory: Directory) -> DraftFile:
    """A draft that becomes a store of its own, in a directory that is new or empty."""

    def install(database: ChecksummedDatabase, format_version: int) -> None:
        complete(database, format_version)
        with writing(directory.path):
            if format_version > FIRST_FORMAT:  # earlier releases take data alone for format 1
                formats.raise_file(directory, format_version)
            directory.install(directory.draft, directory.data)
            formats.raise_file(directory, format_version)
        directory.hide_from_packers()

    with writing(directory.path):
        directory.create()
        if directory.names():
            raise ValueError(f"{directory.path} is not empty; back up into a new directory")
    return DraftFile(directory, install, directory.discard_backup)


def complete(database: ChecksummedDatabase, format_version: int) -> None:
    """Make a draft's file ready to be renamed: record its format in it, and close it."""
    if format_version > formats.from_record(database.get(formats.KEY)):
        database.commit(formats.as_record(format_version))
    database.close()
    database.require_in_place()
