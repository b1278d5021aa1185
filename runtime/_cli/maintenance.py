"""The commands that compact, back up and verify the store."""

import os

import click

from perdure._cli import output
from perdure._cli.exits import Exit, Problem
from perdure._cli.invocation import Command, Invocation, pass_invocation


@click.command(cls=Command)
@pass_invocation
def compact(invocation: Invocation) -> None:
    """Rewrite the store, so that deleted bytes leave its files."""
    directory = invocation.store()

    def size() -> int:
        files = (directory.data, directory.wal)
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
    """Copy the store into a new directory, which opens as a store."""
    if not destination:
        raise Problem(Exit.USAGE, "the destination must not be empty")
    path = os.path.abspath(destination)
    with invocation.connect() as client:
        client.backup(path)
    invocation.report({"path": path}, f"backed up to {path}")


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
