"""Each fault once, directly and behind PgBouncer. `make soak` has many more."""

import subprocess
import sys

import pytest

from tests.postgres.faults.rounds import FAULTS
from tests.support import ROOT

pytestmark = pytest.mark.timeout(600)


def play(hosts, *arguments):
    command = sys.executable, "-m", "tests.postgres.faults", *arguments
    process = hosts.launch(*command, cwd=ROOT, stderr=subprocess.STDOUT)
    output, _ = process.communicate()
    return process.returncode, output


@pytest.mark.parametrize(("rounds", "route"), [("0:1", "direct"), ("1:2", "behind PgBouncer")])
def test_nothing_acknowledged_is_lost_and_no_effect_lands_twice(hosts, rounds, route):
    status, output = play(hosts, "--rounds", rounds)

    assert status == 0, output
    assert f"{route}: answers lost" in output
    assert f"faults {len(FAULTS)}," in output


def test_a_store_that_does_not_sync_its_commits_is_caught(hosts, tmp_path):
    crashes = ["crash_database"] * 10  # it ends at the first that loses a commit
    status, output = play(hosts, "--unsynced", "--keep-in", tmp_path, "--faults", *crashes)

    assert status == 1, output
    assert "has lost commits that it had acknowledged" in output
