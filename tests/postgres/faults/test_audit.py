"""The audit can fail: each thing that it is there to find is done to a sound store."""

import pytest

from perdure import activity, current
from tests.faults.bank import Trail, add, memo
from tests.postgres.faults import bank
from tests.support import DEADLINE


@pytest.fixture
def trail(tmp_path, monkeypatch):
    monkeypatch.setenv(bank.TRAIL_VARIABLE, str(tmp_path / "trail"))
    return Trail(tmp_path / "trail")


def lose_a_start(system, trail):
    system.run("by-graph").delete()


def start_without_its_transaction(system, trail):
    trail.note("ordering", "by-graph")


def lose_an_approval(system, trail):
    system.start(bank.function, memo("late"), id="late")
    trail.note("approved", "late")


def approve_twice(system, trail):
    run = system.start(bank.function, memo("late"), id="late")
    run.pause()
    trail.note("approving", "late")
    trail.note("approved", "late")
    run.send("approval")
    run.send("approval")
    run.resume()


def replace_an_outcome(system, trail):
    trail.note("settled", "by-function", "debit", "another-receipt")


def run_a_settled_step(system, trail):
    trail.note("ran", "by-graph", "debit", "m0", "another-receipt")


@activity
def credit_again():
    for key, change in bank.changes("by-function", "credit"):
        add(current(), key, change)


def land_an_effect_twice(system, trail):
    run = system.start(credit_again.bind())
    run.result(timeout=DEADLINE)
    run.delete()


@pytest.mark.parametrize(
    ("damage", "complaint"),
    [
        (lose_a_start, "are lost"),
        (start_without_its_transaction, "the way of its transaction"),
        (lose_an_approval, "never finished"),
        (approve_twice, "got 2 approvals of 1"),
        (replace_an_outcome, "another outcome"),
        (run_a_settled_step, "after it had settled"),
        (land_an_effect_twice, "landed twice"),
    ],
)
def test_the_audit_finds(trail, open_system, damage, complaint):
    system = open_system(*bank.WORKFLOWS, workers=1)
    for workflow, id in zip(bank.WORKFLOWS, ["by-graph", "by-function"], strict=True):
        system.start(workflow, memo(id), id=id)
        trail.note("started", id)
    bank.audit(system, trail, set(), DEADLINE)
    trail.note("settled", "by-graph", "debit", system.run("by-graph").result("debit"))
    for id in "by-graph", "by-function":
        trail.note("approved", id)

    damage(system, trail)

    with pytest.raises(AssertionError, match=complaint):
        bank.audit(system, trail, set(), 0.5 if damage is lose_an_approval else DEADLINE)
