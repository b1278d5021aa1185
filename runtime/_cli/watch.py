"""The command `watch`, which polls a run until it is closed."""

import math
import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import click

from perdure import RunStatus
from perdure._base import checks as check
from perdure._cli import output, run_views, why
from perdure._cli.exits import Exit, Problem
from perdure._cli.invocation import Command, Invocation, pass_invocation
from perdure._client import display

if TYPE_CHECKING:
    from rich.console import RenderableType

    from perdure import Client, Run, RunInfo

Observation = tuple["RunInfo", str | None]

MIN_POLL_INTERVAL = 0.2
# Reading a huge run keeps its host busy, so the pause is long compared with the reading.
PAUSE_PER_SECOND_READ = 10
# When not all steps fit on the screen, these come first.
_URGENCY = {"running": 0, "retrying": 0, "waiting": 0, "failed": 1, "pending": 2}


@click.command(cls=Command)
@click.argument("run_id", metavar="RUN")
@click.option("--timeout", type=float, metavar="SECONDS", help="Stop watching after this long.")
@pass_invocation
def watch(invocation: Invocation, run_id: str, timeout: float | None) -> None:
    """Follow a run to its end. Exits with 0 only if it completed."""
    timeout = check.optional_duration("--timeout", timeout)
    with invocation.connect() as client:
        limit = math.inf if timeout is None else timeout
        observations = _follow(client, client.run(run_id), limit, as_shown=not invocation.json)
        if invocation.json:
            _print_json(observations)
        elif sys.stdout.isatty():
            _draw(observations)
        else:
            _print_changes(observations)


def _follow(
    client: "Client", run: "Run[Any]", timeout: float, *, as_shown: bool
) -> Iterator[Observation]:
    """Yield the run's state, and why it is so, at each poll.

    This ends once the run has completed, and raises if it ends otherwise or not in time.
    """
    deadline = time.monotonic() + timeout
    while True:
        began = time.monotonic()
        info, hosted = run.info(), client.stats().hosted
        shown = display.as_shown(info, hosted=hosted) if as_shown else info
        yield shown, why.of_run(run, info, hosted=hosted)
        now = time.monotonic()
        if info.closed_at is not None:
            break
        if now >= deadline:
            message = f"run {run.id!r} is still {info.status} after {timeout:g} s; it goes on"
            raise Problem(Exit.TIMED_OUT, message)
        pause = max(MIN_POLL_INTERVAL, (now - began) * PAUSE_PER_SECOND_READ)
        time.sleep(min(pause, deadline - now))
    if info.status is not RunStatus.COMPLETED:
        reason = output.shortened(info.reason or "no reason was given")
        raise Problem(Exit.FAILED, f"run {run.id!r} {info.status}: {reason}")


def _print_json(observations: Iterator[Observation]) -> None:
    last = None
    for observation in observations:
        if observation != last:
            output.print_json(run_views.run_data(*observation))
        last = observation


def _print_changes(observations: Iterator[Observation]) -> None:
    """Print a line for each step whose state has changed. This is the form for a pipe."""
    shown: dict[str, str] = {}
    for info, explanation in observations:
        states = {
            f"step {step.name}": f"{display.status_of(step)}  {why.of_step(step)}"
            for step in run_views.all_steps(info)
            if step.status != "pending" or step.reason == display.INTERRUPTED
        }
        states[f"run {info.id}"] = f"{info.status}  {output.shortened(explanation or '', 300)}"
        for subject, state in states.items():
            if shown.get(subject) != state:
                output.say(f"{output.when(output.now())}  {subject}  {state}".rstrip())
        shown = states


def _draw(observations: Iterator[Observation]) -> None:
    """Redraw the run in place. This is the form for a terminal."""
    from rich.live import Live

    with Live(auto_refresh=False, redirect_stdout=False, redirect_stderr=False) as live:
        for info, explanation in observations:
            live.update(_screen(info, explanation, live.console.height), refresh=True)


def _screen(info: "RunInfo", explanation: str | None, height: int) -> "RenderableType":
    """One frame of the live view, cut to the terminal's height."""
    from rich.console import Group
    from rich.progress_bar import ProgressBar
    from rich.text import Text

    def drawn(lines: list[str]) -> Text:
        return Text.from_ansi("\n".join(lines), no_wrap=True, overflow="ellipsis")

    steps = run_views.all_steps(info)
    ended = sum(step.ended_at is not None for step in info.steps.values())
    done = ("Steps", f"{ended:,} of {len(info.steps):,} ended")
    heading = list(run_views.heading_lines(info, explanation, done))
    room = max(height - len(heading) - 4, 1)
    if len(steps) > room:
        steps = sorted(steps, key=lambda step: _URGENCY.get(step.status, 3))[:room]
    bar = ProgressBar(total=len(info.steps), completed=ended, width=40)
    return Group(drawn(heading), bar, drawn(["", *run_views.step_lines(info, steps, {})]))
