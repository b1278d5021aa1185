"""Runs seeds of the simulation, or the sweep: `python -m tests.simulation --help`."""

import argparse
import multiprocessing
import sys
import time
import traceback
from collections import Counter
from functools import partial

from tests.simulation import chaos
from tests.simulation.functions import chaos as function_chaos
from tests.simulation.machine import Mishap
from tests.simulation.scenes import SCENES
from tests.simulation.sweep import DIED_AGAIN, sweep
from tests.simulation.violation import Violation

MOST_FAILURES_SHOWN = 20
SWEEP_PARTS = 16
# By the option that chooses it: how to run one seed, and how many a soak runs.
KINDS = {"": (chaos.simulate, 4000), " --functions": (function_chaos.simulate, 2500)}


def seed_range(text):
    first, _, stop = text.rpartition(":")
    if not (seeds := range(int(first or 0), int(stop))):
        raise argparse.ArgumentTypeError(f"{text} holds no seed; give COUNT or FIRST:STOP")
    return seeds


def count(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be at least 1")
    return int(text)


def attempt(simulate, seed):
    try:
        return seed, simulate(seed), None
    except (Violation, Exception) as error:
        return seed, Counter(), f"{type(error).__name__}: {error}"


def replay(simulate, seed):
    try:
        simulate(seed, trace=print)
    except Violation:
        traceback.print_exc(file=sys.stdout)
        return 1
    print(f"seed {seed} is clean")
    return 0


def soak(kind, seeds, processes):
    run_one = partial(attempt, KINDS[kind][0])
    began, tally, failures = time.monotonic(), Counter(), 0
    # A seed leaves some memory behind, so no process lives long.
    with multiprocessing.Pool(processes, maxtasksperchild=10) as pool:
        for seed, happened, problem in pool.imap(run_one, seeds, chunksize=20):
            tally += happened
            failures += problem is not None
            if problem is not None and failures <= MOST_FAILURES_SHOWN:
                command = f"python -m tests.simulation{kind} --replay {seed}"
                print(f"{command}  # {problem:.200}", flush=True)
    print(", ".join(f"{what} {number:,}" for what, number in sorted(tally.items())))
    print(f"{len(seeds):,} seeds, {failures:,} failed, in {time.monotonic() - began:.0f} s")
    return int(failures > 0)


def sweep_part(first):
    try:
        return sweep(SCENES, part=slice(first, None, SWEEP_PARTS))
    except Violation as violation:  # a pool hands back only an `Exception`
        raise AssertionError("the sweep has found a fault") from violation


def sweep_all(processes):
    began = time.monotonic()
    with multiprocessing.Pool(processes) as pool:
        tally = sum(pool.imap_unordered(sweep_part, range(SWEEP_PARTS)), Counter())
    print(", ".join(f"{kind} {tally[kind]:,}" for kind in (*(m.value for m in Mishap), DIED_AGAIN)))
    print(f"{tally['play']:,} plays, all clean, in {time.monotonic() - began:.0f} s")
    return 0


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.simulation")
    parser.add_argument("--functions", action="store_true", help="generated workflow functions")
    parser.add_argument("--seeds", type=seed_range, help="COUNT or FIRST:STOP")
    parser.add_argument("--processes", type=count, help="default: one for each core")
    parser.add_argument("--replay", type=int, metavar="SEED", help="run one, and print its trace")
    parser.add_argument("--sweep", action="store_true", help="crash at every commit instead")
    arguments = parser.parse_args()
    if arguments.sweep:
        return sweep_all(arguments.processes)
    kind = " --functions" if arguments.functions else ""
    simulate, usual_count = KINDS[kind]
    if arguments.replay is not None:
        return replay(simulate, arguments.replay)
    return soak(kind, arguments.seeds or range(usual_count), arguments.processes)


if __name__ == "__main__":
    sys.exit(main())
