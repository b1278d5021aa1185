"""The commands that start, pause, resume, cancel and retry runs, and send them input."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from perdure import InvalidWorkflow, RunEnded, RunStatus
from perdure._base import checks as check
from perdure._cli import output, run_views, why
from perdure._cli.exits import Exit, Problem, as_problem
from perdure._cli.filters import Filters, filter_options, tag_option
from perdure._cli.invocation import Command, Invocation, pass_invocation
from perdure._cli.json_input import file_option, read_arguments, read_json
from perdure._cli.matches import act_on_matches
from perdure._client import bulk, inspection
from perdure.actors.protocol.errors import Refusal

if TYPE_CHECKING:
    from perdure import Client, Run

runs_argument = click.argument("run_ids", metavar="[RUN...]", nargs=-1)
yes_option = click.option("--yes", is_flag=True, help="With filters, do not ask first.")


@click.command(cls=Command)
@click.argument("workflow")
@click.argument("inline", metavar="[JSON]", required=False)
@file_option
@click.option("--args", metavar="JSON", help="A function's arguments, as a list or an object.")
@click.option("--id", metavar="ID", help="The run's id. The same id again gives the same run.")
@click.option("--account", metavar="NAME", help="The account that the run belongs to.")
@click.option("--priority", default=0, metavar="N", help="Higher goes first.  [default: 0]")
@click.option("--serial-key", metavar="KEY", help="Runs with one key go one at a time.")
@click.option("--delay", type=float, metavar="SECONDS", help="Begin only after this long.")
@tag_option("A tag to find the run by; may be repeated.")
@click.option(
    "--busy",
    type=click.Choice(["queue", "join", "replace"]),
    default="queue",
    help="What to do about undecided runs with the serial key.  [default: queue]",
)
@pass_invocation
def start(
    invocation: Invocation,
    /,
    workflow: str,
    inline: str | None,
    file: BinaryIO | None,
    args: str | None,
    **options: Any,
) -> None:
    """Start a run with JSON as its input, and print its id."""
    if args is not None and (inline is not None or file is not None):
        raise click.UsageError("give the input or --args, not both")
    input = read_json(inline, file) if args is None else read_arguments(args)
    with invocation.connect() as client:
        try:
            run: Run[Any] = client.start(workflow, input, **options)
        except InvalidWorkflow:
            message = f"no host has registered a workflow named {workflow!r} in this store"
            raise Problem(Exit.NOT_FOUND, message) from None
        report_new(invocation, client, run)


@click.command(cls=Command)
@click.argument("run_id", metavar="[RUN]", required=False)
@click.option("--from-step", metavar="STEP", help="Also redo this step and all that follow it.")
@click.option("--id", metavar="ID", help="The new run's id, which makes this safe to repeat.")
@yes_option
@filter_options
@pass_invocation
def retry(
    invocation: Invocation,
    run_id: str | None,
    from_step: str | None,
    id: str | None,
    filters: Filters,
    yes: bool,
) -> Exit:
    """Redo what RUN did not complete in a new run, and print its id.

    With filters, it retries each match that has had no retry and that no parent called.
    """
    if _uses_filters(invocation, run_id is not None, filters):
        if id is not None:
            raise click.UsageError("--id is for one RUN; with filters, a repeat is safe without it")
        step = check.optional_name("--from-step", from_step)
        return act_on_matches(invocation, bulk.Retry(step), filters, yes=yes)
    assert run_id is not None
    with invocation.connect() as client:
        from perdure._client.relatives import retries_of

        run = client.run(run_id)
        earlier = [each.id for each in retries_of(client, run) if each.id != id]
        report_new(invocation, client, run.retry(from_step, id=id))
        if earlier:
            output.note(f"{run.id} had been retried before, most recently as {earlier[0]}")
    return Exit.OK


@click.command(cls=Command)
@click.argument("run_id", metavar="RUN")
@click.argument("name")
@click.argument("inline", metavar="[JSON]", required=False)
@file_option
@click.option("--id", metavar="ID", help="A second send with this id does nothing.")
@click.option("--step", metavar="STEP", help="Refuse unless this step waits for NAME now.")
@pass_invocation
def send(
    invocation: Invocation,
    /,
    run_id: str,
    name: str,
    inline: str | None,
    file: BinaryIO | None,
    **options: Any,
) -> None:
    """Send JSON to a run as the input called NAME."""
    value = read_json(inline, file)
    with invocation.connect() as client:
        run = client.run(run_id)
        awaited = {step.waiting_for for step in run_views.all_steps(run.info()) if step.waiting_for}
        is_repeat = bool(options["id"] and inspection.was_sent(client, run, options["id"]))
        run.send(name, value, **options)
        data = {"id": run.id, "name": name}
        if is_repeat:
            line = f"nothing was sent: {run.id} already has an input with that id"
            invocation.report(data | {"repeat": True}, line)
        else:
            no_value = ", with the value null" if inline is None and file is None else ""
            invocation.report(data, f"sent '{name}' to {run.id}{no_value}")
        if awaited and name not in awaited:  # most likely a typo, which would otherwise not show
            others = output.shortened(", ".join(f"'{other}'" for other in sorted(awaited)))
            output.note(f"the run waits for {others}; '{name}' is kept until a step asks for it")


@click.command(cls=Command)
@runs_argument
@yes_option
@filter_options
@pass_invocation
def pause(invocation: Invocation, run_ids: tuple[str, ...], filters: Filters, yes: bool) -> Exit:
    """Pause runs, by id or by filter. Their steps in flight finish."""
    if _uses_filters(invocation, bool(run_ids), filters):
        return act_on_matches(invocation, bulk.Pause(), filters, yes=yes)

    def act(run: "Run[Any]") -> None:
        run.pause()
        if not run.is_paused:
            raise _has_ended(run)

    return _for_each(invocation, run_ids, act)


@click.command(cls=Command)
@runs_argument
@yes_option
@filter_options
@pass_invocation
def resume(invocation: Invocation, run_ids: tuple[str, ...], filters: Filters, yes: bool) -> Exit:
    """Resume paused runs, and give blocked ones another chance, by id or by filter."""
    if _uses_filters(invocation, bool(run_ids), filters):
        return act_on_matches(invocation, bulk.Resume(), filters, yes=yes)

    def act(run: "Run[Any]") -> None:
        if run.info(steps=False).closed_at is not None:
            raise _has_ended(run)
        run.resume()

    return _for_each(invocation, run_ids, act)


@click.command(cls=Command)
@runs_argument
@click.option("--reason", default="", metavar="TEXT", help="Kept with the run.")
@click.option("--kill", is_flag=True, help="Also end the processes of the steps in flight.")
@yes_option
@filter_options
@pass_invocation
def cancel(
    invocation: Invocation,
    run_ids: tuple[str, ...],
    reason: str,
    kill: bool,
    filters: Filters,
    yes: bool,
) -> Exit:
    """Cancel runs for good, by id or by filter."""
    if _uses_filters(invocation, bool(run_ids), filters):
        action = bulk.Cancel(check.text("--reason", reason), kill)
        return act_on_matches(invocation, action, filters, yes=yes)

    def act(run: "Run[Any]") -> None:
        if not run.cancel(reason, kill=kill) and run.status is not RunStatus.CANCELLED:
            raise _has_ended(run)

    return _for_each(invocation, run_ids, act)


@click.command("retry-now", cls=Command)
@click.argument("run_ids", metavar="RUN...", nargs=-1, required=True)
@pass_invocation
def retry_now(invocation: Invocation, run_ids: tuple[str, ...]) -> Exit:
    """End the backoffs of runs, so that what failed is tried again at once."""

    def act(run: "Run[Any]") -> None:
        if run.info(steps=False).closed_at is not None:
            raise _has_ended(run)
        run.retry_now()

    return _for_each(invocation, run_ids, act)


def _uses_filters(invocation: Invocation, has_ids: bool, filters: Filters) -> bool:
    invocation.store()  # a mistyped directory is the first thing to mend
    if has_ids and filters.are_given:
        raise click.UsageError("give RUN or filters, not both")
    if not (has_ids or filters.are_given):
        raise click.UsageError("give RUN, or filters such as --status and --tag")
    return filters.are_given


def _for_each(
    invocation: Invocation, run_ids: tuple[str, ...], act: Callable[["Run[Any]"], None]
) -> Exit:
    """Apply `act` to each run, and print its new status.

    A refusal does not stop the others; the first one gives the exit code.
    """
    code = Exit.OK
    with invocation.connect() as client:
        for run_id in run_ids:
            try:
                act(run := client.run(run_id))
                info = run.info(steps=False)
            except Refusal as refusal:
                output.note(str(refusal))
                code = code or as_problem(refusal).code
                continue
            invocation.report(*run_views.status_report(run.id, info.status, info.reason))
    return code


def _has_ended(run: "Run[Any]") -> RunEnded:
    return RunEnded(f"run {run.id!r} has already ended, as {run.status}")


def report_new(invocation: Invocation, client: "Client", run: "Run[Any]") -> None:
    """Print a new run's id, and a note if no host is there to run it."""
    invocation.report({"id": run.id}, run.id)
    if not client.stats().hosted:
        output.note(f"{why.NO_HOST}; the run is stored, and goes on when one starts")
