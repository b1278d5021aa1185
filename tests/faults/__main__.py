"""Kills hosts and workers under load, and audits the store: `python -m tests.faults --help`."""

import argparse
import random
import tempfile
import time
from pathlib import Path

from tests.faults.kills import Siege
from tests.simulation.__main__ import count


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.faults")
    parser.add_argument("--kills", type=count, default=50, help="default: 50")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6), help="default: any")
    arguments = parser.parse_args()
    print(f"{arguments.kills} kills, with seed {arguments.seed}", flush=True)
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="perdure-faults-") as folder:
        tally = Siege(Path(folder), arguments.seed).run(arguments.kills)
    print(", ".join(f"{kind} {number:,}" for kind, number in sorted(tally.items())))
    assert tally["transfers before the last kill"] >= arguments.kills, "too little work got done"
    print(f"nothing lost and nothing applied twice, in {time.monotonic() - began:.0f} s")


if __name__ == "__main__":
    main()
