"""A quick fixed set of seeds. `make soak` runs many more."""

from typing import get_args
from unittest import mock

import pytest

from perdure import Queue
from perdure.storage.schema.events import RunEvent
from perdure.storage.schema.purge_events import PurgeEvent
from perdure.storage.table import Table
from tests.simulation import leases, probe
from tests.simulation.callers import Callers
from tests.simulation.calm import finish
from tests.simulation.chaos import CALLS, FAULTS, simulate
from tests.simulation.machine import Mishap
from tests.simulation.scenes import workflow
from tests.simulation.scripts import Script
from tests.simulation.trials import assert_replays_identically, run_until_seen
from tests.simulation.world import World

FEWEST_SEEDS, MOST_SEEDS = 150, 1500
EVENTS = [kind.__name__ for kind in get_args(RunEvent | PurgeEvent)]
CONSEQUENCES = [
    "actor crashed", "deleted", "expired", "kill", "late result", "opened while commits fail",
    "quarantined", "reply lost", "tick", "joined", "replaced", "backlog", *leases.HAPPENINGS,
]  # fmt: skip


@pytest.mark.timeout(400)
def test_the_guarantees_hold_while_every_kind_of_event_call_and_fault_happens():
    kinds = {*EVENTS, *CALLS, *FAULTS, *(mishap.value for mishap in Mishap), *CONSEQUENCES}
    run_until_seen(simulate, kinds, FEWEST_SEEDS, MOST_SEEDS)


@pytest.mark.parametrize("seed", [1471, 2087])
def test_deferred_nodes_go_to_the_backlog_though_the_last_of_their_window_has_ended(seed):
    simulate(seed)  # which audits the run


def test_a_seed_replays_identically_in_another_process():
    assert_replays_identically(simulate, seeds=12)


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
        world.transport.begin(callers.start("rated", "first"))
        while not world.tally["RunClosed"]:
            world.tick(longest_skip=0.01)
        world.restart()
        world.transport.begin(callers.start("rated", "second"))
        with mock.patch.object(Table, "scan", fallible_scan):
            finish(world, callers)
    assert (world.tally["actor crashed"], world.tally["RunClosed"]) == (1, 2)
