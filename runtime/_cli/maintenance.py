"""The commands that compact, back up and verify the store, and check code against it."""

import contextlib
import os
import sys

import click
from msgspec.structs import astuple

from perdure._cli import output
from perdure._cli.exits import Exit, Problem
from perdure._cli.invocation import Command, Invocation, pass_invocation
from perdure.storage.backends.lmdb.directory import Directory
from perdure.storage.backends.postgres.address import PostgresStore, is_url


@click.command(cls=Command)
@pass_invocation
def compact(invocation: Invocation) -> None:
    """Rewrite the store, so that deleted bytes leave its files."""
    store = invocation.store()

    def size() -> int:
        if isinstance(store, PostgresStore):
            from perdure.storage.backends.postgres.schema import size_of  # which needs psycopg

            return size_of(store)
        files = (Directory(store).data, Directory(store).wal)
        return sum(file.stat().st_size for file in files if file.exists())

    before = size()
    with invocation.connect() as client:
        client.compact()
    after = size()
    sizes = {"bytes_before": before, "bytes_after": after}
    invocation.report(sizes, f"compacted from {before:,} to {after:,} bytes")


@click.command(cls=Command)
@click.argument("destination", type=click.Path(file_okay=False))
@pass_invocation
def backup(invocation: Invocation, destination: str) -> None:
    """Copy the store into a new directory, or a new schema at a PostgreSQL URL."""
    if not destination:
        raise Problem(Exit.USAGE, "the destination must not be empty")
    path = invocation.locate(destination) if is_url(destination) else os.path.abspath(destination)
    with invocation.connect() as client:
        client.backup(path)
    invocation.report({"path": str(path)}, f"backed up to {path}")


@click.command(cls=Command)
@pass_invocation
def verify(invocation: Invocation) -> None:
    """Check every page and checksum, and replay every run."""
    from perdure._cli.verification import verify_store

    findings = verify_store(invocation.store())
    runs, records = output.counted(findings.runs, "run"), output.counted(findings.records, "record")
    if invocation.json:
        output.print_json(findings)
    else:
        for problem in findings.problems or [f"the store is sound: {runs}, {records}"]:
            output.say(problem)
    if findings.problems:
        problems = output.counted(len(findings.problems), "problem")
        raise Problem(Exit.DAMAGED, f"the store is damaged: {problems} found")


@click.command(cls=Command)
@click.argument("target", metavar="MODULE:ATTRIBUTE", required=False)
@pass_invocation
def check(invocation: Invocation, target: str | None) -> Exit:
    """List the unfinished runs that this code would block. It takes what `serve` takes.

    It replays workflow functions on a copy of the store, and runs no step and no activity.
    """
    from perdure._cli import applications
    from perdure._cli.deploy_check import DeployCheck
    from perdure._cli.store_copy import opened_copy
    from perdure._host.dry_run import dry_run
    from perdure.storage.store import Store

    if invocation.names_store:
        invocation.store()  # a mistyped one is refused before any of the user's code runs
    with contextlib.redirect_stdout(sys.stderr), dry_run() as host:
        applications.open_system(invocation, target, applications.load(target)).close()
    if not invocation.names_store:
        invocation.dir = host.store
    with contextlib.redirect_stdout(sys.stderr), opened_copy(invocation.store()) as backend:
        if host.worker_init is not None:
            applications.call_users_code("worker_init failed", host.worker_init)
        deploy = DeployCheck(Store(backend), host.code(), host.executors)
        findings = list(deploy.findings())
    runs = output.counted(deploy.checked, "unfinished run")
    if findings:
        invocation.list(findings, ("RUN", "WORKFLOW", "WHY"), astuple)
        raise Problem(Exit.FAILED, f"{len(findings):,} of {runs} would block")
    if not invocation.json:
        output.say(f"none of {runs} would block")
    return Exit.OK
