"""`manage.py perdure`."""

import argparse
import sys
from collections.abc import Sequence
from typing import Any

from django.core.management import BaseCommand, CommandError, CommandParser

from perdure.cli import main
from perdure.django import Backend
from perdure.django._api import task_backends

USAGE = 2  # the command line's exit code for bad arguments

# The options that are not the command line's, and how many values each takes.
OWN_OPTIONS = {"--backend": 1, "--settings": 1, "--pythonpath": 1, "--skip-checks": 0}


class Command(BaseCommand):
    help = "See and operate the project's tasks and workflows; `serve` runs them."

    def add_arguments(self, parser: CommandParser) -> None:
        parser.add_argument("--backend", metavar="ALIAS", help="The key of TASKS to use.")
        parser.add_argument("args", nargs=argparse.REMAINDER, help="See `perdure --help`.")

    def run_from_argv(self, argv: list[str]) -> None:
        """Django's parser would take `--help` and `--version`, and refuse `--json`."""
        own, others = _split(argv[2:])
        super().run_from_argv([*argv[:2], *own, "--", *others])

    def handle(self, *args: str, **options: Any) -> None:
        backend = _backend(options["backend"])
        code = main(
            args[1:] if args[:1] == ("--",) else args,
            name="manage.py perdure",
            store=backend._options.store,
            open_system=backend._open_system,
        )
        if code:
            sys.exit(code)


def _split(words: Sequence[str]) -> tuple[list[str], list[str]]:
    own: list[str] = []
    others: list[str] = []
    values = 0
    for position, word in enumerate(words):
        if word == "--":
            return own, [*others, *words[position:]]
        if values or word.partition("=")[0] in OWN_OPTIONS:
            values = 0 if values else OWN_OPTIONS.get(word, 0)
            own.append(word)
        else:
            others.append(word)
    return own, others


def _backend(alias: str | None) -> Backend:
    """The one that is named; or else the default one, or the only one."""
    found = {each.alias: each for each in task_backends.all() if isinstance(each, Backend)}
    if not found:
        raise CommandError('no BACKEND in TASKS is "perdure.django.Backend"', returncode=USAGE)
    if alias is None:
        alias = next(iter(found)) if len(found) == 1 else "default"
    if alias not in found:
        raise CommandError(f"--backend must be one of {', '.join(found)}", returncode=USAGE)
    return found[alias]
