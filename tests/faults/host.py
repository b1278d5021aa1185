"""A host that makes transfers until it is killed: `python -m tests.faults.host FOLDER NAME`."""

import itertools
import sys
from collections import deque
from pathlib import Path

from perdure import ActorSystem
from tests.faults import bank

IN_FLIGHT = 8
COMPACT_EVERY = 23  # transfers


def main(folder, name):
    trail = bank.Trail(folder / "trail")
    workflow = bank.transfers(trail)
    trail.note("opening", name)
    system = ActorSystem(folder / "state", [workflow], workers=3)
    runs = deque()
    for number in itertools.count(1):
        runs.append(bank.begin(system, workflow, trail, f"{name}-{number}"))
        if len(runs) > IN_FLIGHT:
            bank.finish(runs.popleft(), trail)
        if number % COMPACT_EVERY == 0:
            system.compact()


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
