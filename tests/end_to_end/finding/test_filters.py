"""Finding and counting runs by family and by time, and by several filters at once."""

import asyncio
import itertools
import random
from datetime import UTC, datetime, timedelta, timezone

import pytest

from perdure import AccountLocked, activity, current, workflow
from perdure.actors.core.clock import SystemClock
from perdure.actors.handlers import listing
from tests.end_to_end.core.tools import HOUR, result, settled
from tests.end_to_end.finding.tools import WORKFLOWS, found
from tests.support import DEADLINE


def test_called_and_spawned_runs_have_their_parent_and_only_their_own_tags(client):
    parent = client.start("delegates", id="p", tags={"order": "17"})
    spawned, _ = result(parent)
    [called] = found(client, tags={"how": "call"})
    assert found(client, parent=parent) == found(client, parent="p") == [spawned, called]
    assert found(client, parent="p", tags={"how": "spawn"}) == [spawned]
    info = client.run(called).info(steps=False)
    assert (info.parent, info.tags, parent.info().parent) == ("p", {"how": "call"}, None)


def test_a_function_and_its_activities_are_parents_too(simulated):
    @activity
    def notify():
        current().spawn("echoes", tags={"by": "activity"})

    @workflow
    async def order():
        current().spawn("echoes", tags={"by": "spawn"})
        await current().aio.call("echoes", tags={"by": "call"})
        notify()

    simulated.register(WORKFLOWS[0])
    (run := simulated.start(order)).result()
    tags = [child.info().tags["by"] for child in simulated.runs(parent=run)]
    assert tags == ["activity", "call", "spawn"]


def test_a_retry_names_the_run_that_it_retries(client):
    settled(first := client.start("fails", id="first"))
    settled(second := first.retry(id="second"))
    second.retry(id="third")
    first.retry(id="sibling")
    assert found(client, retry_of=first) == ["sibling", "second"]
    assert found(client, retry_of="second") == ["third"]
    assert found(client, parent=first) == []
    assert (first.info().retry_of, second.info().retry_of) == (None, "first")


def test_an_id_finds_a_deleted_runs_children_and_a_handle_only_its_own(client):
    result(old := client.start("delegates", id="p"))
    earlier = found(client, parent=old)
    settled(old)
    old.delete()
    assert found(client, parent="p") == earlier
    result(new := client.start("delegates", id="p"))
    assert len(own := found(client, parent=new)) == 2
    assert found(client, parent="p") == own + earlier


def test_since_includes_its_time_and_until_does_not(system):
    runs = [system.start(WORKFLOWS[0], id=name) for name in "abcd"]
    _, b, c, d = (run.info().created_at for run in runs)
    assert found(system, since=b) == ["d", "c", "b"]
    assert found(system, until=b) == ["a"]
    assert found(system, since=b.astimezone(timezone(timedelta(hours=9))), until=d) == ["c", "b"]
    assert found(system, since=c, until=c) == found(system, since=d, until=b) == []
    assert found(system, since=b, before=runs[3]) == ["c", "b"]
    ever = {"since": datetime.min.replace(tzinfo=UTC), "until": datetime.max.replace(tzinfo=UTC)}
    assert system.count(**ever) == 4


@pytest.mark.parametrize(
    ("filters", "error", "message"),
    [
        ({"since": datetime(2030, 1, 1)}, ValueError, "since needs a time zone"),
        ({"until": 0}, TypeError, "until must be of type datetime"),
        ({"parent": 7}, TypeError, "parent must be a Run or a run's id"),
        ({"retry_of": ""}, ValueError, "retry_of must not be empty"),
    ],
)
def test_a_bad_filter_is_refused_at_the_call(simulated, filters, error, message):
    for call in (simulated.runs, simulated.count):
        with pytest.raises(error, match=message):
            call(**filters)


def test_the_runs_of_a_locked_or_purged_account_are_neither_found_nor_counted(client):
    for account in (None, "locked", "purged"):
        settled(client.start("echoes", id=str(account), account=account, tags={"a": "b"}))
    client.gates.take("locked", "operator")
    client.purge("purged").result(DEADLINE)
    both = {"workflow": "echoes", "status": "completed"}
    for filters in (
        {},
        {"status": "completed"},
        {"tags": {"a": "b"}},
        {"workflow": "echoes"},
        both,
    ):
        assert found(client, **filters) == ["None"]
        assert found(client, account="purged", **filters) == []
        assert found(client, account="unknown", **filters) == []
        with pytest.raises(AccountLocked):
            client.count(account="locked", **filters)


def test_the_calls_are_on_aio(client):
    async def main():
        run = await client.aio.start("asks", tags={"a": "b"}, serial_key="k", busy="join")
        await client.aio.start_many("echoes", [1], tags={"a": "c"})
        assert [each async for each in client.aio.runs(tags={"a": "b"})] == [run]
        assert await client.aio.count(tags={"a": "c"}) == 1
        assert [event.number for event in await run.aio.history(limit=1)] == [1]

    asyncio.run(main())


@pytest.mark.parametrize("seed", range(3))
def test_any_filters_agree_with_a_look_at_every_run(open_system, monkeypatch, seed):
    """The clock is set back now and then, runs are deleted, and the store is opened again."""
    chance, now = random.Random(seed), 2e9
    monkeypatch.setattr(SystemClock, "now", staticmethod(lambda: now))
    monkeypatch.setattr(listing.list_runs, "__defaults__", (4,))
    monkeypatch.setattr(listing, "RUNS_PER_COUNT", 3)
    monkeypatch.setattr("perdure.storage.blocks.SIZE", [2048, 8, 4][seed])
    system, infos = open_system(*WORKFLOWS), []
    for number in range(60):
        now += chance.choice([0, 0.1234567, 1, 1, 2, -5])
        run = system.start(
            chance.choice(["echoes", "asks"]),
            account=chance.choice([None, "acme"]),
            tags={name: chance.choice("xy") for name in "ab" if chance.random() < 0.7},
            delay=HOUR,
        )
        if chance.random() < 0.5 and run.cancel() and chance.random() < 0.4:
            run.delete()
        else:
            infos.insert(0, run.info())
        if number % 20 == 10:
            system.close()
            system = open_system(*WORKFLOWS)
    choices = {
        "status": ["queued", "cancelled"],
        "workflow": ["asks"],
        "account": ["acme"],
        "tags": [{"a": "x"}, {"a": "y", "b": "x"}],
        "since": [info.created_at for info in infos],
        "until": [info.created_at for info in infos],
    }
    for names in [*itertools.combinations(choices, 2), *itertools.combinations(choices, 1)] * 4:
        given = {name: chance.choice(choices[name]) for name in names}
        assert found(system, **given) == [
            info.id
            for info in infos
            if all(given.get(n, getattr(info, n)) == getattr(info, n) for n in list(choices)[:3])
            and given.get("tags", {}).items() <= info.tags.items()
            and given.get("since", info.created_at) <= info.created_at
            and not ("until" in given and given["until"] <= info.created_at)
        ], given
