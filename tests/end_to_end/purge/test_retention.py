"""Retention removes closed runs, and nothing else."""

import itertools
import time
from datetime import UTC, datetime, timedelta

import pytest

from perdure import Queue, RunNotFound
from perdure.storage.store import Store
from perdure.storage.table import u64
from tests.end_to_end.core.tools import HOUR, ask, echo, fail, let_others_run, result, single
from tests.end_to_end.purge.tools import contents, done, populate
from tests.stores import files_holding, size
from tests.support import eventually


def test_closed_runs_expire_and_unclosed_ones_and_keys_stay(open_system, signals):
    system = open_system(retention=timedelta(milliseconds=50))
    waiting = system.start(single(ask, "waits"))
    draining = system.start(single(lambda ctx: signals.set("began") or signals.wait("go"), "slow"))
    signals.wait("began")
    draining.cancel()
    system.start(single(ask, "waits")).cancel()
    system.start(single(fail, "fails"))
    system.start(single(lambda ctx: ctx.effects.put("k", "v")), id="r")
    eventually(lambda: list(system.runs()) == [draining, waiting])
    assert system.kv.get("k") == b"v"
    with pytest.raises(RunNotFound, match="expired"):
        system.run("r")
    assert system.start(single(ask, "waits"), "another input", id="r").id == "r"
    signals.set("go")
    eventually(lambda: draining not in system.runs())


def test_a_run_is_kept_for_the_whole_period_from_when_it_closed(open_system):
    system = open_system(retention=1)
    run = system.start(single(ask))
    time.sleep(0.2)
    closing = datetime.now(UTC)
    run.send("answer")
    eventually(lambda: not list(system.runs()))
    assert datetime.now(UTC) - closing >= timedelta(seconds=1)


def test_retention_is_todays_setting_and_by_default_for_ever(open_system):
    with open_system(retention=HOUR) as system:
        populate(system, "acme", 300)
    with open_system() as system:
        let_others_run(system)
        assert contents(system, "acme") == (300, 300)
    system = open_system(retention=0.001)
    eventually(lambda: contents(system, "acme") == (0, 300))


@pytest.mark.parametrize("retention", [0, 0.001])
def test_whoever_is_waiting_gets_the_result_however_short_the_retention(open_system, retention):
    system = open_system(retention=retention)
    wf = single(lambda ctx: time.sleep(0.3) or ctx.input)
    assert result(system.start(wf, "x" * 5_000)) == "x" * 5_000


def test_expiry_and_a_purge_of_the_same_runs_agree_and_the_audit_record_stays(open_system):
    system = open_system(retention=0.02)
    system.start_many(single(echo), range(600), account="acme")
    eventually(lambda: system.stats().steps_completed >= 300)
    report = done(system.purge("acme"))
    system.start(single(echo))
    eventually(lambda: not list(system.runs()))
    assert set(system.stats().runs.values()) <= {0}
    assert system.purges.status("acme").info() == report


def test_a_purge_and_a_copy_end_though_every_commit_expires_a_run(system, directory, monkeypatch):
    numbers, commit = itertools.count(10**6), Store.commit

    def commit_with_more_trash(store):  # as retention does in a store that is never idle
        store.trash.put(u64(next(numbers)), True)
        commit(store)

    populate(system, "acme", 300)
    monkeypatch.setattr(Store, "commit", commit_with_more_trash)
    assert done(system.purge("acme", compact=True)).runs_erased == 300
    system.close()
    assert files_holding(directory, "data of acme") == []


def test_under_steady_load_the_stores_size_levels_off(open_system, directory):
    def chatty(ctx):
        ctx.emit(ctx.input)
        return ctx.once("memo", lambda: ctx.input)

    # The file keeps the size of its busiest moment, so the load must be as steady as it says.
    wf = single(chatty, queue=Queue("steady", concurrency=2))
    system, sizes = open_system(retention=0.01), []
    for _ in range(20):
        system.start_many(wf, ["x" * 5_000] * 30)
        eventually(lambda: not list(system.runs()))
        sizes.append(size(directory))
    assert sizes[-1] < 20 * 30 * 4 * 5_000 / 5  # a fifth of the values alone
    system.compact()
    assert size(directory) < 50_000  # so expired runs leave no record behind
