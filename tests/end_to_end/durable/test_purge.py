"""A purge takes an account's children, schedules, streams and journals with it."""

import threading

import pytest

from perdure import AccountLocked, RunNotFound, Workflow
from tests.end_to_end.durable.support import reaches, result_of, workflow_of
from tests.stores import files_holding
from tests.support import DEADLINE, eventually

KINDS = ["memo", "large-memo", "emitted", "large-emitted", "called", "spawned", "item", "scheduled"]


def secret(account, kind):
    return f"<{kind} of {account}>" * (1000 if kind.startswith("large") else 1)


@workflow_of
def child(ctx):
    return ctx.wait("go")


parent = Workflow("parent")


@parent.step(executor="threads")
def prepare(ctx):
    ctx.spawn(child, secret(ctx.account, "spawned"))
    return [secret(ctx.account, "item")]


@parent.map(over=prepare, executor="threads")
def work(ctx, item):
    for size in ("", "large-"):
        ctx.once(f"{size}memo", secret, ctx.account, f"{size}memo")
        ctx.once(f"{size}emit", ctx.emit, secret(ctx.account, f"{size}emitted"))
    return ctx.call(child, secret(ctx.account, "called"))


def populate(system, account):
    system.schedule(
        account, child, "0 * * * *", input=secret(account, "scheduled"), account=account
    )
    run = system.start(parent, id=account, account=account)
    eventually(lambda: len(list(system.runs(account=account, status="waiting"))) == 3)
    return run


def kinds_on_disk(directory, account):
    return [kind for kind in KINDS if files_holding(directory, f"<{kind} of {account}>")]


def test_nothing_of_the_account_is_left_and_another_account_loses_nothing(
    open_system, directory, clock, tmp_path
):
    with open_system(child) as system:
        populate(system, "acme")
        populate(system, "other")
        children = [run.id for run in system.runs(account="acme", workflow=child)]
        system.backup(tmp_path / "before")
        assert system.purge("acme", compact=True).result(DEADLINE).runs_erased == 3
    assert kinds_on_disk(tmp_path / "before", "acme") == kinds_on_disk(directory, "other") == KINDS
    assert kinds_on_disk(directory, "acme") == []

    clock.advance(3600)
    system = open_system(parent, child)
    eventually(lambda: len(list(system.runs(account="other"))) == 4)
    assert list(system.runs(account="acme")) == []
    assert [schedule.id for schedule in system.schedules()] == ["other"]
    for id in children:
        with pytest.raises(RunNotFound):
            system.run(id)
    for run in system.runs(workflow=child):
        run.send("go", "done")
    assert result_of(system.run("other")) == ["done"]
    assert len(list(system.run("other").stream())) == 2


def test_the_account_starts_afresh_under_the_same_ids_and_keys(open_system, clock):
    system = open_system(child)
    populate(system, "acme")
    reaches(system.start(child, account="acme", serial_key="k"), "waiting")
    system.purge("acme").result(DEADLINE)

    run = populate(system, "acme")
    reaches(system.start(child, account="acme", serial_key="k"), "waiting")
    run.cancel()
    assert [output.cursor for output in run.stream()] == [1, 2]
    clock.advance(3600)
    eventually(lambda: any("@" in run.id for run in system.runs(account="acme")))


def test_the_id_of_a_purged_schedule_is_free_for_another_account(open_system):
    system = open_system(child)
    populate(system, "acme")
    system.purge("acme").result(DEADLINE)
    system.schedule("acme", child, "0 * * * *", account="other")
    assert [schedule.account for schedule in system.schedules()] == ["other"]


def test_a_reader_of_a_purged_stream_is_turned_away(open_system):
    system = open_system(child)
    stream = populate(system, "acme").stream()
    next(stream), next(stream)
    purge = threading.Timer(0.05, system.purge, ["acme"])
    purge.start()
    with pytest.raises((AccountLocked, RunNotFound)):
        next(stream)
    purge.join()
