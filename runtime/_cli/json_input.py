"""JSON that is given inline, in a file or on standard input."""

import json
import math
import os
from typing import Any, BinaryIO

import click

from perdure._cli.exits import Exit, Problem
from perdure.storage.schema.values import MAX_VALUE_SIZE

file_option = click.option(
    "--file",
    type=click.File("rb"),
    help="Read the JSON from this file, or with - from standard input.",
)


def read_json(inline: str | None, file: BinaryIO | None = None, what: str = "the argument") -> Any:
    """Parse the JSON of an argument or a file. The result is None if neither is given."""
    if inline is not None and file is not None:
        raise Problem(Exit.USAGE, "give the JSON either inline or with --file, not both")
    if file is not None:
        return _parse(file.read(MAX_VALUE_SIZE + 1), getattr(file, "name", "<stdin>"), "")
    if inline is not None:
        hint = "; write true, false, null, or text in double quotes that the shell keeps: '\"yes\"'"
        return _parse(os.fsencode(inline), what, hint)
    return None


def _parse(content: bytes, source: str, hint: str) -> Any:
    if len(content) > MAX_VALUE_SIZE:
        problem = f"is over the limit of {MAX_VALUE_SIZE} bytes"
    else:
        try:
            return json.loads(content, parse_constant=_finite, parse_float=_finite)
        except UnicodeDecodeError:
            problem = "is not Unicode text; save it as UTF-8"
        except RecursionError:
            problem = "is nested too deeply"
        except ValueError as error:
            problem = f"is not JSON: {error}{hint}"
    raise Problem(Exit.USAGE, f"{source} {problem}")


def _finite(text: str) -> float:
    """Parse a float, but refuse NaN, Infinity and 1e999, which Python's parser accepts."""
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text[:40]} is not a finite number")
    return number


def read_arguments(inline: str) -> Any:
    """The input that stands for a function's arguments: by position, or by name."""
    from perdure._base.arguments import as_input

    given = read_json(inline, None)
    if not isinstance(given, list | dict):
        raise click.UsageError("""--args takes a list or an object, as '[42]' or '{"total": 42}'""")
    return as_input(tuple(given), {}) if isinstance(given, list) else as_input((), given)
