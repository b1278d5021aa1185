"""Making writes durable.

After a failed sync Linux marks the pages clean, so a second sync succeeds and writes nothing.
Whoever tries again must therefore write again first.
"""

import contextlib
import fcntl
import os
from pathlib import Path

from perdure.storage.descriptors import open_file

FULL_SYNC: int | None = getattr(fcntl, "F_FULLFSYNC", None)  # macOS's fsync stops at the drive


def sync_data(descriptor: int) -> None:
    """Sync a file's contents and size."""
    if FULL_SYNC is None:
        os.fdatasync(descriptor)
    else:
        fcntl.fcntl(descriptor, FULL_SYNC)


def sync(path: Path) -> None:
    """Sync a file, or the entries of a directory."""
    descriptor = open_file(path, os.O_RDONLY)
    try:
        if FULL_SYNC is None:
            os.fsync(descriptor)
        else:
            fcntl.fcntl(descriptor, FULL_SYNC)
    finally:
        os.close(descriptor)


def sync_parents(path: Path) -> None:
    """Sync each directory that leads to `path` on its file system, since any may be new."""
    device = path.stat().st_dev
    for parent in path.resolve().parents:
        if parent.stat().st_dev != device:
            break
        with contextlib.suppress(PermissionError):  # one that we cannot read is not of our making
            sync(parent)
