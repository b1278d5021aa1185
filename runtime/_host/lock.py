"""The lock that makes a process a directory's owner, and who may never take it.

Workers inherit the lock, so it is free only once the last of a dead owner's workers is gone.
"""

import fcntl
import os
from contextvars import ContextVar
from pathlib import Path

from perdure import _forks
from perdure.storage.directory import Directory, writing
from perdure.storage.errors import StorageError

# Set in a worker, and so in whatever its steps start: the locks of the systems that it works for.
WORKS_FOR = "PERDURE_WORKS_FOR"
# The same, for a step that runs in its host.
employer: ContextVar[str | None] = ContextVar("employer", default=None)


def try_to_take(directory: Directory) -> int | None:
    """The descriptor that holds the lock, unless another one does."""
    with writing(directory.path), _forks.held_off:
        lock = _forks.keep_from_forks(os.open(_path(directory), os.O_RDWR | os.O_CREAT, 0o600))
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            _forks.close(lock)
            if isinstance(error, BlockingIOError):
                return None
            raise
    return lock


def release(lock: int) -> None:
    fcntl.flock(lock, fcntl.LOCK_UN)  # a child between its fork and its exec still has a copy
    _forks.close(lock)


def work_for(lock: int) -> None:
    """Mark this process, and those that it starts, as running steps for the lock's holder."""
    os.environ[WORKS_FOR] = f"{os.environ.get(WORKS_FOR, '')} {identity(lock)}".lstrip()


def is_in_step_of(directory: Directory) -> bool:
    """Whether the caller is one of the directory's own steps, or was started by one."""
    try:
        return identity(_path(directory)) in [employer.get(), *os.getenv(WORKS_FOR, "").split()]
    except OSError:
        return False


def refuse_other_users(directory: Directory) -> None:
    """Modes keep all others out, but root could leave files that the store's user cannot open."""
    with writing(directory.path):
        if os.geteuid() == 0 and directory.data.exists() and (user := directory.data.stat().st_uid):
            raise StorageError(f"{directory.path} belongs to user {user}; open it as that user")


def _path(directory: Directory) -> Path:
    return directory.path / "owner.lock"


def identity(file: int | Path) -> str:
    status = os.stat(file)
    return f"{status.st_dev}:{status.st_ino}"
