"""Marks a step, and whatever it starts, with the owner's lock of the system that runs it.

Code that is so marked must neither take that directory over nor wait for its system to close.
"""

import os
from contextvars import ContextVar
from pathlib import Path

_VARIABLE = "PERDURE_WORKS_FOR"  # in a worker; it has one mark for each system above the process

thread_mark: ContextVar[str | None] = ContextVar("thread_mark", default=None)  # in a host


def identity(file: int | Path) -> str:
    """A lock file's mark, which is the same in every process."""
    status = os.stat(file)
    return f"{status.st_dev}:{status.st_ino}"


def mark_process(lock: int) -> None:
    """Mark this process, and those that it starts, as running steps for the lock's holder."""
    os.environ[_VARIABLE] = f"{os.environ.get(_VARIABLE, '')} {identity(lock)}".lstrip()


def current() -> list[str | None]:
    """The caller's marks."""
    return [thread_mark.get(), *os.getenv(_VARIABLE, "").split()]
