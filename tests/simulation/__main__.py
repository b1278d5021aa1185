"""Runs seeds of the simulation, or the sweep: `python -m tests.simulation --help`."""

import argparse
import multiprocessing
import sys
import time
import traceback
from collections import Counter

from tests.simulation.chaos import simulate
from tests.simulation.machine import Mishap
from tests.simulation.scenes import SCENES
from tests.simulation.sweep import DIED_AGAIN, sweep
from tests.simulation.violation import Violation

MOST_FAILURES_SHOWN = 20


def seed_range(text):
    first, _, stop = text.rpartition(":")
    if not (seeds := range(int(first or 0), int(stop))):
        raise argparse.ArgumentTypeError(f"{text} holds no seed; give COUNT or FIRST:STOP")
    return seeds


def count(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def attempt(seed):
    try:
        return seed, simulate(seed), None
    except (Violation, Exception) as error:
        return seed, Counter(), f"{type(error).__name__}: {error}"


def replay(seed):
    try:
        simulate(seed, trace=print)
    except Violation:
        traceback.print_exc(file=sys.stdout)
        return 1
    print(f"seed {seed} is clean")
    return 0


def soak(seeds, processes):
    began, tally, failures = time.monotonic(), Counter(), 0
    # A seed leaves some memory behind, so no process lives long.
    with multiprocessing.Pool(processes, maxtasksperchild=10) as pool:
        for seed, happened, problem in pool.imap(attempt, seeds, chunksize=20):
            tally += happened
            failures += problem is not None
            if problem is not None and failures <= MOST_FAILURES_SHOWN:
                print(f"python -m tests.simulation --replay {seed}  # {problem:.200}", flush=True)
    print(", ".join(f"{kind} {number:,}" for kind, number in sorted(tally.items())))
    print(f"{len(seeds):,} seeds, {failures:,} failed, in {time.monotonic() - began:.0f} s")
    return int(failures > 0)


def sweep_all():
    began, tally = time.monotonic(), sweep(SCENES)
    print(", ".join(f"{kind} {tally[kind]:,}" for kind in (*(m.value for m in Mishap), DIED_AGAIN)))
    print(f"{tally['play']:,} plays, all clean, in {time.monotonic() - began:.0f} s")
    return 0


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation")
    parser.add_argument(
        "--seeds", type=seed_range, default="20000", help="COUNT or FIRST:STOP (default: 20000)"
    )
    parser.add_argument("--processes", type=count, help="default: one for each core")
    parser.add_argument("--replay", type=int, metavar="SEED", help="run one, and print its trace")
    parser.add_argument("--sweep", action="store_true", help="crash at every commit instead")
    arguments = parser.parse_args()
    if arguments.sweep:
        return sweep_all()
    if arguments.replay is not None:
        return replay(arguments.replay)
    return soak(arguments.seeds, arguments.processes)


if __name__ == "__main__":
    sys.exit(main())
