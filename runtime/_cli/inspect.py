"""The commands that show runs and counts."""

import contextlib
import heapq
from collections.abc import Iterator
from itertools import groupby, islice
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import asdict

from perdure import AccountLocked, CorruptStore, RunNotFound
from perdure._cli import output, run_views, why
from perdure._cli.filters import Filters, filter_options
from perdure._cli.invocation import Command, Invocation, pass_invocation
from perdure._cli.output import Row, counted, shortened, when
from perdure._client import display, inspection

if TYPE_CHECKING:
    from perdure import Client, Event, Run, RunInfo, StoredValue


@click.command(cls=Command)
@filter_options
@click.option(
    "--limit",
    type=click.IntRange(0, 2**62),
    default=50,
    metavar="N",
    help="List at most this many, or with 0 all.  [default: 50]",
)
@pass_invocation
def ls(invocation: Invocation, /, filters: Filters, limit: int) -> None:
    """List runs, newest first, with what each waits for."""
    with invocation.connect() as client:
        hosted = client.stats().hosted
        found = _matching(client, filters)
        summaries = _summaries(found, hosted)
        headings = ("ID", "WORKFLOW", "ACCOUNT", "STATUS", "CREATED", "WHY")
        invocation.list(islice(summaries, limit or None), headings, _run_row)
        if next(found, None) is not None:
            output.note(f"these are the newest {limit}; --limit 0 lists all")
        run_views.note_locked_accounts(client, filters.others.get("account"))


@click.command(cls=Command)
@filter_options
@pass_invocation
def count(invocation: Invocation, /, filters: Filters) -> None:
    """Count the runs that `ls` would list."""
    with invocation.connect() as client:
        total = sum(client.count(**arguments) for arguments in filters.by_status())
        invocation.report({"count": total}, str(total))
        run_views.note_locked_accounts(client, filters.others.get("account"))


def _matching(client: "Client", filters: Filters) -> Iterator[tuple["Run[Any]", "RunInfo"]]:
    """The runs that match, newest first."""

    def with_infos(runs: Iterator["Run[Any]"]) -> Iterator[tuple["Run[Any]", "RunInfo"]]:
        for run in runs:
            with contextlib.suppress(RunNotFound, AccountLocked):  # since it was listed
                yield run, run.info(steps=False)

    lists = [with_infos(client.runs(**arguments)) for arguments in filters.by_status()]
    merged = heapq.merge(*lists, key=lambda found: found[1].created_at, reverse=True)
    # A run whose status changes meanwhile can be in two of the lists.
    return (next(same) for _, same in groupby(merged, lambda found: found[0]))


def _summaries(
    found: Iterator[tuple["Run[Any]", "RunInfo"]], hosted: bool
) -> Iterator[dict[str, Any]]:
    """The data of each line of `ls`. A run that was deleted or locked meanwhile is left out."""
    for run, info in found:
        try:
            info = run.info() if info.closed_at is None else info
            yield run_views.summary_data(info, why.of_run(run, info, hosted=hosted))
        except CorruptStore as error:  # one damaged log must not hide the other runs
            yield run_views.summary_data(info, str(error))
        except (RunNotFound, AccountLocked):
            continue


def _run_row(run: dict[str, Any]) -> Row:
    status = run_views.run_status(run["status"], run["why"])
    explanation = shortened(run["why"] or "", 300)
    return run["id"], run["workflow"], run["account"], status, when(run["created_at"]), explanation


@click.command(cls=Command)
@click.argument("run_id", metavar="RUN")
@click.option("--history", "with_history", is_flag=True, help="Add every event, in order.")
@pass_invocation
def show(invocation: Invocation, run_id: str, with_history: bool) -> None:
    """Show a run: its input, result, steps and errors."""
    from perdure._client.relatives import retries_of  # `--help` should not load the client

    with invocation.connect() as client:
        run = client.run(run_id)
        info = run.info()
        hosted = client.stats().hosted
        explanation = why.of_run(run, info, hosted=hosted)
        try:
            history, failures = run.history(), run.failures()
        except CorruptStore as error:  # its record can still say what became of it
            output.note(f"its log cannot be read: {error}")
            history, failures = [], []
        input, result = _value_of(history, "run_started"), _value_of(history, "run_decided")
        results = {
            event.step: event.value
            for event in history
            if event.kind == "step_completed" and event.step and event.item is None and event.value
        }
        if invocation.json:
            data = run_views.run_data(info, explanation) | {
                "input": run_views.value_data(input),
                "result": run_views.value_data(result),
                "results": {step: run_views.value_data(value) for step, value in results.items()},
                "failures": failures,
            }
            events = {"history": list(map(run_views.event_data, history))} if with_history else {}
            output.print_json(data | events)
            return
        info = display.as_shown(info, hosted=hosted)
        values = [(n, v.preview()) for n, v in (("Input", input), ("Result", result)) if v]
        retries = ", ".join(f"{each.id} ({each.status})" for each in retries_of(client, run))
        more = [("Retried as", retries), *values]
        output.print_lines(run_views.heading_lines(info, explanation, *more))
        output.print_lines(["", *run_views.step_lines(info, run_views.all_steps(info), results)])
        output.print_lines(run_views.error_lines(info, failures))
        if with_history:
            output.print_lines(["", *run_views.history_lines(history)])


@click.command("history", cls=Command)
@click.argument("run_id", metavar="RUN")
@click.option(
    "--after", type=click.IntRange(0, 2**62), default=0, metavar="N", help="Begin after event N."
)
@click.option(
    "--limit",
    type=click.IntRange(0, 2**61),
    default=1000,
    metavar="N",
    help="List at most this many, or with 0 all.  [default: 1000]",
)
@pass_invocation
def list_events(invocation: Invocation, run_id: str, after: int, limit: int) -> None:
    """List a run's events in order, a page at a time."""
    with invocation.connect() as client:
        events = client.run(run_id).history(after=after, limit=limit + 1 if limit else None)
        page = events[: limit or None]
        if invocation.json:
            for event in page:
                output.print_json(run_views.event_data(event))
        else:
            output.print_lines(run_views.numbered_history_lines(page))
        if len(page) < len(events):
            output.note(f"there are more; go on with --after {page[-1].number}")


def _value_of(history: list["Event"], kind: str) -> "StoredValue | None":
    """The value of the first event of this kind."""
    return next((event.value for event in history if event.kind == kind), None)


@click.command(cls=Command)
@pass_invocation
def stats(invocation: Invocation) -> None:
    """Count runs by status, and show what the host is doing."""
    with invocation.connect() as client:
        counts = client.stats()
    steps = inspection.step_counts(counts)
    further = {"steps_executing": steps.executing, "losses": steps.losses}
    if invocation.json:
        fields = {name: it for name, it in asdict(counts).items() if not name.startswith("_")}
        output.print_json(fields | further)
        return
    rows: list[Row] = [("host", "running" if counts.hosted else "none")]
    rows += [(f"runs {status}", f"{count:,}") for status, count in counts.runs.items()]
    if counts.hosted:
        counters = {name: n for name, n in asdict(counts).items() if type(n) is int} | further
        rows += [(name.replace("_", " "), f"{count:,}") for name, count in counters.items()]
        rows += [
            (f"worker {w.executor} {w.name}", counted(w.steps, "step")) for w in counts.workers
        ]
    output.print_lines(output.table(rows))
