"""The checks can fail: each break of the engine is reported as the guarantee that it breaks."""

import pytest

from tests.simulation.breaks import BREAKS
from tests.simulation.chaos import simulate
from tests.simulation.scenes import Children, Graph, Purge
from tests.simulation.sweep import DEATHS, play, sweep
from tests.simulation.trials import rules_broken
from tests.simulation.violation import Violation

MOST_SEEDS = 1500


@pytest.mark.parametrize("fault", BREAKS, ids=lambda fault: f"{fault.rule}: {fault.name}")
def test_the_simulation_catches_a_break(fault):
    with fault.applied():
        assert fault.rule in rules_broken(simulate, range(fault.first_seed, MOST_SEEDS))


def test_every_guarantee_has_a_break():
    assert {fault.rule for fault in BREAKS} == {f"G{number}" for number in range(1, 9)}


@pytest.mark.parametrize("scene", [Graph, Children, Purge])
def test_the_sweep_catches_a_break_that_only_a_crash_shows(scene):
    [fault] = [fault for fault in BREAKS if "does not revive" in fault.name]
    with fault.applied():
        play([scene], {})
        with pytest.raises(Violation, match="G6"):
            sweep([scene], DEATHS)
