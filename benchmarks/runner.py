"""Takes the measurements: one at a time, interleaved, each in a fresh process and directory."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks import engines, postgres_workloads
from benchmarks.figures import Case
from benchmarks.results import Results
from benchmarks.trial import Metrics, Trial
from benchmarks.workloads import FLOOR, MEASURED_ONCE, WORKLOADS

ROOT = Path(__file__).parent.parent


def cases_of(workload: str, chosen: list[str]) -> list[tuple[str, Case]]:
    """Those of the chosen engines. In a workload on PostgreSQL, each moves to that server."""
    if workload in postgres_workloads.WORKLOADS:
        chosen = [f"{engine.partition('-')[0]}-postgres" for engine in chosen]
    cases = WORKLOADS[workload].cases.items()
    return [(label, case) for label, case in cases if case.engine in chosen or workload == FLOOR]


@dataclass(frozen=True)
class Runner:
    results: Results
    scratch: Path
    wrapper: list[str]  # a command to run each trial under, such as a profiler

    def run(self, workloads: list[str], rounds: int) -> None:
        for number in range(rounds):
            for name in workloads:
                if number == 0 or name not in MEASURED_ONCE:
                    self._run_round(name, number)

    def _run_round(self, name: str, number: int) -> None:
        cases = cases_of(name, self.results.engines)
        if not cases:
            return
        measured: dict[str, Metrics] = {}
        self.results.rounds.setdefault(name, []).append(measured)
        first = number % len(cases)  # no case always goes first
        for label, case in cases[first:] + cases[:first]:
            began = time.monotonic()
            metrics = self._measure(case, [] if name == FLOOR else self.wrapper)
            trial = f"round {number + 1}, {name}, {label}"
            if metrics is None:
                self.results.failures.append(trial)
                outcome = "FAILED"
            else:
                measured[label] = metrics
                outcome = ", ".join(f"{key} {value:.5g}" for key, value in metrics.items())
            print(f"{trial}: {outcome} (took {time.monotonic() - began:.1f} s)", file=sys.stderr)

    def _measure(self, case: Case, wrapper: list[str]) -> Metrics | None:
        size = case.quick_size if self.results.quick else case.size
        trial = Trial(case.engine, size, Path(tempfile.mkdtemp(dir=self.scratch)))
        with contextlib.ExitStack() as stack:
            stack.callback(shutil.rmtree, trial.directory)
            env = stack.enter_context(_database(case, trial)) if case.uses_postgres else {}
            status = _run_to_end([*wrapper, *trial.command(case.task)], env)
            # A wrapper's exit status is its own, and says nothing of the trial.
            if trial.metrics_file.exists() and (status == 0 or wrapper):
                metrics: Metrics = json.loads(trial.metrics_file.read_text())
                return metrics
            return None


@contextlib.contextmanager
def _database(case: Case, trial: Trial) -> Iterator[dict[str, str]]:
    """The variables that lead a trial to its database. Its schema is dropped afterwards."""
    from benchmarks import database

    try:
        if case.delay:
            with database.behind_proxy(case.delay) as (_, url):
                yield {engines.POSTGRES_URL_VARIABLE: url, engines.DELAY_VARIABLE: str(case.delay)}
        else:
            yield {}
    finally:
        database.discard(trial.directory)


def _run_to_end(command: list[str], variables: dict[str, str]) -> int:
    """Run a command, and leave none of its process group behind to slow the next trial."""
    # pip compiled the peers; without cached bytecode, Perdure alone would compile at each import.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    with subprocess.Popen(
        command, cwd=ROOT, env=env | variables, stdout=sys.stderr, process_group=0
    ) as process:
        try:
            return process.wait()
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
