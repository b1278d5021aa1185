"""The long-running commands: `serve`, a dedicated host, and `ui`, the dashboard."""

import contextlib
import logging
import os
import queue
from importlib.util import find_spec
from typing import TYPE_CHECKING

import click

from perdure import StorageError
from perdure._base import checks as check
from perdure._cli import output
from perdure._cli.applications import load, open_system
from perdure._cli.exits import Exit, Problem
from perdure._cli.invocation import Command, Invocation, on_sigterm, pass_invocation

if TYPE_CHECKING:
    from perdure import ActorSystem

HEALTH_CHECK_INTERVAL = 1.0


@click.command(cls=Command)
@click.argument("target", metavar="MODULE:ATTRIBUTE", required=False)
@click.option(
    "--grace",
    default=10.0,
    metavar="SECONDS",
    help="How long running steps get to finish after SIGTERM.  [default: 10]",
)
@pass_invocation
def serve(invocation: Invocation, target: str | None, grace: float) -> None:
    """Be the host that runs a store's steps, until SIGTERM.

    The attribute is a workflow or an activity, a list of them, or a function that opens and
    returns an ActorSystem. If that function has a parameter, it is given the store.
    """
    check.duration("--grace", grace)
    stops: queue.SimpleQueue[None] = queue.SimpleQueue()  # safe to fill from a signal handler
    attribute = load(target)
    with on_sigterm(lambda: stops.put(None)), open_system(invocation, target, attribute) as system:
        _log_to_stderr()
        served = target or "the project"
        invocation.report({"serving": target, "pid": os.getpid()}, f"serving {served}")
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
