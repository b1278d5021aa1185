"""The commands that mend a run without starting another."""

from typing import BinaryIO

import click

from perdure._cli.invocation import Command, Invocation, pass_invocation
from perdure._cli.json_input import file_option, read_json


@click.command(cls=Command)
@click.argument("run_id", metavar="RUN")
@click.argument("step")
@click.argument("inline", metavar="[JSON]", required=False)
@file_option
@click.option("--item", type=int, metavar="N", help="Which item of a map, from 0.")
@pass_invocation
def complete(
    invocation: Invocation,
    run_id: str,
    step: str,
    inline: str | None,
    file: BinaryIO | None,
    item: int | None,
) -> None:
    """Settle a step, an activity's call or a clean-up step by hand, with JSON as its result."""
    value = read_json(inline, file)
    with invocation.connect() as client:
        run = client.run(run_id)
        run.complete_step(step, value, item=item)
        what = f"'{step}'" if item is None else f"item {item} of '{step}'"
        data = {"id": run.id, "step": step, "item": item, "status": (status := run.status)}
        invocation.report(data, f"completed {what}; {run.id} is {status}")
