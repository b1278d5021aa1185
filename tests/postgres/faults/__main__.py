"""Faults of replicas and of their database, under an audited load. See `--help`."""

import argparse
import logging
import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path
from statistics import median

from tests.postgres.faults.machines import build_bridge, is_in_private_network
from tests.postgres.faults.rounds import FAULTS, SLOW_FAULT, Round
from tests.postgres.servers import Postgres
from tests.simulation.__main__ import seed_range
from tests.support import ROOT

# The store must sync its own commits. What else is not flushed, `-m immediate` then loses.
SETTINGS = {"synchronous_commit": "off", "wal_writer_delay": "10s"}


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.postgres.faults")
    add = parser.add_argument
    add("--rounds", type=seed_range, default="20", help="COUNT or FIRST:STOP; odd ones are pooled")
    add("--faults", nargs="+", choices=[*FAULTS, SLOW_FAULT], help="those of each round")
    add("--unsynced", action="store_true", help="break the store's syncing, which must fail")
    add("--keep-in", metavar="FOLDER", help="where a failed round leaves its trail and logs")
    add("--lease", type=float, default=2, help="default: 2 seconds")
    add("--seed", type=int, default=random.randrange(10**6), help="default: any")
    return parser.parse_args()


def describe(tally):
    return ", ".join(f"{kind} {number:,}" for kind, number in sorted(tally.items()))


def play(server, number, arguments):
    folder = Path(tempfile.mkdtemp(prefix="perdure-faults-", dir=arguments.keep_in))
    pooled = number % 2 == 1
    options = {"pooled": pooled, "lease": arguments.lease, "unsynced": arguments.unsynced}
    round = Round(server, folder, f"{arguments.seed} {number}", **options)
    try:
        round.run(arguments.faults or FAULTS + [SLOW_FAULT] * (number % 5 == 4))
    except BaseException as error:
        for log in server.folder.glob("*.log"):
            shutil.copy(log, folder)
        error.add_note(f"In round {number}. The trail and the logs are in {folder}")
        raise
    shutil.rmtree(folder)
    route = "behind PgBouncer" if pooled else "direct"
    print(f"round {number}, {route}: {describe(round.tally)}", flush=True)
    return round


def main():
    arguments = parse_arguments()
    if not is_in_private_network():
        command = [ROOT / "tests/ray/isolated", sys.executable, "-m", __package__, *sys.argv[1:]]
        os.execv(command[0], command)
    print(f"{len(arguments.rounds)} rounds, with seed {arguments.seed}", flush=True)
    began = time.monotonic()
    logging.getLogger("perdure").setLevel(logging.ERROR)  # the audit's system warns of each loss
    build_bridge()
    with Postgres(**SETTINGS) as server:
        rounds = [play(server, number, arguments) for number in arguments.rounds]
    print(describe(sum((round.tally for round in rounds), Counter())))
    if takeovers := [seconds for round in rounds for seconds in round.takeovers]:
        times = f"median {median(takeovers):.1f} s, longest {max(takeovers):.1f} s"
        print(f"from a kill to the next owner: {times}")
    print(f"nothing lost and nothing applied twice, in {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()
