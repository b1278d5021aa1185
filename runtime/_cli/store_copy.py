"""A temporary copy of a store, so that a check neither changes it nor keeps a host waiting."""

import contextlib
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import perdure
from perdure._cli.exits import Exit, Problem
from perdure._cli.invocation import on_sigterm
from perdure._host import lock
from perdure.storage.backends.lmdb.backend import DirectoryBackend
from perdure.storage.backends.lmdb.directory import Directory
from perdure.storage.backends.lmdb.draft import begin_new_store
from perdure.storage.backends.postgres.address import PostgresStore
from perdure.storage.copy import copy_whole
from perdure.storage.errors import CorruptStore

STORE_FILES = ("data.mdb", "journal", "format", "seal")


@contextlib.contextmanager
def opened_copy(place: Path | PostgresStore) -> Iterator[DirectoryBackend]:
    with (
        on_sigterm(lambda: sys.exit(Exit.TERMINATED)),  # so that the copy is removed
        tempfile.TemporaryDirectory(prefix="perdure-verify-") as scratch,
    ):
        copy = Directory(scratch)
        try:
            if isinstance(place, PostgresStore):
                from perdure.storage.backends.postgres.snapshot import snapshot_of  # psycopg

                with snapshot_of(place) as source:
                    copy_whole(source, begin_new_store(copy))
            else:
                _copy(Directory(place), copy)
            with contextlib.closing(DirectoryBackend.open(copy)) as backend:
                yield backend
        except CorruptStore as error:
            raise CorruptStore(str(error).replace(str(copy.path), str(place))) from error


def _copy(directory: Directory, copy: Directory) -> None:
    """Byte for byte or, since a file in use changes as it is read, through its owner."""
    lock.refuse_other_users(directory)
    if (held := lock.try_to_take(directory)) is None:
        with perdure.connect(directory.path) as client:
            client.backup(copy.path)
    else:
        try:
            for name in STORE_FILES:
                if (directory.path / name).exists():
                    shutil.copyfile(directory.path / name, copy.path / name)
        finally:
            lock.release(held)
    if not copy.holds_store():  # opening it would make a new store, which is always sound
        message = f"the host has another {copy.path.parent}; set TMPDIR to a folder that it shares"
        raise Problem(Exit.UNAVAILABLE, message)
