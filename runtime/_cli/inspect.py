"""The commands that show runs and counts."""

import contextlib
import heapq
from collections.abc import Iterator
from itertools import groupby, islice
from typing import TYPE_CHECKING, Any

import click
from msgspec.structs import asdict

from perdure import AccountLocked, CorruptStore, RunNotFound, RunStatus
from perdure._cli import output, run_views, why
from perdure._cli.invocation import Command, Invocation, pass_invocation
from perdure._cli.output import Row, Status, counted, shortened, when
from perdure.storage.schema.events import DECIDED

if TYPE_CHECKING:
    from perdure import Client, Event, Run, RunInfo, StoredValue

UNFINISHED = [status for status in RunStatus if status not in DECIDED]


@click.command(cls=Command)
@click.option(
    "--status",
    "statuses",
    multiple=True,
    type=click.Choice([str(status) for status in RunStatus]),
    metavar="STATUS",
    help=f"Only runs with this status; may be repeated. One of {', '.join(RunStatus)}.",
)
@click.option("--unfinished", is_flag=True, help="Only runs that have no outcome yet.")
@click.option("--workflow", metavar="NAME", help="Only runs of this workflow.")
@click.option("--account", metavar="NAME", help="Only runs of this account.")
@click.option(
    "--limit",
    type=click.IntRange(0, 2**62),
    default=50,
    metavar="N",
    help="List at most this many, or with 0 all.  [default: 50]",
)
@pass_invocation
def ls(
    invocation: Invocation,
    /,
    statuses: tuple[str, ...],
    unfinished: bool,
    limit: int,
    **filters: Any,
) -> None:
    """List runs, newest first, with what each waits for."""
    with invocation.connect() as client:
        hosted = client.stats().hosted
        found = _matching(client, {*statuses, *(UNFINISHED if unfinished else ())}, filters)
        summaries = _summaries(found, hosted)
        headings = ("ID", "WORKFLOW", "ACCOUNT", "STATUS", "CREATED", "WHY")
        invocation.list(islice(summaries, limit or None), headings, _run_row)
        if next(found, None) is not None:
            output.note(f"these are the newest {limit}; --limit 0 lists all")
        if filters["account"] is None and (locked := client.gates.held()):
            hidden = counted(len(locked), "locked account")
            output.note(f"the runs of {hidden} are not listed; see `perdure gates ls`")


def _matching(
    client: "Client", statuses: set[str], filters: dict[str, Any]
) -> Iterator[tuple["Run[Any]", "RunInfo"]]:
    """The runs that have any of `statuses`, or all if it is empty, newest first."""

    def with_status(status: str | None) -> Iterator[tuple["Run[Any]", "RunInfo"]]:
        for run in client.runs(status=status, **filters):
            with contextlib.suppress(RunNotFound, AccountLocked):  # since it was listed
                yield run, run.info(steps=False)

    lists = map(with_status, sorted(statuses)) if statuses else [with_status(None)]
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
    status, explanation = Status(run["status"]), shortened(run["why"] or "", 300)
    return run["id"], run["workflow"], run["account"], status, when(run["created_at"]), explanation


@click.command(cls=Command)
@click.argument("run_id", metavar="RUN")
@click.option("--history", "with_history", is_flag=True, help="Add every event, in order.")
@pass_invocation
def show(invocation: Invocation, run_id: str, with_history: bool) -> None:
    """Show a run: its input, result, steps and errors."""
    with invocation.connect() as client:
        run = client.run(run_id)
        info = run.info()
        explanation = why.of_run(run, info, hosted=client.stats().hosted)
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
        values = [(n, v.preview()) for n, v in (("Input", input), ("Result", result)) if v]
        output.print_lines(run_views.heading_lines(info, explanation, *values))
        output.print_lines(["", *run_views.step_lines(run_views.all_steps(info), results)])
        output.print_lines(run_views.error_lines(info, failures))
        if with_history:
            output.print_lines(["", *run_views.history_lines(history)])


def _value_of(history: list["Event"], kind: str) -> "StoredValue | None":
    """The value of the first event of this kind."""
    return next((event.value for event in history if event.kind == kind), None)


@click.command(cls=Command)
@pass_invocation
def stats(invocation: Invocation) -> None:
    """Count runs by status, and show what the host is doing."""
    with invocation.connect() as client:
        counts = client.stats()
    if invocation.json:
        output.print_json(counts)
        return
    rows: list[Row] = [("host", "running" if counts.hosted else "none")]
    rows += [(f"runs {status}", f"{count:,}") for status, count in counts.runs.items()]
    if counts.hosted:
        counters = {name: n for name, n in asdict(counts).items() if type(n) is int}
        rows += [(name.replace("_", " "), f"{count:,}") for name, count in counters.items()]
        rows += [
            (f"worker {w.executor} {w.name}", counted(w.steps, "step")) for w in counts.workers
        ]
    output.print_lines(output.table(rows))
