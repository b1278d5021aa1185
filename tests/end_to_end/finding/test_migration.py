"""A store of format 1 gains its indexes, and gives right answers before, during and after that."""

import itertools
import shutil
import signal

import pytest
from msgspec.structs import replace

import perdure
from perdure import ActorSystem, PerdureError, StorageError
from perdure._cli.main import main
from perdure.actors.core.clock import SystemClock
from perdure.actors.maintenance import migration
from perdure.storage import attribute_index
from perdure.storage.backends.lmdb.backend import DirectoryBackend
from perdure.storage.table import u64
from tests.end_to_end.core.tools import HOUR, result, settled, single
from tests.end_to_end.durable.support import WallClock, at
from tests.end_to_end.finding.tools import WORKFLOWS, added_records, found
from tests.end_to_end.purge.tools import done
from tests.fixtures import format_1
from tests.stores import files_holding, tables
from tests.support import eventually

CALLS = single(lambda ctx: ctx.call("asks"), "calls")
BATCH = 3
NOT_MIGRATED = "once an ActorSystem of this release has opened it"


def format_of(directory):
    return int((directory / "format").read_text())


def as_the_first_release_writes(store, key):
    """That release drops these fields from any record that it writes."""
    lacking = {"tags": None, "parent": None, "retry_of": None, "retried": False}
    store.runs.put(key, replace(store.runs.require(key), **lacking))


@pytest.fixture(scope="module")
def old_store(tmp_path_factory):
    """Format 1, with retries and a called child, and a clock that was set back twice."""
    source, old, clock = tmp_path_factory.mktemp("new"), tmp_path_factory.mktemp("old"), WallClock()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SystemClock, "now", staticmethod(clock.now))
        with ActorSystem(source, [*WORKFLOWS, CALLS]) as system:
            settled(failed := system.start("fails", id="failed"))
            system.start("calls", id="parent", account="acme")
            eventually(lambda: system.count(workflow="asks", status="waiting"))
            settled(second := failed.retry(id="second"))
            settled(system.start("fails", id="restored", checkpoint=failed.checkpoint()))
            settled(second.retry(id="third"))
            for number, day in enumerate([5, 6, 3, 4, 7, 2]):
                clock.set(f"2031-01-0{day}T00:00Z")
                settled(system.start("echoes", id=f"day {day}", account=f"account {number}"))
    with tables(source) as new, tables(old) as store:
        store.backend.commit(dict(new.backend.scan(b"\x00", b"c")))
        for key in list(store.runs.stored_keys()):
            as_the_first_release_writes(store, key)
            start, *rest = store.log.require(key + u64(0))
            store.log.put(key + u64(0), [replace(start, retry_of=None), *rest])
        store.commit()
    return old


@pytest.fixture
def directory(directory, old_store, monkeypatch):
    monkeypatch.setattr(migration, "RUNS_PER_BATCH", BATCH)
    shutil.copytree(old_store, directory)
    assert format_of(directory) == 1
    return directory


def assert_finds(client):
    """What needs no migration."""
    [child] = found(client, parent="parent")
    assert client.run(child).info(steps=False).parent == "parent"
    days = {"since": at("2031-01-03T00:00Z"), "until": at("2031-01-06T00:00Z")}
    assert found(client, **days) == ["day 4", "day 3", "day 5"]


def assert_migrated(client):
    assert_finds(client)
    ids = "failed", "second", "third", "restored"
    assert [found(client, retry_of=id) for id in ids] == [["second"], ["third"], [], []]
    assert [client.run(id).info().retry_of for id in ids] == [None, "failed", "second", None]


def assert_sound(directory):
    assert main(["verify", "--dir", str(directory)]) == 0
    with tables(directory) as store:
        assert list(store.migration.scan()) == [(attribute_index.INDEXED_FROM, [1])]


def test_a_system_migrates_as_it_opens(open_system, directory, capsys):
    assert_migrated(system := open_system(*WORKFLOWS, CALLS))
    assert main(["retry", "--dir", str(directory), "--status", "failed", "--yes"]) == 0
    assert [line.split()[0] for line in capsys.readouterr().out.splitlines()] == [
        "restored",
        "third",
    ]
    system.close()
    assert format_of(directory) == 2
    assert_sound(directory)


def test_the_store_that_the_first_release_left_is_migrated(tmp_path):
    with format_1.open_today(format_1.unpack(tmp_path / "released")) as system:
        [child] = system.runs(parent="parent")
        result(system.run("parent"))
        assert child.info().parent == "parent"
        assert found(system, until=system.run("failed").info().created_at) == ["completed"]
    assert_sound(tmp_path / "released")


def test_connect_leaves_the_format_and_answers_rightly_or_refuses(directory, capsys):
    with perdure.connect(directory) as client:
        assert_finds(client)
        client.start("asks", id="replaced", serial_key="k", delay=HOUR)
        client.start("asks", id="tagged", serial_key="k", busy="replace", tags={"order": "17"})
        assert client.run("replaced").status == "cancelled"
        assert found(client, tags={"order": "17"}) == ["tagged"]
        assert client.run("third").retry().info().retry_of == "third"
        runs = client.count()
        with pytest.raises(PerdureError, match=NOT_MIGRATED):
            client.count(retry_of="failed")
        with pytest.raises(PerdureError, match=NOT_MIGRATED):
            client.start("asks", serial_key="k", busy="join")
        assert main(["retry", "--dir", str(directory), "--status", "failed", "--yes"]) == 4
        assert NOT_MIGRATED in capsys.readouterr().err
        assert client.count() == runs
        client.compact()
    assert main(["verify", "--dir", str(directory)]) == 0
    with tables(directory) as store:
        assert (format_of(directory), list(store.backend.scan(b"c", b"\xff"))) == (1, [])


