"""A quick fixed set of seeds for generated programs. `make soak` runs many more."""

import pytest

from tests.simulation import leases
from tests.simulation.functions.breaks import BREAKS
from tests.simulation.functions.chaos import CALLS, FAULTS, simulate
from tests.simulation.functions.programs import ACTIVITY_WEIGHTS
from tests.simulation.machine import Mishap
from tests.simulation.trials import assert_replays_identically, rules_broken, run_until_seen

FEWEST_SEEDS, MOST_SEEDS = 80, 400
CONSEQUENCES = [
    "plain program", "async program", "step program", "same result", "failed as it should",
    "parked function resumed", "parked function missed", "parked function dropped", "patched",
    "not patched", "bad release blocked", "took", "undo", "kill", "actor crashed", "StepContinued",
    "RunTagged", *leases.HAPPENINGS,
]  # fmt: skip


def test_programs_come_to_what_the_plain_interpreter_says_through_faults_and_deploys():
    attempts = [f"attempt of {name}" for name in ACTIVITY_WEIGHTS]
    kinds = {*CALLS, *FAULTS, *(mishap.value for mishap in Mishap), *attempts, *CONSEQUENCES}
    run_until_seen(simulate, kinds, FEWEST_SEEDS, MOST_SEEDS, " --functions")


def test_a_seed_replays_identically_in_another_process():
    assert_replays_identically(simulate, seeds=8)


@pytest.mark.parametrize("fault", BREAKS, ids=lambda fault: f"{fault.rule}: {fault.name}")
def test_the_simulation_catches_a_break(fault):
    with fault.applied():
        assert fault.rule in rules_broken(simulate, range(fault.first_seed, MOST_SEEDS))
