"""The long-running commands: `serve`, a dedicated host, and `ui`, the dashboard."""

import contextlib
import importlib
import logging
import os
import queue
import sys
import traceback
from collections.abc import Callable
from importlib.util import find_spec
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import click

import perdure
from perdure import PerdureError, StorageError, Workflow
from perdure._base import checks as check
from perdure._cli import output
from perdure._cli.exits import Exit, Problem
from perdure._cli.invocation import Command, Invocation, on_sigterm, pass_invocation
from perdure._define.functions import definition_of

if TYPE_CHECKING:
    from perdure import ActorSystem

HEALTH_CHECK_INTERVAL = 1.0


@click.command(cls=Command)
@click.argument("target", metavar="MODULE:ATTRIBUTE")
@click.option(
    "--grace",
    default=10.0,
    metavar="SECONDS",
    help="How long running steps get to finish after SIGTERM.  [default: 10]",
)
@pass_invocation
def serve(invocation: Invocation, target: str, grace: float) -> None:
    """Be the host that runs a store's steps, until SIGTERM.

    The attribute is a workflow or an activity, a list of them, or a function that opens and
    returns an ActorSystem. If that function has a parameter, it is given the directory.
    """
    check.duration("--grace", grace)
    stops: queue.SimpleQueue[None] = queue.SimpleQueue()  # safe to fill from a signal handler
    attribute = _load(target)
    with on_sigterm(lambda: stops.put(None)), _open(invocation, target, attribute) as system:
        _log_to_stderr()
        invocation.report({"serving": target, "pid": os.getpid()}, f"serving {target}")
        _wait_for_stop(system, stops)
        output.note(f"stopping; running steps get {grace:g} s to finish")
        system.close(grace)


def _wait_for_stop(system: "ActorSystem", stops: queue.SimpleQueue[None]) -> None:
    """Wait for SIGTERM.

    This raises if the system stops by itself, so that a process manager can restart it.
    """
    while True:
        try:
            return stops.get(timeout=HEALTH_CHECK_INTERVAL)
        except queue.Empty:
            with contextlib.suppress(StorageError):  # such as a full disk, which may be temporary
                system.stats()


def _load(target: str) -> Any:
    """Import `MODULE:ATTRIBUTE`, looking in the current directory first."""
    module, _, path = target.partition(":")
    is_dotted = all(name.isidentifier() for name in f"{module}.{path}".split("."))
    if not is_dotted or (module.endswith(".py") and os.path.isfile(module)):
        raise Problem(Exit.USAGE, f"{target!r} is not MODULE:ATTRIBUTE, such as shop.flows:orders")
    sys.path.insert(0, os.getcwd())
    found = _call_users_code(f"cannot import {module}", importlib.import_module, module)
    workflows = {name: wf for name, wf in vars(found).items() if isinstance(wf, Workflow)}
    try:
        attribute = attrgetter(path)(found)
    except AttributeError as error:
        names = [name for name, value in vars(found).items() if _is_workflow(value)]
        known = f"; its workflows are {', '.join(names)}" if names else ""
        raise Problem(Exit.USAGE, f"{error}{known}") from None
    for name, workflow in workflows.items():  # or it would be called, to open a system
        if any(function.call is attribute for function in workflow._functions.values()):
            raise Problem(Exit.USAGE, f"{target} is a step; serve its workflow, {module}:{name}")
    return attribute


def _open(invocation: Invocation, target: str, attribute: Any) -> "ActorSystem":
    """Open a system from a workflow, a list of them, or a function that returns one."""
    workflows = [attribute] if _is_workflow(attribute) else attribute
    if isinstance(workflows, list | tuple) and workflows:
        if all(map(_is_workflow, workflows)):
            return perdure.ActorSystem(invocation.path(), workflows)
    elif callable(attribute):
        arguments = _arguments_for(attribute, invocation, target)
        system = _call_users_code(f"{target} failed", attribute, *arguments)
        if isinstance(system, perdure.ActorSystem):
            return system
        raise Problem(Exit.USAGE, f"{target} returned {type(system).__name__}, not an ActorSystem")
    kinds = "a Workflow, a list of them, or a function that returns an ActorSystem"
    raise Problem(Exit.USAGE, f"{target} must be {kinds}")


def _is_workflow(value: object) -> bool:
    return isinstance(value, Workflow) or definition_of(value) is not None


def _arguments_for(opener: Callable[..., object], invocation: Invocation, target: str) -> list[Any]:
    """The directory, if the user's function takes one and should get it; or else nothing."""
    parameter = next(iter(check.signature(opener).parameters.values()), None)
    if parameter is None or parameter.kind >= parameter.KEYWORD_ONLY:
        if invocation.dir is not None:
            raise Problem(
                Exit.USAGE, f"{target} has no parameter to take --dir; drop it or add one"
            )
        return []
    if parameter.default is parameter.empty or invocation.names_directory:
        return [invocation.path()]
    return []


def _call_users_code(what: str, function: Callable[..., Any], *arguments: object) -> Any:
    """Call `function`. What it raises becomes one line that names the file and the line."""
    try:
        return function(*arguments)
    except PerdureError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[1:]
        places = [
            f" ({frame.filename}, line {frame.lineno})"
            for frame in frames
            if not frame.filename.startswith(("<", importlib.__file__))
        ]
        message = f"{what}: {type(error).__name__}: {error}{''.join(places[-1:])}"
        raise Problem(Exit.USAGE, message) from error


class _EscapingFormatter(logging.Formatter):
    """A log formatter that escapes control characters, as all other output does."""

    def formatMessage(self, record: logging.LogRecord) -> str:
        return output.escaped(super().formatMessage(record))

    def format(self, record: logging.LogRecord) -> str:
        """A traceback keeps its lines, indented so that none can pass for a record."""
        return "\n  ".join(map(output.escaped, super().format(record).split("\n")))


def _log_to_stderr() -> None:
    """Send log records to standard error, unless the served code has set up logging."""
    handler = logging.StreamHandler()
    handler.setFormatter(_EscapingFormatter("%(asctime)s %(levelname)s %(name)s: %(message)s"))
    logging.basicConfig(level=logging.INFO, handlers=[handler])


@click.command(cls=Command)
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    default=8420,
    metavar="N",
    help="The port, or with 0 any that is free.  [default: 8420]",
)
@click.option(
    "--token",
    envvar="PERDURE_UI_TOKEN",
    help="What a browser must present.  [default: $PERDURE_UI_TOKEN, or a random one]",
)
@pass_invocation
def ui(invocation: Invocation, host: str, port: int, token: str | None) -> None:
    """Serve the dashboard, and print its address."""
    from perdure._ui.dashboard import UI_PACKAGES

    if not all(map(find_spec, UI_PACKAGES)):
        raise Problem(Exit.UNAVAILABLE, "the dashboard needs an extra: pip install 'perdure[ui]'")
    from perdure._ui.serve import serve

    with invocation.connect() as client:
        serve(client, host=host, port=port, token=token)
