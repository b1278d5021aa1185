"""State that a step can change without naming it, and that must not reach the next step."""

import contextlib
import os
import sys


def detach_decimal_context() -> None:
    """Give the current context a decimal context of its own.

    A copy of a `contextvars.Context` shares its values, and this one is changed in place.
    """
    if decimal := sys.modules.get("decimal"):  # otherwise there is none yet
        decimal.setcontext(decimal.getcontext().copy())


class WorkingDirectory:
    """Gives steps that take turns in one process a working directory each.

    Each begins in the directory where this object was made. Steps are named by their tokens.
    """

    def __init__(self) -> None:
        self._home = _current()
        self._active: int | None = None
        self._paused: dict[int, str | None] = {}

    def enter(self, token: int) -> None:
        """The step is about to begin, or to go on after an `await`."""
        if token != self._active:
            here = _current()
            if self._active is not None:
                self._paused[self._active] = here
            self._active = token
            if (there := self._paused.pop(token, None) or self._home) != here:
                self._change_to(there)

    def leave(self) -> None:
        """The step that entered last has ended."""
        self._active = None
        if _current() != self._home:
            self._change_to(self._home)

    def _change_to(self, directory: str | None) -> None:
        for choice in filter(None, (directory, self._home)):  # either may have been deleted
            with contextlib.suppress(OSError):
                return os.chdir(choice)


def _current() -> str | None:
    try:
        return os.getcwd()
    except OSError:  # it has been deleted
        return None
