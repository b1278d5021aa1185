"""Counts that come from the summaries of blocks, which are made small here."""

import random
from collections import Counter

import pytest

from perdure._client.filters import query_for
from perdure.actors.core.clock import SystemClock
from perdure.actors.handlers import listing
from perdure.actors.protocol import queries
from perdure.storage import blocks, run_sets
from perdure.storage.index_check import IndexCheck
from perdure.storage.schema.records import RunSets
from tests.end_to_end.core.tools import single
from tests.end_to_end.finding.tools import found
from tests.stores import files_holding, tables
from tests.support import eventually

WORKFLOWS = [
    single(lambda ctx: ctx.tag(late=ctx.wait("tag")), name, executor="threads") for name in "pq"
]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    sizes = {"SIZE": 8, "NEWEST_BLOCKS": 1, "MOST_CHANGED": 12, "BLOCKS_PER_PAGE": 3}
    for name, size in sizes.items():
        monkeypatch.setattr(blocks, name, size)
    monkeypatch.setattr(run_sets, "FEWEST", 3)
    monkeypatch.setattr(listing, "RUNS_PER_COUNT", 3)
    monkeypatch.setattr(listing.list_runs, "__defaults__", (4,))


def traffic(system, since, until, interval):
    counts, query = Counter(), queries.ReadTraffic(since, until, interval, None)
    while True:
        page = system._port.perform(query)
        counts.update({row[:3]: row[3] for row in page.rows})
        if (before := page.before) is None:
            return counts
        query.before = before


@pytest.mark.parametrize("seed", range(2))
def test_counts_stay_exact_as_old_runs_change(open_system, directory, monkeypatch, seed):
    chance, now = random.Random(seed), 1_800_000_000.0
    monkeypatch.setattr(SystemClock, "now", staticmethod(lambda: now))
    ids = []
    for round_ in range(4):
        with open_system(*WORKFLOWS) as system:
            for _ in range(20):
                now += chance.choice([1, 20, 700])
                tags = {name: chance.choice("xxy") for name in "ab" if chance.random() < 0.8}
                account = chance.choice([None, "acme", "bravo"])
                ids.append(system.start(chance.choice("ppq"), account=account, tags=tags).id)
                system.run(ids[-1]).wait()
            for run in map(system.run, chance.sample(ids, 14)):
                now += 40
                if run.status != "waiting":
                    run.delete()
                    ids.remove(run.id)
                    continue
                run.send("tag", "z") if chance.random() < 0.7 else run.cancel()
                eventually(lambda: run.info().closed_at)  # noqa: B023
            infos = [system.run(id).info() for id in reversed(ids)]
            for interval in (15, 1800):
                since = (now // interval - 9) * interval
                events = [(i.workflow, i.created_at, None) for i in infos]
                events += [(i.workflow, i.closed_at, i.status) for i in infos if i.closed_at]
                places = ((w, (at.timestamp() - since) // interval, o) for w, at, o in events)
                assert traffic(system, since, now, interval) == Counter(
                    place for place in places if place[1] >= 0
                )
            if is_locked := round_ % 2:
                system.gates.take("bravo", "test")
            for tags in ({"a": "x"}, {"a": "x", "b": "y"}, {"late": "z"}, {}):
                for more in ({}, {"workflow": "q"}, {"account": "acme"}, {"status": "completed"}):
                    assert found(system, tags=tags, **more) == [
                        info.id
                        for info in infos
                        if tags.items() <= info.tags.items()
                        and all(getattr(info, name) == value for name, value in more.items())
                        and not (is_locked and info.account == "bravo")
                    ]
            system.gates.release("bravo", "test")
        with tables(directory) as store:
            assert any(store.run_sets.stored_keys())
            assert not list(IndexCheck(store).check_entries())


def fill(system, **options):
    system.start_many("p", range(64), **options)
    page = queries.TallyRuns(query_for(tags=options["tags"]))
    page.listing.before = 56
    eventually(lambda: sum(system._port.perform(page).counts.values()) == 3 * blocks.SIZE)


def test_a_purge_erases_the_tags_that_summaries_hold(open_system, directory):
    with open_system(*WORKFLOWS) as system:
        fill(system, account="acme", tags={"patient": "ada-lovelace"})
        system.purge("acme", compact=True).result()
    assert files_holding(directory, "ada-lovelace") == []


def test_a_wrong_summary_is_found_by_the_check(open_system, directory):
    with open_system(*WORKFLOWS) as system:
        fill(system, tags={"day": "mon"})
    with tables(directory) as store:
        key, sets = next(store.run_sets.scan())
        # There is no run 0, so its bit stays wrong even if all the others are read again.
        store.run_sets.put(key, RunSets({"failed": b"\xff"}, sets.terms, []))
        store.commit()
        [problem] = IndexCheck(store).check_entries()
    assert problem == "the summary of the runs from number 0 on does not match them"
