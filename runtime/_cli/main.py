"""The entry point, which turns every way that a command can end into an exit code."""

import contextlib
import io
import os
import sys
from collections.abc import Sequence

import click
from click.shell_completion import shell_complete

from perdure._cli import (
    accounts,
    control,
    inspect,
    kv,
    maintenance,
    output,
    refused,
    repair,
    schedules,
    serving,
    watch,
)
from perdure._cli.exits import Exit, Problem, as_problem
from perdure._cli.invocation import Group, Invocation, Opener
from perdure.storage.backends.postgres.address import PostgresStore, hide_passwords

LONGEST_ERROR = 1000
COMPLETION_VARIABLE = "_PERDURE_COMPLETE"


@click.group(
    cls=Group,
    commands=[
        *(inspect.ls, inspect.count, inspect.show, inspect.list_events, watch.watch),
        *(inspect.stats, schedules.schedules, kv.kv, refused.refused),
        *(control.start, control.send, control.pause, control.resume),
        *(control.cancel, control.retry, control.retry_now, repair.complete),
        *(accounts.gates, accounts.purge),
        *(maintenance.compact, maintenance.backup, maintenance.verify, maintenance.check),
        *(serving.serve, serving.ui),
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="perdure", message="perdure %(version)s")
def perdure() -> None:
    """See and operate a store of durable workflows, whether or not a host is running."""


def main(
    arguments: Sequence[str] | None = None,
    *,
    name: str = "perdure",
    store: str | PostgresStore | None = None,
    open_system: Opener | None = None,
) -> int:
    """Run one command, and return its exit code. `name` is what help calls the program.

    `store` is the default of `--dir`. `serve` and `check` call `open_system(store, workflows)`
    in place of `ActorSystem`, and then need no target.
    """
    invocation = Invocation(store, open_system)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        return _run(list(sys.argv[1:] if arguments is None else arguments), name, invocation)
    except KeyboardInterrupt:
        return Exit.INTERRUPTED
    finally:
        _drop_unwritable_output()


def _run(arguments: list[str], name: str, invocation: Invocation) -> int:
    # Click's own `main` would print its errors over several lines, and exit with 1 for most.
    try:
        if instruction := os.environ.get(COMPLETION_VARIABLE):
            return _complete(instruction)
        with perdure.make_context(name, arguments, obj=invocation) as context:
            return int(perdure.invoke(context) or Exit.OK)
    except click.exceptions.Exit as early:
        return early.exit_code
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return Exit.USAGE
    except BrokenPipeError:
        return Exit.PIPE_CLOSED
    except Exception as error:
        problem = as_problem(error)
        with contextlib.suppress(OSError):
            output.note(output.shortened(hide_passwords(str(problem)), LONGEST_ERROR))
        return problem.code


def _complete(instruction: str) -> int:
    """Answer a shell by click's protocol. No command runs, so no store is opened."""
    if shell_complete(perdure, {}, "perdure", COMPLETION_VARIABLE, instruction):
        message = f"set {COMPLETION_VARIABLE} to bash_source, zsh_source or fish_source"
        raise Problem(Exit.USAGE, message)
    return Exit.OK


def _drop_unwritable_output() -> None:
    """Point a stream that cannot be flushed at /dev/null.

    Otherwise the interpreter would flush it again on exit, and print that this failed.
    """
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
