"""Copying a store between a directory and PostgreSQL, and compacting one there."""

import psycopg
import pytest

import perdure
from perdure import CorruptStore, PostgresStore, StorageError
from perdure.actors.core.clock import SystemClock
from perdure.storage.backends.postgres.draft import NewStore
from tests.compatibility.test_stored_format import *  # noqa: F403
from tests.fixtures import format_1
from tests.postgres.flows import collect, double, query
from tests.postgres.servers import database_of
from tests.support import DEADLINE, eventually

del test_the_store_holds_no_path_of_the_machine_that_wrote_it  # noqa: F821


def copy(source, destination):
    with perdure.connect(source) as client:
        client.backup(destination)
    return destination


# The tests that are imported above find a run in every state, after each of these moves.
@pytest.fixture(params=["to PostgreSQL", "and back"])
def store(request, tmp_path, postgres_url):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SystemClock, "now", format_1.WRITTEN_AT.timestamp)
        copy(format_1.unpack(tmp_path / "first"), postgres_url)
        return (
            copy(postgres_url, tmp_path / "last") if request.param == "and back" else postgres_url
        )


def test_a_replica_that_is_not_the_owner_backs_up_what_has_committed(open_system, postgres_url):
    _, system = open_system(path=postgres_url), open_system(path=postgres_url)
    run = system.start(collect, 2, id="a")
    with psycopg.connect(postgres_url) as connection:
        run.send("item", "first", within=connection)
    system.backup(other := PostgresStore(postgres_url, "copy"))
    run.send("item", "only in the source")
    copied = open_system(collect, path=other).run("a")
    copied.send("item", "second")
    assert copied.result(timeout=DEADLINE) == ["first", "second"]


def test_a_store_is_never_copied_over(open_system, postgres_url, tmp_path):
    used, source = open_system(path=postgres_url), open_system(path=tmp_path / "source")
    used.start(double, 1)
    for system in (source, used):
        with pytest.raises(ValueError, match="not empty"):
            system.backup(postgres_url)
    assert used.count() == 1


def test_a_copy_that_was_cut_short_does_not_open_and_can_be_made_again(
    open_system, postgres_url, tmp_path
):
    draft = NewStore(PostgresStore(postgres_url))
    draft.commit({b"Zleft over": b""})
    draft._connection.close()
    with pytest.raises(CorruptStore, match="not finished"):
        perdure.connect(postgres_url)
    source = open_system(path=tmp_path / "source")
    source.start(double, 1)
    source.backup(postgres_url)
    assert open_system(path=postgres_url).count() == 1
    assert query(postgres_url, "SELECT 1 FROM perdure.records WHERE key = 'Zleft over'") == []


def test_after_a_purge_and_a_compaction_no_file_of_the_database_has_the_value(
    open_system, postgres, postgres_url
):
    secret = b"the erased account's secret"
    name = database_of(postgres_url)
    [(oid,)] = postgres.admin("SELECT oid FROM pg_database WHERE datname = %s", [name])

    def is_on_disk():
        postgres.admin("CHECKPOINT")
        files = (postgres.folder / "data" / "base" / str(oid)).iterdir()
        return any(secret in file.read_bytes() for file in files)

    _, system = open_system(path=postgres_url), open_system(path=postgres_url)
    with psycopg.connect(postgres_url) as connection:
        run = system.start(double, secret, account="ann", within=connection)
    run.result(timeout=DEADLINE)
    system.compact()  # which puts it in the table of records
    system.start(double, secret, account="ann").result(timeout=DEADLINE)
    kept = system.start(double, 2)
    assert is_on_disk()
    system.purge("ann", compact=True).result(timeout=DEADLINE)
    assert not is_on_disk() and kept.result(timeout=DEADLINE) == 4


def test_a_compaction_gives_way_to_an_open_transaction(open_system, postgres_url, monkeypatch):
    system = open_system(double, path=postgres_url)
    with psycopg.connect(postgres_url) as connection, monkeypatch.context() as patch:
        patch.setattr("perdure.storage.copy.LONGEST_WAIT_TO_FINISH", 0.3)
        run = system.start(double, 1, within=connection)
        with pytest.raises(StorageError, match="an open transaction is in the way"):
            system.compact()
    system.compact()
    assert run.result(timeout=DEADLINE) == 2


def test_a_purge_that_compacts_outlasts_a_transaction_and_keeps_its_owner(
    open_system, postgres_url
):
    waiting = "SELECT 1 FROM pg_locks WHERE NOT granted AND relation = 'perdure.inbox'::regclass"
    system = open_system(double, path=PostgresStore(postgres_url, lease=1.5))
    epoch = query(postgres_url, "SELECT epoch FROM perdure.store")
    with psycopg.connect(postgres_url) as connection:
        run = system.start(double, 1, within=connection)
        job = system.purge("ann", compact=True)
        eventually(lambda: query(postgres_url, waiting))
        meanwhile = system.start(double, 2)
        assert meanwhile.result(timeout=DEADLINE) == 4
    job.result(timeout=DEADLINE)
    assert (run.result(timeout=DEADLINE), meanwhile.result()) == (2, 4)
    assert query(postgres_url, "SELECT epoch FROM perdure.store") == epoch


def test_compactions_do_not_deadlock_with_heartbeats(open_system, postgres_url):
    deadlocks = "SELECT deadlocks FROM pg_stat_database WHERE datname = current_database()"
    with open_system(path=PostgresStore(postgres_url, lease=1.5)) as system:
        for _ in range(40):
            system.compact()
    assert query(postgres_url, deadlocks) == [(0,)]
