"""Who holds an account's gate, and what a locked account may do."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure import AccountLocked
from perdure.testing import SimulatedSystem
from tests.end_to_end.core.tools import (
    Quick,
    ask,
    echo,
    hold,
    let_others_run,
    result,
    settled,
    single,
)
from tests.end_to_end.purge.tools import KEEP, contents, done, populate
from tests.support import DEADLINE, eventually


def test_a_gate_is_a_set_of_holders_and_each_releases_only_its_own(open_system):
    with open_system() as system:
        assert system.gates.holders("acme") == {}
        system.gates.take("acme", "billing")
        system.gates.take("acme", "billing", "unpaid")
        system.gates.take("acme", "legal", note="on hold")
    system = open_system()
    gates = system.gates
    assert gates.holders("acme") == {"billing": "unpaid", "legal": "on hold"}
    assert [gates.release("acme", name) for name in ("x", "billing", "billing")] == [0, 1, 0]
    assert gates.release("other", "legal") is False
    with pytest.raises(AccountLocked, match=r"'acme'.*'legal'"):
        populate(system, "acme")
    assert gates.release("acme", "legal") is True
    populate(system, "acme")


@pytest.mark.parametrize("by", ["operator", "purge"])
def test_a_locked_account_refuses_starts_input_and_reads(open_system, runner, by):
    system = open_system(purge_runner=runner)
    populate(system, "acme")
    populate(system, "other")
    finished, waiting = system.run("acme-0"), system.start(single(ask), account="acme")
    system.purge("acme") if by == "purge" else system.gates.take("acme", "operator")
    for call in [
        lambda: system.start(KEEP, "new", account="acme"),
        lambda: system.start(KEEP, "data of acme-0", id="acme-0", account="acme"),
        lambda: system.start_many(KEEP, ["new"], account="acme"),
        lambda: system.schedule("nightly", KEEP, "0 0 * * *", account="acme"),
        lambda: waiting.send("answer"),
        lambda: system.run("acme-0"),
        lambda: list(system.runs(account="acme")),
        lambda: system.kv.get("acme-0", account="acme"),
        lambda: list(system.kv.scan(account="acme")),
        finished.result,
        finished.info,
        finished.history,
        finished.checkpoint,
        finished.retry,
    ]:
        with pytest.raises(AccountLocked, match=by):
            call()
    assert [run.id for run in system.runs()] == ["other-0"]
    assert contents(system, "other") == (1, 1)


def test_those_who_wait_on_a_run_hear_that_it_is_locked(system):
    run = system.start(single(ask), account="acme")
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(result, run)
        settled(run)
        system.gates.take("acme", "operator")
        assert isinstance(waiting.exception(DEADLINE), AccountLocked)


def test_a_locked_accounts_runs_stand_as_if_paused_across_a_restart(open_system, signals):
    wf = Quick()
    wf.step(lambda ctx: hold(ctx, signals) or "counted", name="first")
    wf.step(lambda ctx: signals.set("second") or ctx.result("first"), name="next", after=["first"])
    with open_system(wf) as system:
        system.start(wf, id="r", account="acme")
        signals.wait("began")
        system.gates.take("acme", "operator")
        signals.set("go")
        eventually(lambda: system.stats().steps_completed == 1)
        let_others_run(system)
    system = open_system(wf)
    let_others_run(system)
    assert signals.count("second") == 0
    system.gates.release("acme", "operator")
    assert (result(system.run("r")), signals.count("began")) == ("counted", 1)


def test_time_behind_a_gate_does_not_count_against_a_deadline():
    wf = Quick(timeout=60)
    wf.step(ask)
    with SimulatedSystem() as system:
        run = system.start(wf, account="acme")
        system.advance(59)
        system.gates.take("acme", "operator")
        system.advance(3600)
        system.gates.release("acme", "operator")
        run.send("answer", "in time")
        assert result(run) == "in time"
        assert len(run.history()) < 600  # each look at the gate is an event


def test_releasing_a_gate_does_not_lift_a_pause(system):
    run = system.start(single(ask), account="acme")
    run.pause()
    system.gates.take("acme", "operator")
    system.gates.release("acme", "operator")
    assert run.status == "paused"


def test_an_operator_cannot_lift_or_pose_as_a_purges_hold(open_system, runner):
    system = open_system(purge_runner=runner)
    job = system.purge("acme", reason="asked")
    holder = f"purge/{job.id}"
    assert system.gates.release("acme", holder) is False
    with pytest.raises(ValueError, match="purge/"):
        system.gates.take("other", holder)
    assert system.gates.held() == {"acme": {holder: "asked"}}


def test_an_operators_hold_keeps_a_purged_account_locked(open_system):
    with open_system() as system:
        populate(system, "acme")
        system.gates.take("acme", "deleted", "closed by its owner")
        assert done(system.purge("acme", compact=True)).gate_released
    system = open_system()
    assert system.gates.holders("acme") == {"deleted": "closed by its owner"}
    with pytest.raises(AccountLocked):
        system.start(single(echo), account="acme")
    system.gates.release("acme", "deleted")
    assert contents(system, "acme") == (0, 0)


def test_a_bad_argument_takes_no_gate(system):
    for arguments in [(None, "x"), ("", "x"), ("acme", ""), ("acme", 7), ("acme", "x", None)]:
        with pytest.raises((TypeError, ValueError)):
            system.gates.take(*arguments)
    assert system.gates.held() == {}
