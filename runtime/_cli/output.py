"""Prints for every command. Users' text is escaped, so it cannot control the terminal."""

import json
import os
from collections.abc import Iterable, Iterator, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import click
import msgspec

WIDEST_COLUMN = 48  # a longer cell is shown whole, but does not widen the other rows

_COLOURS = {
    "completed": "green",
    "failed": "red",
    "blocked": "red",
    "cancelled": "magenta",
    "paused": "yellow",
    "waiting": "yellow",
    "retrying": "yellow",
    "running": "cyan",
    "interrupted": "yellow",
}


class Status(NamedTuple):
    """A table cell that holds a status, and is coloured by it."""

    word: str
    coloured_as: str | None = None  # another status, if its own colour would mislead


Row = Sequence[Status | str | int | None]


def escaped(text: str) -> str:
    """`text` on one line, with every unprintable character written as a backslash escape."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def shortened(text: str, limit: int = 200) -> str:
    return text if len(text) <= limit else text[: limit - 1] + "…"


def when(at: datetime | None) -> str | None:
    """A time in the local zone, to the second."""
    return None if at is None else at.astimezone().strftime("%Y-%m-%d %H:%M:%S")


def span(seconds: float) -> str:
    """A duration in one unit, such as "3 min"."""
    if seconds < 1:
        return f"{max(seconds, 0) * 1000:.0f} ms"
    for unit, size in (("d", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.1f} s"


def now() -> datetime:
    return datetime.now(UTC)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def table(rows: Iterable[Row], headings: Sequence[str] = ()) -> Iterator[str]:
    """One line for each row, never wrapped or cut, so that ids can be copied and searched for.

    Rich's own tables do both, and take a millisecond a row.
    """
    from rich.cells import cell_len

    body = [*([headings] if headings else []), *rows]
    texts = [[_text(cell) for cell in row] for row in body]
    widths = [min(max(map(cell_len, column)), WIDEST_COLUMN) for column in zip(*texts, strict=True)]
    for row, cells in zip(body, texts, strict=True):
        line = ""
        for cell, text, width in zip(row, cells, widths, strict=True):
            colour = _COLOURS.get(cell.coloured_as or text) if isinstance(cell, Status) else None
            line += _styled(text, fg=colour) if colour else text
            line += " " * (max(width - cell_len(text), 0) + 2)
        yield _styled(line.rstrip(), bold=True) if row is headings else line.rstrip()


def print_lines(lines: Iterable[str]) -> None:
    """Print lines that are already escaped."""
    for line in lines:
        click.echo(line)


def print_json(data: object) -> None:
    click.echo(json.dumps(data, default=_for_json))


def say(message: str) -> None:
    """Print one line of a result on standard output."""
    click.echo(escaped(message))


def note(message: str) -> None:
    """Print a remark or an error on standard error."""
    click.echo(escaped(f"perdure: {message}"), err=True)


def _text(cell: Status | str | int | None) -> str:
    return "-" if cell is None else escaped(str(cell.word if isinstance(cell, Status) else cell))


def _styled(text: str, **style: Any) -> str:
    return text if os.environ.get("NO_COLOR") else click.style(text, **style)


def _for_json(value: object) -> object:
    if isinstance(value, datetime):
        return value.isoformat()
    if isinstance(value, msgspec.Struct):
        fields = msgspec.structs.asdict(value)
        return {name: field for name, field in fields.items() if not name.startswith("_")}
    raise TypeError(f"{type(value).__name__} has no form in JSON")
