"""The host dies before and after every commit, and again in each commit of its recovery."""

from collections import Counter
from typing import get_args

import pytest

from perdure.storage.schema.events import RunEvent
from perdure.storage.schema.purge_events import PurgeEvent
from tests.simulation import leases
from tests.simulation.machine import Mishap
from tests.simulation.scenes import SCENES, Children, Graph, Purge
from tests.simulation.sweep import DEATHS, DIED_AGAIN, play, sweep


@pytest.mark.parametrize("scene", SCENES)
def test_a_scene_ends_the_same_wherever_the_host_dies(scene):
    tally, writes = sweep([scene], DEATHS), play([scene], {}).writes
    assert min(tally[Mishap.DIE_BEFORE.value], tally[Mishap.DIE_AFTER.value]) >= writes > 5
    assert tally[DIED_AGAIN] >= 2 * writes


@pytest.mark.parametrize("scene", [Graph, Children, Purge])
def test_a_scene_ends_the_same_wherever_the_owner_loses_its_lease(scene):
    tally = sweep([scene], DEATHS, leased=True)
    assert tally[leases.LOST_AT_A_COMMIT] >= 2 * play([scene], {}).writes
    assert tally[leases.SURVIVOR]


def test_the_scenes_play_together():
    assert play(SCENES, {}).world.tally["RunClosed"] > 2 * len(SCENES)


def test_the_scenes_write_every_kind_of_event():
    tally = sum((play([scene], {}).world.tally for scene in SCENES), Counter())
    assert [kind for kind in get_args(RunEvent | PurgeEvent) if not tally[kind.__name__]] == []
