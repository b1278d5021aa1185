"""The options that choose runs, which `ls`, `count` and the commands that act on runs share."""

import functools
from collections.abc import Callable
from datetime import datetime
from typing import Any, NamedTuple

import click

from perdure import RunStatus
from perdure._cli import output
from perdure._client.filter_text import read_tags, read_time
from perdure.storage.schema.events import DECIDED

UNFINISHED = [status for status in RunStatus if status not in DECIDED]


class Filters(NamedTuple):
    """A run must have one of `statuses`, if there are any, and match all of `others`."""

    statuses: list[str]
    others: dict[str, Any]  # the arguments of `Client.runs` that were given

    @property
    def are_given(self) -> bool:
        return bool(self.statuses or self.others)

    def by_status(self) -> list[dict[str, Any]]:
        """The arguments of one call of `Client.runs` for each status."""
        return [{"status": status, **self.others} for status in self.statuses] or [self.others]


def _tags(
    context: click.Context, option: click.Parameter, pairs: tuple[str, ...]
) -> dict[str, str] | None:
    try:
        return read_tags(pairs)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def _time(context: click.Context, option: click.Parameter, text: str | None) -> datetime | None:
    try:
        return None if text is None else read_time(text, output.now())
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


def tag_option(help: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    return click.option(
        "--tag", "tags", multiple=True, metavar="NAME=VALUE", callback=_tags, help=help
    )


_OPTIONS = [
    click.option(
        "--status",
        "statuses",
        multiple=True,
        type=click.Choice([str(status) for status in RunStatus]),
        metavar="STATUS",
        help=f"Only runs with this status; may be repeated. One of {', '.join(RunStatus)}.",
    ),
    click.option("--unfinished", is_flag=True, help="Only runs that have no outcome yet."),
    click.option("--workflow", metavar="NAME", help="Only runs of this workflow."),
    click.option("--account", metavar="NAME", help="Only runs of this account."),
    tag_option("Only runs with this tag; may be repeated."),
    click.option("--parent", metavar="RUN", help="Only runs that this run called or spawned."),
    click.option("--retry-of", metavar="RUN", help="Only retries of this run."),
    click.option(
        "--since",
        metavar="TIME",
        callback=_time,
        help="Only runs created then or later: a time with its zone, or an age such as 2h.",
    ),
    click.option("--until", metavar="TIME", callback=_time, help="Only runs created before then."),
]
_OTHERS = "workflow", "account", "tags", "parent", "retry_of", "since", "until"


def filter_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the options to a command, whose function gets them as one argument, `filters`."""

    @functools.wraps(command)
    def with_filters(*, statuses: tuple[str, ...], unfinished: bool, **options: Any) -> Any:
        others = {name: value for name in _OTHERS if (value := options.pop(name)) is not None}
        chosen = sorted({*statuses, *(UNFINISHED if unfinished else ())})
        return command(filters=Filters(chosen, others), **options)

    for option in reversed(_OPTIONS):
        option(with_filters)
    return with_filters