def test_what_connect_wrote_outlasts_the_first_release_and_is_migrated(open_system, directory):
    with perdure.connect(directory) as client:
        client.start("asks", id="tagged", tags={"order": "17"})
        client.run("failed").retry(id="sibling")
    with tables(directory) as store:
        for run_id in (b"tagged", b"sibling"):
            as_the_first_release_writes(store, u64(store.ids.require(run_id)))
        store.commit()

    def check(client):
        assert found(client, tags={"order": "17"}) == ["tagged"]
        assert client.run("tagged").info().tags == {"order": "17"}
        assert client.run("sibling").info().retry_of == "failed"

    with perdure.connect(directory) as client:
        check(client)
    system = open_system(*WORKFLOWS, CALLS)
    settled(system.run("sibling"))
    check(system)
    assert found(system, retry_of="failed") == ["sibling", "second"]
    system.close()
    assert_sound(directory)


def test_a_run_that_is_at_work_keeps_what_the_migration_gave_it(open_system, directory, signals):
    with perdure.connect(directory) as client:
        client.run("third").retry(id="fourth")
    with tables(directory) as store:
        as_the_first_release_writes(store, u64(store.ids.require(b"fourth")))
        store.commit()
    system = open_system(single(lambda ctx: signals.wait("go"), "fails"))
    signals.set("go")
    assert settled(system.run("fourth")).retry_of == "third"
    assert found(system, retry_of="third", status="completed") == ["fourth"]


@pytest.mark.parametrize("lands", [False, True], ids=["before", "after"])
def test_it_may_stop_at_any_commit(old_store, tmp_path, monkeypatch, lands):
    """The commit fails, as do all later ones. `connect` then writes, and a system goes on."""
    monkeypatch.setattr(migration, "RUNS_PER_BATCH", BATCH)
    commit = DirectoryBackend.commit
    for last in itertools.count():
        directory, commits = shutil.copytree(old_store, tmp_path / str(last)), itertools.count()

        def failing(backend, batch, last=last, commits=commits):
            number = next(commits)
            if number < last + lands:
                commit(backend, batch)
            if number >= last:
                raise StorageError("the disk is full")

        with monkeypatch.context() as patch:
            patch.setattr(DirectoryBackend, "commit", failing)
            with ActorSystem(directory, [*WORKFLOWS, CALLS]) as system:
                assert_finds(system)
                has_failed = system.stats().failed_commits
        with perdure.connect(directory) as client:
            assert_finds(client)
            client.start("asks", id="tagged", tags={"order": "17"})
            client.run("day 7").delete()
            assert found(client, tags={"order": "17"}) == ["tagged"]
        with ActorSystem(directory, [*WORKFLOWS, CALLS]) as system:
            assert_migrated(system)
            assert found(system, tags={"order": "17"}) == ["tagged"]
        assert_sound(directory)
        if not has_failed:
            break
    assert last > 12 // BATCH


def test_hosts_that_are_each_killed_after_one_batch_finish_it_between_them(directory, hosts):
    source = f"""
        import os, sys
        from perdure import ActorSystem
        from perdure.actors.maintenance import migration

        index_batch, migration.RUNS_PER_BATCH = migration.Migration._index_batch, {BATCH}

        def once(self):
            migration.Migration._index_batch = lambda self: os.kill(os.getpid(), 9)
            index_batch(self)

        migration.Migration._index_batch = once
        ActorSystem(sys.argv[1]).close()
    """
    ends = [hosts.start(source, directory).wait() for _ in range(12 // BATCH)]
    assert ends == [*[-signal.SIGKILL] * (12 // BATCH - 1), 0]
    with perdure.connect(directory) as client:
        assert_migrated(client)
    assert_sound(directory)


@pytest.mark.parametrize("migrated", [False, True])
def test_a_purge_erases_the_tags_that_connect_gave(open_system, directory, migrated):
    with perdure.connect(directory) as client:
        client.start("asks", account="acme", tags={"patient": "Zebedee"})
    with open_system() if migrated else perdure.connect(directory) as client:
        done(client.purge("acme", compact=True))
    assert files_holding(directory, "Zebedee") == []
    open_system().close()
    assert added_records(directory) == {"by_attribute": 2}  # of the two retries


def test_a_damaged_run_does_not_hold_back_the_others(open_system, directory):
    with tables(directory) as store:
        record, log = (u64(store.ids.require(run_id)) for run_id in (b"restored", b"day 7"))
        store.backend.commit({b"V" + record: b"\xc1", b"W" + log + u64(0): b"\xc1"})
    system = open_system()
    assert found(system, retry_of="failed") == ["second"]
    assert system.count(parent="parent") == 1


@pytest.mark.parametrize(
    ("table", "key", "value", "problem"),
    [
        ("by_attribute", None, None, "cannot be found by its tags, its parent"),
        ("by_attribute", b"ta\0b\0" + u64(1), True, "by attribute has a stray entry"),
        ("stretches", None, None, "cannot be found by its time"),
        ("kept", b"completed" + u64(0) + u64(99), True, "kept runs has a stray entry"),
        ("joins", b"digest", 99, "joins has a stray entry"),
    ],
)
def test_verify_reports_a_wrong_index(open_system, directory, capsys, table, key, value, problem):
    open_system().close()
    with tables(directory) as store:
        for each in [key] if key else list(getattr(store, table).stored_keys()):
            getattr(store, table).put(each, value)
        store.commit()
    assert main(["verify", "--dir", str(directory)]) == 6
    assert problem in "".join(capsys.readouterr())
