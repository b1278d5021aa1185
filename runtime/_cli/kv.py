"""The commands that read the key-value store."""

import base64
import os
import sys

import click

from perdure._cli import output
from perdure._cli.exits import Exit, Problem
from perdure._cli.invocation import Group, Invocation, pass_invocation

account_option = click.option("--account", metavar="NAME", help="Read this account's keys.")


@click.group(cls=Group)
def kv() -> None:
    """Read the keys that steps have written."""


@kv.command()
@click.argument("key")
@account_option
@pass_invocation
def get(invocation: Invocation, key: str, account: str | None) -> None:
    """Print a key's value: into a file or a pipe, its exact bytes."""
    with invocation.connect() as client:
        value = client.kv.get(os.fsencode(key), account=account)
    if value is None:
        owner = "the runs with no account" if account is None else f"account {account!r}"
        raise Problem(Exit.NOT_FOUND, f"there is no key {key!r} among those of {owner}")
    if invocation.json:
        output.print_json(_field("key", os.fsencode(key)) | _field("value", value))
    elif sys.stdout.isatty():
        output.print_lines(map(output.escaped, _text(value).removesuffix("\n").split("\n")))
    else:
        click.echo(value, nl=False)


@kv.command()
@click.argument("prefix", default="")
@account_option
@pass_invocation
def ls(invocation: Invocation, prefix: str, account: str | None) -> None:
    """List the keys under PREFIX in order, with their values."""
    with invocation.connect() as client:
        for key, value in client.kv.scan(os.fsencode(prefix), account=account):
            if invocation.json:
                output.print_json(_field("key", key) | _field("value", value))
            else:
                cells = _text(key), output.shortened(_text(value))
                output.print_lines(["\t".join(map(output.escaped, cells))])


def _text(content: bytes) -> str:
    return content.decode(errors="backslashreplace")


def _field(name: str, content: bytes) -> dict[str, str]:
    """A JSON field for bytes: `name` if they are UTF-8, and otherwise `name_base64`."""
    try:
        return {name: content.decode()}
    except UnicodeDecodeError:
        return {f"{name}_base64": base64.b64encode(content).decode()}
