"""What the tests do with the seeds of either simulation."""

import os
import re
import subprocess
import sys

from tests.simulation.violation import Violation
from tests.support import ROOT


def run_until_seen(simulate, kinds, fewest, most, option=""):
    """Past the fewest seeds, it goes on only for a kind of happening that it has not yet seen."""
    unseen = set(kinds)
    for seed in range(most):
        if seed >= fewest and not unseen:
            break
        try:
            unseen -= simulate(seed).keys()
        except Violation as violation:
            violation.add_note(f"python -m tests.simulation{option} --replay {seed}")
            raise
    assert not unseen, f"these never happened: {unseen}"


def rules_broken(simulate, seeds):
    for seed in seeds:
        try:
            simulate(seed)
        except Violation as violation:
            yield violation.rule


def assert_replays_identically(simulate, seeds):
    program = (
        f"from {simulate.__module__} import simulate\n"
        f"for seed in range({seeds}): simulate(seed, print)"
    )

    def trace(hash_seed):
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        command = [sys.executable, "-c", program]
        text = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
        # A call's id is random and an address is not the seed's, but nothing depends on either.
        return re.sub(r"call_id=b.*| at 0x\w+", "", text).splitlines()

    first = trace("1")
    assert len(first) > 1000
    for line, other in zip(first, trace("2"), strict=True):
        assert line == other, f"the traces part at\n{line}\n{other}"
