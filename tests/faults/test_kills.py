"""Processes that die or freeze in the middle of real work."""

import os
import signal

import pytest

from perdure import CorruptStore, Retry
from tests.end_to_end.core.tools import result, single
from tests.faults import bank
from tests.faults.kills import Siege
from tests.support import DEADLINE, is_alive


def test_random_kills_under_load_lose_nothing_and_apply_nothing_twice(tmp_path):
    tally = Siege(tmp_path, seed=1).run(kills=8)
    assert tally["host kills"] + tally["worker kills"] == 8
    assert tally["transfers"] >= tally["transfers before the last kill"] >= 20


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_a_frozen_worker_loses_its_lease_while_other_work_goes_on(
    open_system, signals, tmp_path, kind
):
    def pay(ctx):
        bank.add(ctx, "paid", 1)
        signals.set("began", os.getpid())
        if signals.count("began") == 1:
            signal.raise_signal(signal.SIGSTOP)  # in this thread, so that it stops at once

    async def pay_async(ctx):
        pay(ctx)

    system, trail = open_system(workers=3), bank.Trail(tmp_path / "trail")
    workflow = bank.transfers(trail)
    options = {"executor": "processes", "lease": 1, "retry": Retry(attempts=1, crashes=50)}
    run = system.start(single(pay if kind == "plain" else pay_async, **options), account="apart")
    frozen = int(signals.wait("began")[0])
    for number in range(10):  # their async steps may join the frozen loop
        bank.begin(system, workflow, trail, f"t{number}")

    result(run)
    assert not is_alive(frozen)
    assert system.kv.get("paid", account="apart") == b"1"
    lost = [event.details for event in run.history() if event.kind == "step_lost"]
    assert (lost[0]["reason"], lost[0]["counted"]) == ("its lease of 1 s ran out", True)
    run.wait(DEADLINE)
    run.delete()
    bank.finish_all(system, trail)
    assert bank.audit(system, trail) == 10


DIE_AT_RENAME = """
    import os, sys
    from perdure import ActorSystem

    def die_at_rename(event, arguments):
        if event == "os.rename" and os.path.basename(arguments[1]) == sys.argv[1]:
            os.kill(os.getpid(), 9)

    sys.addaudithook(die_at_rename)
    ActorSystem("state").backup("backup")
"""


@pytest.mark.parametrize("before_renaming", ["format", "data.mdb"])
def test_a_backup_that_a_kill_cut_short_is_refused(open_system, hosts, tmp_path, before_renaming):
    trail = bank.Trail(tmp_path / "trail")
    workflow = bank.transfers(trail, executor="threads")
    with open_system() as system:
        for number in range(5):
            bank.finish(bank.begin(system, workflow, trail, f"t{number}"), trail)
    assert hosts.start(DIE_AT_RENAME, before_renaming).wait(DEADLINE) == -signal.SIGKILL

    assert bank.audit(open_system(), trail) == 5
    for _ in range(2):
        with pytest.raises(CorruptStore, match="backup that was never finished"):
            open_system(path=tmp_path / "backup")


@pytest.mark.parametrize("before_renaming", ["data.mdb", "format"])
def test_a_store_whose_creation_a_kill_cut_short_opens(open_system, hosts, before_renaming):
    assert hosts.start(DIE_AT_RENAME, before_renaming).wait(DEADLINE) == -signal.SIGKILL
    assert result(open_system().start(single(lambda ctx: "ran"))) == "ran"
