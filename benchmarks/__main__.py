"""Measure Perdure beside its peers, and report against the targets."""

import argparse
import contextlib
import os
import shlex
import shutil
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

from benchmarks import chart, report
from benchmarks.engines import (
    DBOS_POSTGRES,
    POSTGRES_URL_VARIABLE,
    TEMPORAL,
    TITLES,
    package_of,
    temporal_program,
)
from benchmarks.postgres_workloads import GROUPS
from benchmarks.results import Results, describe_machine
from benchmarks.runner import ROOT, Runner, cases_of
from benchmarks.workloads import FLOOR, WORKLOADS

ROUNDS = 3
PAGE, CHART = ROOT / "docs/benchmarks.md", ROOT / "docs/benchmarks.svg"


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    names = [*WORKLOADS, *GROUPS]
    add("-w", "--workloads", nargs="+", choices=names, metavar="NAME", help="of %(choices)s")
    add("-e", "--engines", nargs="+", choices=TITLES, metavar="NAME", help="of %(choices)s")
    add("-r", "--rounds", type=int, help=f"by default {ROUNDS}, or 1 with --quick")
    add("--quick", action="store_true", help="small sizes, to see that everything works")
    add("--postgres", metavar="URL", help="use this database, and add DBOS on it everywhere")
    add("--dir", type=Path, default=ROOT / "build", help="for the stores and the output (build)")
    add("--under", type=shlex.split, default=[], metavar="COMMAND", help="such as a profiler")
    add("--load", nargs="+", type=Path, metavar="JSON", help="report these results as one run")
    add("--publish", action="store_true", help="write the tables and the chart into docs/")
    return parser


def choose_engines(options: argparse.Namespace) -> list[str]:
    if options.postgres:
        os.environ[POSTGRES_URL_VARIABLE] = options.postgres
    has_postgres = POSTGRES_URL_VARIABLE in os.environ
    left_out = {TEMPORAL} if has_postgres else {TEMPORAL, DBOS_POSTGRES}
    chosen = options.engines or [name for name in TITLES if name not in left_out]
    if DBOS_POSTGRES in chosen and not has_postgres:
        sys.exit(f"{DBOS_POSTGRES} needs --postgres URL")
    for name in chosen:
        if find_spec(package_of(name)) is None or (
            name == TEMPORAL and not shutil.which(temporal_program())
        ):
            sys.exit(f"{name} is not installed; use `make bench`, or `--engines perdure`")
    return [name for name in TITLES if name in chosen]


def describe_command(options: argparse.Namespace, engines: list[str]) -> str:
    """The options that shape the figures, without this machine's paths and passwords."""
    words = ["--quick"] if options.quick else []
    for flag, values in (("--workloads", options.workloads), ("--engines", options.engines)):
        words += [flag, *values] if values else []
    words += ["--rounds", str(options.rounds)] if options.rounds else []
    words += ["--postgres", "URL"] if DBOS_POSTGRES in engines else []
    return f'make bench ARGS="{" ".join(words)}"' if words else "make bench"


def measure(options: argparse.Namespace) -> Results:
    engines = choose_engines(options)
    asked = [name for each in options.workloads or WORKLOADS for name in GROUPS.get(each, [each])]
    workloads = [name for name in WORKLOADS if name in (FLOOR, *asked)]
    postgres = any(case.uses_postgres for name in workloads for _, case in cases_of(name, engines))
    with contextlib.ExitStack() as stack:
        if postgres and POSTGRES_URL_VARIABLE not in os.environ:
            from benchmarks.database import own_server

            os.environ[POSTGRES_URL_VARIABLE] = stack.enter_context(own_server())
        command, machine = describe_command(options, engines), describe_machine(engines, postgres)
        results = Results(command, machine, engines, options.quick)
        # Not the system's temporary directory, which may be in memory, where syncing is free.
        scratch = stack.enter_context(tempfile.TemporaryDirectory("", "stores-", options.dir))
        runner = Runner(results, Path(scratch).resolve(), options.under)
        runner.run(workloads, options.rounds or (1 if options.quick else ROUNDS))
    results.save(options.dir / "benchmarks.json")
    return results


def publish(results: Results) -> None:
    if results.quick or results.failures or results.rounds.keys() != WORKLOADS.keys():
        sys.exit("not published: the docs take a full-size run of every workload, with no failure")
    report.replace_results(PAGE, f"![Chart]({CHART.name})\n\n{report.render(results)}")
    CHART.write_text(chart.render(results), encoding="utf-8")


def main() -> None:
    parser = make_parser()
    options = parser.parse_args()
    if options.rounds is not None and options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.publish and (options.quick or options.workloads or options.under):
        parser.error("--publish takes a full run: leave out --quick, --workloads and --under")
    try:
        options.dir.mkdir(parents=True, exist_ok=True)
        parts = [Results.load(file) for file in options.load or ()]
        results = Results.join(parts) if parts else measure(options)
    except (OSError, ValueError) as error:
        sys.exit(str(error))
    print(report.render(results))
    (options.dir / "benchmarks.svg").write_text(chart.render(results), encoding="utf-8")
    if options.publish:
        publish(results)
    sys.exit(1 if results.failures else 0)


if __name__ == "__main__":
    main()
