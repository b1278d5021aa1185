"""The options `--dir`, `--schema` and `--json`, which a command takes before or after its name."""

import contextlib
import os
import signal
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import click
from click.shell_completion import CompletionItem

import perdure
from perdure._cli import output
from perdure._cli.exits import Exit, Problem
from perdure.storage.backends.postgres.address import PostgresStore, is_url

if TYPE_CHECKING:
    from perdure import ActorSystem, Client

DIRECTORY_VARIABLE = "PERDURE_DIR"

# Opens a system, given the store and some workflows.
Opener: TypeAlias = Callable[[Any, Sequence[Any]], "ActorSystem"]


class Invocation:
    """One use of the command line: its shared options, and what `main` was given."""

    def __init__(
        self, store: str | PostgresStore | None = None, opener: Opener | None = None
    ) -> None:
        self.default_store, self.opener = store, opener
        self.dir: str | PostgresStore | None = None
        self.schema: str | None = None
        self.json = False

    @property
    def names_store(self) -> bool:
        return self.dir is not None or bool(self._default())

    def _default(self) -> str | PostgresStore | None:
        return self.default_store or os.environ.get(DIRECTORY_VARIABLE)

    def place(self) -> Path | PostgresStore:
        """The store that was named, whether or not it exists."""
        named = self._default() if self.dir is None else self.dir
        if not named:
            raise Problem(Exit.USAGE, f"name the store with --dir, or set {DIRECTORY_VARIABLE}")
        return self.locate(named)

    def locate(self, named: str | PostgresStore) -> Path | PostgresStore:
        """Every URL on the command line gets `--schema`."""
        if isinstance(named, str) and not is_url(named):
            return Path(os.path.expanduser(named)).absolute()
        store = PostgresStore(named) if isinstance(named, str) else named
        return (
            store if self.schema is None else PostgresStore(store._url, self.schema, store._lease)
        )

    def store(self) -> Path | PostgresStore:
        """The store that was named, which must exist."""
        from perdure.storage.backends.locations import holds_store  # which `--help` does without

        if not holds_store(place := self.place()):
            default = "the settings" if self.default_store else DIRECTORY_VARIABLE
            source = default if self.dir is None else "--dir"
            source += "" if isinstance(place, Path) else " and --schema"
            raise Problem(Exit.NOT_FOUND, f"there is no store in {place}; check {source}")
        return place

    def connect(self) -> "Client":
        return perdure.connect(self.store())

    def report(self, data: object, message: str) -> None:
        """Print `message` or, with --json, `data`."""
        if self.json:
            output.print_json(data)
        else:
            output.say(message)

    def list(
        self, items: Iterable[Any], headings: Sequence[str], row: Callable[[Any], output.Row]
    ) -> None:
        """Print a table or, with --json, a line of JSON for each item."""
        if self.json:
            for item in items:
                output.print_json(item)
        else:
            output.print_lines(output.table(map(row, items), headings))


def _remember(context: click.Context, option: click.Parameter, value: object) -> None:
    """Store an option in the `Invocation`. A default must not replace an earlier value."""
    if value not in (None, False):
        setattr(context.ensure_object(Invocation), str(option.name), value)


def _directories(
    context: click.Context, option: click.Parameter, typed: str
) -> list[CompletionItem]:
    return [CompletionItem(typed, type="dir")]  # the shell lists them itself


class Command(click.Command):
    """A click command that also takes the shared options."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        shared: dict[str, Any] = {"callback": _remember, "expose_value": False}
        where = f"The store's directory or PostgreSQL URL.  [default: ${DIRECTORY_VARIABLE}]"
        schema = "The schema of a store in PostgreSQL.  [default: perdure]"
        self.params += [
            click.Option(
                ["--dir"], metavar="PATH", help=where, shell_complete=_directories, **shared
            ),
            click.Option(["--schema"], metavar="NAME", help=schema, **shared),
            click.Option(["--json"], is_flag=True, help="Print JSON, an object a line.", **shared),
        ]


class Group(Command, click.Group):
    """A click group that takes the shared options, as do its commands."""

    command_class = Command


pass_invocation = click.make_pass_decorator(Invocation, ensure=True)


def confirm(question: str, *, unasked: str, declined: str) -> None:
    """Ask on the terminal, and raise unless the answer is yes. The others begin the two errors."""
    if not sys.stdin or not sys.stdin.isatty():
        raise Problem(Exit.USAGE, f"{unasked}; with no terminal to ask on, add --yes")
    click.echo(output.escaped(f"{question} [y/N] "), nl=False, err=True)
    if sys.stdin.readline().strip().lower() not in ("y", "yes"):
        raise Problem(Exit.REFUSED, declined)


@contextlib.contextmanager
def on_sigterm(handle: Callable[[], object]) -> Iterator[None]:
    """Call `handle` on SIGTERM, for the length of the block."""
    before = signal.signal(signal.SIGTERM, lambda *_: handle())
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
