"""Opening a store in PostgreSQL, and each way in which that can go wrong."""

import os
import pickle
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import psutil
import pytest

from perdure import ActorSystem, CorruptStore, PostgresStore, StorageError, activity, connect
from tests.postgres.flows import double, query
from tests.postgres.servers import database_of, free_port
from tests.support import DEADLINE, eventually


def failure_of(location, kind=StorageError):
    """The error that opening raises, with all its causes, as a traceback would show it."""
    with pytest.raises(kind) as raised:
        ActorSystem(location)
    error, shown = raised.value, []
    while error is not None:
        shown.append(f"{error} {error!r}")
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)
    return " ".join(shown)


@pytest.mark.parametrize("scheme", ["postgresql", "postgres", "postgresql+psycopg"])
def test_a_url_is_all_that_changes_and_nothing_is_kept_on_disk(
    open_system, postgres_url, scheme, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    url = postgres_url.replace("postgresql", scheme) + "\n"  # as it is read from a secret's file
    with open_system(double, path=url) as system:
        assert system.start(double, 21, id="a").result(timeout=DEADLINE) == 42
    with connect(postgres_url) as client:
        assert client.run("a").result() == 42
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize("schema", ["shop", 'Odd "name"; %s :x', "é" * 31])
def test_a_role_needs_only_to_own_its_schema(open_system, postgres, schema):
    url = postgres.create_database(schema=schema)
    system = open_system(double, path=PostgresStore(postgres.pooled(url), schema))
    assert system.start(double, 1).result(timeout=DEADLINE) == 2
    system.compact()
    assert system.count() == 1
    assert "have the role own the schema" in failure_of(url)


def test_two_schemas_are_two_stores(open_system, postgres_url):
    one, two = (open_system(double, path=PostgresStore(postgres_url, name)) for name in "ab")
    one.start(double, 1)
    assert (one.count(), two.count()) == (1, 0)


def test_racing_first_opens_create_the_schema_once(open_system, postgres_url):
    with ThreadPoolExecutor(4) as pool:
        systems = list(pool.map(lambda _: open_system(double, path=postgres_url), range(4)))
    for system in systems:
        system.start(double, 1)
    assert [system.count() for system in systems] == [4] * 4


def test_a_wrong_password_is_named_as_the_cause_but_not_shown(postgres, postgres_url):
    shown = failure_of(postgres_url.replace(postgres.password, "hunter2"))
    assert "password authentication failed" in shown and "hunter2" not in shown


def test_a_server_that_is_not_there_or_a_database_that_is_not(postgres):
    for url, cause in [
        (postgres.url("shop", port=free_port()), "refused"),
        (postgres.url("absent"), 'database "absent" does not exist'),
    ]:
        shown = failure_of(url)
        assert cause in shown and postgres.password not in shown


def test_a_read_only_server_is_refused(postgres, postgres_url):
    ActorSystem(postgres_url).close()
    name = database_of(postgres_url)
    postgres.admin(f"ALTER DATABASE {name} SET default_transaction_read_only = on")
    assert "read-only" in failure_of(postgres_url)


def test_a_role_that_may_only_read_the_schema_is_refused(postgres):
    url = postgres.create_database()
    ActorSystem(postgres.admin_url(database_of(url))).close()
    assert "permission denied" in failure_of(url)
    grant = "GRANT USAGE ON SCHEMA perdure TO app; GRANT SELECT ON perdure.store TO app"
    postgres.admin(grant, database=database_of(url))
    assert "permission denied" in failure_of(url)


@pytest.mark.parametrize("column", ["version", "format"])
def test_a_newer_schema_is_refused_and_left_alone(postgres_url, column):
    ActorSystem(postgres_url).close()
    query(postgres_url, f"UPDATE perdure.store SET {column} = 99")
    before = query(postgres_url, "SELECT epoch, holder FROM perdure.store")
    assert "newer release" in failure_of(postgres_url, CorruptStore)
    assert query(postgres_url, "SELECT epoch, holder FROM perdure.store") == before


@pytest.mark.parametrize("table", ["store", "records", "orders"])
def test_a_schema_with_the_users_own_tables_is_refused_and_left_alone(postgres_url, table):
    query(postgres_url, f"CREATE SCHEMA perdure; CREATE TABLE perdure.{table} AS SELECT 1 AS mine")
    assert "schema" in failure_of(postgres_url, (StorageError, CorruptStore))
    tables = "SELECT tablename FROM pg_tables WHERE schemaname = 'perdure'"
    assert query(postgres_url, tables) == [(table,)]


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://app:hunter2@127.0.0.1:1/shop",
        "postgresql://app@127.0.0.1:1/shop?password=hunter2&sslmode=disable",
        "postgresql://app:hun@hunter2@127.0.0.1:1/shop",
        "postgresql://app:hunter2/x@127.0.0.1:1/shop",
        "postgresql://app:hunter2%@127.0.0.1:1/shop",
        "postgresql://app:hunter2@127.0.0.1:1/shop?nonsense=1",
    ],
)
def test_no_form_of_a_password_is_shown(url):
    store = PostgresStore(url)
    assert "hunter2" not in f"{store} {store!r} {failure_of(url, (StorageError, ValueError))}"
    assert "hunter2" not in failure_of(Path(url), ValueError)


