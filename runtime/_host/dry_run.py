"""Learns what code an application opens its system with, and lets none of that code run."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from contextvars import ContextVar

from msgspec import Struct

from perdure.actors.protocol.code import Code
from perdure.storage.backends.postgres.address import PostgresStore


class DryRun(Struct):
    """While one is current, an `ActorSystem` opens `scratch`, runs no step, and fills this in."""

    scratch: str
    store: str | PostgresStore | None = None  # what it was asked to open
    code: Callable[[], dict[str, Code]] = dict
    executors: Collection[str] = ()
    worker_init: Callable[[], object] | None = None


current_dry_run: ContextVar[DryRun | None] = ContextVar("current_dry_run", default=None)


@contextlib.contextmanager
def dry_run() -> Iterator[DryRun]:
    import tempfile  # here, since every host imports this module

    with tempfile.TemporaryDirectory(prefix="perdure-check-") as scratch:
        outside = current_dry_run.set(run := DryRun(scratch))
        try:
            yield run
        finally:
            current_dry_run.reset(outside)
