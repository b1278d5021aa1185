"""The lock that makes a process a directory's owner, and who may never take it.

It is held twice: on the directory, which nobody can delete from under the store, and on a file,
which is all that release 0.1 looks at. Workers inherit the file's, so it is free only once the
last of a dead owner's workers is gone.
"""

import contextlib
import fcntl
import os
from pathlib import Path

from perdure._os import forks, lock_marks
from perdure.storage.backends.lmdb.directory import Directory, is_same_file, writing
from perdure.storage.descriptors import open_file
from perdure.storage.errors import StorageError

# For each directory that this process owns, the mark by which its steps know the lock.
_owned: dict[Path, str] = {}


class Lock:
    """A lock that is held. Its `descriptor` is for the workers to inherit."""

    def __init__(self, directory: Directory, on_directory: int, on_file: int) -> None:
        self.path, self.descriptor = directory.path, on_file
        self.descriptors = [on_directory, on_file]
        self._file = _path(directory)
        self._is_lost = False

    def renew(self) -> bool:
        """Make the file anew if it was deleted. False if the directory may have another owner."""
        on_directory, *_, on_file = self.descriptors
        if self._is_lost or not is_same_file(self.path, os.fstat(on_directory)):
            return False
        if not is_same_file(self._file, os.fstat(on_file)):
            try:
                self.descriptors.append(_take(self._file, os.O_RDWR | os.O_CREAT | os.O_EXCL))
            except (FileExistsError, BlockingIOError):
                self._is_lost = True
            except OSError:
                pass  # the directory's lock holds until there is room for the file
        return not self._is_lost


def try_to_take(directory: Directory) -> Lock | None:
    """The lock, unless another has it."""
    with writing(directory.path), contextlib.suppress(BlockingIOError):
        on_directory = _take(directory.path, os.O_RDONLY)
        try:
            on_file = _take(_path(directory), os.O_RDWR | os.O_CREAT)
        except BaseException:
            _unlock(on_directory)
            raise
        _owned[directory.path] = lock_marks.identity(on_file)
        return Lock(directory, on_directory, on_file)
    return None


def release(lock: Lock) -> None:
    if _owned.get(lock.path) == lock_marks.identity(lock.descriptor):
        del _owned[lock.path]
    while lock.descriptors:
        _unlock(lock.descriptors.pop())


def _take(path: Path, flags: int) -> int:
    with forks.held_off:
        descriptor = forks.keep_from_forks(open_file(path, flags))
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            # Some file systems lock only what is open for writing, as a directory never is.
            if isinstance(error, BlockingIOError) or flags != os.O_RDONLY:
                forks.close(descriptor)
                raise
    return descriptor


def _unlock(descriptor: int) -> None:
    with contextlib.suppress(OSError):
        fcntl.flock(descriptor, fcntl.LOCK_UN)  # a child between its fork and its exec has a copy
    forks.close(descriptor)


def is_in_step_of(directory: Directory) -> bool:
    """Whether the caller is one of the directory's own steps, or was started by one."""
    marks = lock_marks.current()
    if _owned.get(directory.path, "") in marks:
        return True
    try:
        return lock_marks.identity(_path(directory)) in marks
    except OSError:
        return False


def refuse_other_users(directory: Directory) -> None:
    """Modes keep all others out, but root could leave files that the store's user cannot open."""
    with writing(directory.path):
        if os.geteuid() == 0 and directory.data.exists() and (user := directory.data.stat().st_uid):
            raise StorageError(f"{directory.path} belongs to user {user}; open it as that user")


def _path(directory: Directory) -> Path:
    return directory.path / "owner.lock"
