"""The command that lists the calls which were refused after their transaction had committed."""

from operator import attrgetter
from typing import Any

import click

from perdure._cli.invocation import Command, Invocation, pass_invocation
from perdure._cli.output import Row, shortened, when
from perdure.actors.protocol import queries
from perdure.actors.protocol.views import moment

HEADINGS = ("WHEN", "CALL", "RUN", "NAME", "ERROR")


@click.command(cls=Command)
@pass_invocation
def refused(invocation: Invocation) -> None:
    """List the starts and inputs that committed with within=, and were then refused."""
    with invocation.connect() as client:
        page: queries.RefusalPage = client._port.perform(queries.ListRefusals(None))
        refusals = page.refusals
        while page.after is not None:
            page = client._port.perform(queries.ListRefusals(page.after))
            refusals += page.refusals
    newest_first = [
        {
            "at": moment(each.at),
            "call": each.call,
            "run": each.run_id,
            "name": each.name,
            "error": {"type": each.error_type, "message": each.message},
        }
        for each in sorted(refusals, key=attrgetter("row"), reverse=True)
    ]
    invocation.list(newest_first, HEADINGS, _row)


def _row(refusal: dict[str, Any]) -> Row:
    error = shortened("{type}: {message}".format(**refusal["error"]), 300)
    return when(refusal["at"]), refusal["call"], refusal["run"], refusal["name"], error
