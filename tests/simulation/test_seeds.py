"""A quick fixed set of seeds. `make soak` runs many more."""

import os
import re
import subprocess
import sys
from typing import get_args
from unittest import mock

from perdure import Queue
from perdure.storage.schema.events import RunEvent
from perdure.storage.schema.purge_events import PurgeEvent
from perdure.storage.table import Table
from tests.simulation import probe
from tests.simulation.callers import Callers
from tests.simulation.calm import finish
from tests.simulation.chaos import CALLS, FAULTS, simulate
from tests.simulation.machine import Mishap
from tests.simulation.scenes import workflow
from tests.simulation.scripts import Script
from tests.simulation.violation import Violation
from tests.simulation.world import World
from tests.support import ROOT

FEWEST_SEEDS, MOST_SEEDS = 150, 1500  # past the fewest, it goes on only for a kind not yet seen
EVENTS = [kind.__name__ for kind in get_args(RunEvent | PurgeEvent)]
CONSEQUENCES = [
    "actor crashed", "deleted", "expired", "kill", "late result", "opened while commits fail",
    "quarantined", "reply lost", "tick",
]  # fmt: skip


def test_the_guarantees_hold_while_every_kind_of_event_call_and_fault_happens():
    unseen = {*EVENTS, *CALLS, *FAULTS, *(mishap.value for mishap in Mishap), *CONSEQUENCES}
    for seed in range(MOST_SEEDS):
        if seed >= FEWEST_SEEDS and not unseen:
            break
        try:
            unseen -= simulate(seed).keys()
        except Violation as violation:
            violation.add_note(f"python -m tests.simulation --replay {seed}")
            raise
    assert not unseen


def test_a_seed_replays_identically_in_another_process():
    program = "from tests.simulation.chaos import *\nfor seed in range(12): simulate(seed, print)"

    def trace(hash_seed):
        environment = os.environ | {"PYTHONHASHSEED": hash_seed}
        command = [sys.executable, "-c", program]
        text = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
        # A call's id is random and an address is not the seed's, but nothing depends on either.
        return re.sub(r"call_id=b.*| at 0x\w+", "", text).splitlines()

    first = trace("1")
    assert len(first) > 1000
    assert first == trace("2")


def test_a_rate_holds_though_an_actor_crashed_while_reading_it_back():
    queue = Queue("rare", rate=1, per=60)
    world = World(0, [workflow("rated", (Script(), {"queue": queue}))])
    scan, bugs = Table.scan, [probe.InjectedBug()]

    def fallible_scan(table, prefix=b"", **options):
        if prefix.startswith(b"rare") and bugs:
            raise bugs.pop()
        return scan(table, prefix, **options)

    with world.running():
        callers = Callers(world)
        world.link.begin(callers.start("rated", "first"))
        while not world.tally["RunClosed"]:
            world.tick(longest_skip=0.01)
        world.restart()
        world.link.begin(callers.start("rated", "second"))
        with mock.patch.object(Table, "scan", fallible_scan):
            finish(world, callers)
    assert (world.tally["actor crashed"], world.tally["RunClosed"]) == (1, 2)
