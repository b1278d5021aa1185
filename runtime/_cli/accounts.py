"""The commands that lock and erase accounts."""

import os
from typing import TYPE_CHECKING, Any

import click

from perdure import PurgeOrder
from perdure._base import checks as check
from perdure._cli import output, why
from perdure._cli.exits import Exit, Problem
from perdure._cli.invocation import Command, Group, Invocation, confirm, pass_invocation
from perdure._cli.json_input import read_json
from perdure._client import inspection

if TYPE_CHECKING:
    from perdure import Client, PurgeJob

holder_option = click.option(
    "--holder", default="operator", metavar="NAME", help="Whose hold.  [default: operator]"
)

EXPLAIN_WAIT_AFTER = 2.0  # seconds, after which `purge` says what it is waiting for


@click.command(cls=Command)
@click.argument("account")
@click.option("--yes", is_flag=True, help="Do not ask first.")
@click.option("--reason", default="", metavar="TEXT", help="Kept in the audit record.")
@click.option(
    "--principal",
    default=lambda: os.environ.get("USER", ""),
    metavar="NAME",
    help="Who ordered it, for the audit record.  [default: $USER]",
)
@click.option("--details", metavar="JSON", help="Passed to the host's purge_runner.")
@click.option("--expect-empty", is_flag=True, help="Fail, erasing nothing, if a run is unfinished.")
@click.option("--compact", is_flag=True, help="Then rewrite the store, so that the bytes are gone.")
@click.option("--timeout", type=float, metavar="SECONDS", help="Stop waiting after this long.")
@pass_invocation
def purge(
    invocation: Invocation, /, account: str, yes: bool, timeout: float | None, **order: Any
) -> None:
    """Erase an account's runs, keys and schedules, for good."""
    order["details"] = read_json(order["details"], what="--details")
    timeout = check.optional_duration("--timeout", timeout)
    try:
        PurgeOrder(account, 1, **order)  # so that nobody confirms an order that is then refused
    except TypeError as error:
        raise Problem(Exit.USAGE, str(error)) from None
    with invocation.connect() as client:
        if not yes:
            held = inspection.holdings(client, account)
            holds = "" if held is None else f"It holds {inspection.in_words(held)}. "
            where = invocation.store()
            confirm(
                f"Erase all data of account {account!r} in {where}? {holds}This cannot be undone.",
                unasked="a purge cannot be undone",
                declined="nothing was purged",
            )
        job = client.purge(account, **order)
        first_wait = EXPLAIN_WAIT_AFTER if timeout is None else min(EXPLAIN_WAIT_AFTER, timeout)
        try:
            report = job.result(timeout=first_wait)
        except TimeoutError:
            output.note(f"the account is locked and {_progress(client, job)}")
            report = job.result(timeout=None if timeout is None else timeout - first_wait)
    erased = output.counted(report.runs_erased, "run")
    invocation.report(report, f"purged {account} in job {report.job_id}: {erased} erased")
    if not report.runs_erased:  # a mistyped name would otherwise pass for an erasure
        output.note(f"account {account!r} had no runs; if you expected some, check its name")
    if report.error is not None:
        raise Problem(Exit.FAILED, f"the data is erased, but gate_release failed: {report.error}")


def _progress(client: "Client", job: "PurgeJob") -> str:
    parts = [f"purge job {job.id} is {job.state}"]
    obstacle = inspection.purge_obstacle(client, job.id)
    if not client.stats().hosted:
        needs_host = obstacle is None or obstacle.needs_host
        outlook = "and its hooks need one" if needs_host else "so it stops if this command does"
        parts.append(f"{why.NO_HOST}, {outlook}")
    return "; ".join(parts if obstacle is None else [*parts, f"it {obstacle.reason}"])


@click.group(cls=Group)
def gates() -> None:
    """Lock and unlock accounts."""


@gates.command()
@pass_invocation
def ls(invocation: Invocation) -> None:
    """List the locked accounts, and who holds each."""
    with invocation.connect() as client:
        holds = [
            {"account": account, "holder": holder, "note": note}
            for account, holders in client.gates.held().items()
            for holder, note in holders.items()
        ]
    invocation.list(holds, ("ACCOUNT", "HOLDER", "NOTE"), lambda hold: list(hold.values()))


@gates.command()
@click.argument("account")
@holder_option
@click.option("--note", default="", metavar="TEXT", help="Shown to whoever finds it locked.")
@pass_invocation
def take(invocation: Invocation, account: str, holder: str, note: str) -> None:
    """Lock an account. Its runs stand as if paused."""
    with invocation.connect() as client:
        held, replaced = inspection.holdings(client, account), client.gates.holders(account)
        client.gates.take(account, holder, note)
        _report_holders(invocation, account, client.gates.holders(account))
    if held is not None and inspection.is_empty(held):
        output.note(f"account {account!r} holds {inspection.in_words(held)}; check its name")
    if (earlier := replaced.get(holder)) and earlier != note:
        output.note(f"this replaced the note {earlier!r}; another --holder takes a hold of its own")


@gates.command()
@click.argument("account")
@holder_option
@pass_invocation
def release(invocation: Invocation, account: str, holder: str) -> None:
    """Release one hold on an account."""
    with invocation.connect() as client:
        released, holders = client.gates.release(account, holder), client.gates.holders(account)
    if not released and holder in holders:
        raise Problem(Exit.REFUSED, f"{holder!r} is a purge, and lets go only when it ends")
    if not released:
        message = f"{holder!r} has no hold on {account!r}; see `perdure gates ls`"
        raise Problem(Exit.NOT_FOUND, message)
    _report_holders(invocation, account, holders)


def _report_holders(invocation: Invocation, account: str, holders: dict[str, str]) -> None:
    state = f"locked by {', '.join(holders)}" if holders else "unlocked"
    invocation.report({"account": account, "holders": holders}, f"{account} is {state}")
