"""The reserve: a file that holds disk space back, so that a full disk can still be cleaned up."""

import contextlib
import errno
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from perdure.storage.descriptors import open_file

SMALLEST, LARGEST = 2**16, 16 * 2**20
SHARE_OF_DISK = 8  # it takes at most one part in so many
BLOCK = 2**12


class Reserve:
    """A file of zeros that grows with `files`, since a commit may have to copy any of their pages.

    No method raises: a store works without a reserve until its disk is full.
    """

    def __init__(self, path: Path, files: Iterable[Path]) -> None:
        self._path, self._files = path, files
        self._is_spent = False

    def size(self) -> int:
        """How many bytes it holds when it is whole."""
        size = SMALLEST
        for file in self._files:
            with contextlib.suppress(OSError):
                size += 2 * file.stat().st_size
        with contextlib.suppress(OSError):
            disk = os.statvfs(self._path.parent)
            size = min(size, disk.f_blocks * disk.f_frsize // SHARE_OF_DISK)
        return min(size, LARGEST) // BLOCK * BLOCK

    def top_up(self) -> None:
        """Take as much of what is missing as fits, or give back what is no longer needed."""
        self._is_spent = False
        with contextlib.suppress(OSError), self._open() as file:
            size = self.size()
            if _held(file) < size:
                _allocate(file, min(size, (_held(file) + _free(file)) // BLOCK * BLOCK))
            elif _held(file) > size:
                os.ftruncate(file, size)

    def follow_files(self) -> None:
        """The store's files have changed in size. A reserve that is spent stays so."""
        if not self._is_spent:
            self.top_up()

    def restore(self) -> bool:
        """Make it whole and say True, or else leave all of its room free."""
        try:
            with self._open() as file:
                # Asking first spares other programs a disk that is filled for a moment.
                if _held(file) + _free(file) >= (size := self.size()):
                    _allocate(file, size)
                    self._is_spent = False
                    return True
        except FileExistsError:
            return True  # nothing was spent, so there is nothing to wait for
        except OSError:
            pass
        self.spend()
        return False

    def spend(self) -> None:
        """Give its room back. The file stays, since a full disk may refuse a new one."""
        self._is_spent = True
        with contextlib.suppress(OSError), self._open() as file:
            os.ftruncate(file, 0)

    @contextlib.contextmanager
    def _open(self) -> Iterator[int]:
        """Raises `FileExistsError` if the name is taken by something of the user's."""
        if self._path.is_symlink() or self._path.is_dir():
            raise FileExistsError(self._path)
        file = open_file(self._path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW)
        try:
            if any(os.pread(file, BLOCK, 0)):
                raise FileExistsError(self._path)
            yield file
        finally:
            os.close(file)


def _held(file: int) -> int:
    status = os.fstat(file)
    return min(status.st_size, status.st_blocks * 512)  # a copy of the file may be sparse


def _free(file: int) -> int:
    disk = os.fstatvfs(file)
    return (disk.f_bavail if os.geteuid() else disk.f_bfree) * disk.f_frsize


def _allocate(file: int, size: int) -> None:
    """Make the file take up `size` bytes of the disk, which merely extending it would not."""
    if size and hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(file, 0, size)
            return
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):  # the file system has none
                raise
    offset = 0
    while offset < size:
        offset += os.pwrite(file, bytes(min(2**20, size - offset)), offset)
