"""Exit codes, and which error gives which."""

from enum import IntEnum

import click

import perdure
from perdure.actors.protocol.errors import Refusal, ScheduleNotFound


class Exit(IntEnum):
    """The exit codes of `perdure`. Scripts rely on the numbers."""

    OK = 0
    FAILED = 1  # what the command waited for went wrong; the command itself did not
    USAGE = 2
    NOT_FOUND = 3
    REFUSED = 4
    UNAVAILABLE = 5
    DAMAGED = 6
    TIMED_OUT = 7
    UNEXPECTED = 70
    # What a shell reports for a program that the signal ended.
    INTERRUPTED = 130
    PIPE_CLOSED = 141
    TERMINATED = 143


class Problem(Exception):
    """An error that ends a command with an exit code and one line on standard error."""

    def __init__(self, code: Exit, message: str) -> None:
        super().__init__(message)
        self.code = code


# The first that matches counts.
_CODES: list[tuple[type[Exception] | tuple[type[Exception], ...], Exit]] = [
    (perdure.PurgeFailed, Exit.FAILED),
    ((perdure.RunNotFound, ScheduleNotFound), Exit.NOT_FOUND),
    (perdure.CorruptStore, Exit.DAMAGED),
    ((ValueError, perdure.UnstorableValue), Exit.USAGE),
    (Refusal, Exit.REFUSED),
    (TimeoutError, Exit.TIMED_OUT),
    ((perdure.PerdureError, OSError), Exit.UNAVAILABLE),
]


def as_problem(error: Exception) -> Problem:
    """The exit code and the message for any error."""
    match error:
        case Problem():
            return error
        case click.UsageError(ctx=click.Context(command_path=command)):
            message = " ".join(error.format_message().split())
            return Problem(Exit.USAGE, f"{message} (see `{command} --help`)")
        case click.ClickException():
            return Problem(Exit.USAGE, error.format_message())
        case ModuleNotFoundError(name="psycopg"):
            return Problem(Exit.UNAVAILABLE, str(error))
    for kind, code in _CODES:
        if isinstance(error, kind):
            return Problem(code, str(error))
    return Problem(Exit.UNEXPECTED, f"unexpected {type(error).__name__}: {error}")