@activity
def command_line():
    return psutil.Process().cmdline()


def test_a_worker_is_not_told_the_password(open_system, postgres, postgres_url):
    run = open_system(path=postgres_url).start(command_line)
    assert postgres.password not in " ".join(run.result(timeout=DEADLINE))


def test_bad_arguments_are_refused_before_anything_is_opened():
    url = "postgresql://app@127.0.0.1:1/shop"
    for arguments in [("state",), (url, ""), (url, "x" * 64), (url, "a", 0), (url, "a", 1e999)]:
        with pytest.raises(ValueError):
            PostgresStore(*arguments)
    for arguments in [(None,), (url, 1), (url, "a", "5"), (url, "a", True)]:
        with pytest.raises(TypeError):
            PostgresStore(*arguments)
    store = pickle.loads(pickle.dumps(PostgresStore(url, "shop", timedelta(seconds=2))))
    assert repr(store) == f"PostgresStore({url!r}, schema='shop', lease=2)"


def test_commits_are_synced_whatever_the_servers_setting(open_system, postgres, postgres_url):
    name = database_of(postgres_url)
    postgres.admin(f"ALTER DATABASE {name} SET synchronous_commit = off")
    ActorSystem(postgres_url).close()
    query(
        postgres_url,
        """CREATE TABLE seen (setting text);
        CREATE FUNCTION see() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
            INSERT INTO public.seen VALUES (current_setting('synchronous_commit')); RETURN NULL;
        END $$;
        CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON perdure.batches
            INITIALLY DEFERRED FOR EACH ROW EXECUTE FUNCTION see()""",
    )
    open_system(double, path=postgres_url).start(double, 1)
    assert query(postgres_url, "SELECT DISTINCT setting FROM seen") == [("on",)]
    assert query(postgres_url, "SHOW synchronous_commit") == [("off",)]


def test_a_system_has_three_connections_at_most_and_none_once_closed(
    open_system, postgres, postgres_url
):
    def connections():
        count = "SELECT count(*) FROM pg_stat_activity WHERE datname = %s AND usename = 'app'"
        return postgres.admin(count, [database_of(postgres_url)])[0][0]

    owner = open_system(double, path=postgres_url)
    for run in owner.start_many(double, range(1000)):  # enough for a fold
        run.result(timeout=DEADLINE)
    eventually(lambda: connections() == 3)
    with open_system(double, path=postgres_url):
        eventually(lambda: connections() == 4)
    owner.close()
    eventually(lambda: connections() == 0)
