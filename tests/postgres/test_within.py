"""Starts and inputs that commit with the user's own transaction."""

import asyncio
import contextlib
import json

import psycopg
import pytest
import sqlalchemy
from psycopg.rows import dict_row
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session

from perdure import ActorSystem, PostgresStore, RunNotFound, connect
from perdure._cli.main import main
from tests.postgres.flows import collect, double, query
from tests.postgres.servers import database_of
from tests.support import DEADLINE, eventually


@pytest.fixture
def directory(postgres_url):
    return postgres_url


@pytest.fixture
def system(open_system):
    return open_system(double, collect)


@pytest.fixture
def connection(postgres_url):
    with contextlib.closing(psycopg.connect(postgres_url)) as connection:
        yield connection


@pytest.fixture
def refused(postgres_url, capsys):
    def refused():
        assert main(["--dir", postgres_url, "refused", "--json"]) == 0
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return refused


def for_sqlalchemy(url):
    return url.replace("postgresql", "postgresql+psycopg")


@contextlib.contextmanager
def opened(kind, url):
    if kind == "psycopg":
        options = {"row_factory": dict_row, "cursor_factory": psycopg.RawCursor}
        with contextlib.closing(psycopg.connect(url, **options)) as connection:
            yield connection
        return
    engine = sqlalchemy.create_engine(for_sqlalchemy(url), poolclass=sqlalchemy.NullPool)
    with Session(engine) if kind == "session" else engine.connect() as connection:
        yield connection


@contextlib.asynccontextmanager
async def opened_async(kind, url):
    if kind == "psycopg":
        async with await psycopg.AsyncConnection.connect(url) as connection:
            yield connection
        return
    engine = create_async_engine(for_sqlalchemy(url), poolclass=sqlalchemy.NullPool)
    async with AsyncSession(engine) if kind == "session" else engine.connect() as connection:
        yield connection


each_driver = pytest.mark.parametrize("kind", ["psycopg", "session", "connection"])


@each_driver
def test_calls_happen_in_order_if_and_only_if_their_transaction_commits(
    open_system, postgres_url, kind
):
    store = PostgresStore(postgres_url, "a :b %s")
    open_system(collect, path=store)
    system = open_system(collect, path=store)  # which is not the owner
    with opened(kind, postgres_url) as connection:
        lost = system.start(collect, 1, id="lost", within=connection)
        connection.rollback()
        run = system.start(collect, 3, id="kept", tags={"a": "b"}, within=connection)
        for item in "abc":
            run.send("item", item, within=connection)
        with pytest.raises(RunNotFound):
            run.info()
        connection.commit()
        assert [each.id for each in system.runs(tags={"a": "b"})] == ["kept"]
    assert run.result(timeout=DEADLINE) == ["a", "b", "c"]
    assert {run} == {system.run("kept")} and run != lost
    with pytest.raises(RunNotFound):
        lost.result()


@each_driver
def test_the_same_from_an_event_loop(system, postgres_url, kind):
    async def use():
        async with opened_async(kind, postgres_url) as connection:
            with pytest.raises(TypeError, match="async connection"):
                system.start(collect, 1, within=connection)
            await system.aio.start(collect, 1, within=connection)
            await connection.rollback()
            run = await system.aio.start(collect, 1, within=connection)
            await run.aio.send("item", "a", within=connection)
            await connection.commit()
        with opened(kind, postgres_url) as blocking:
            await system.aio.start(double, 1, within=blocking)
            blocking.commit()
        return await run.aio.result(timeout=DEADLINE)

    assert asyncio.run(use()) == ["a"]
    assert system.count() == 2


DJANGO = """
    import asyncio, sys
    import django
    from django.conf import settings
    from django.db import connection, connections, transaction
    from psycopg.conninfo import conninfo_to_dict
    from perdure import ActorSystem
    from tests.postgres.flows import double

    parts = conninfo_to_dict(sys.argv[1])
    default = {"ENGINE": "django.db.backends.postgresql", "NAME": parts.pop("dbname")}
    default |= {name.upper(): value for name, value in parts.items()}
    other = {"ENGINE": "django.db.backends.sqlite3", "NAME": ":memory:"}
    settings.configure(DATABASES={"default": default, "other": other})
    django.setup()
    with ActorSystem(sys.argv[1], [double]) as system:
        with transaction.atomic():
            system.start(double, 1, id="outer", within=connection)
            with transaction.atomic():
                system.start(double, 2, id="inner", within=connections["default"])
                transaction.set_rollback(True)
            print(system.count())
        asyncio.run(system.aio.start(double, 3, id="async", within=connection))
        print(*[run.id for run in system.runs()])
        try:
            system.start(double, 4, within=connections["other"])
        except ValueError as error:
            print(error)
"""


def test_djangos_connection_and_its_savepoints(hosts, postgres_url):
    before, after, error = hosts.run(DJANGO, postgres_url).splitlines()
    assert (before, after) == ("0", "async outer") and "another" in error


def test_a_transaction_that_commits_late_is_not_passed_over(system, postgres_url, connection):
    slow = system.start(double, 1, within=connection)
    with psycopg.connect(postgres_url) as quick:
        run = system.start(double, 2, within=quick)
    assert run.result(timeout=DEADLINE) == 4
    connection.commit()
    assert slow.result(timeout=DEADLINE) == 2
    assert list(system.runs(before=slow)) == [run]


def test_a_read_sees_all_of_a_transaction_of_many_pages(system, connection):
    for number in range(700):
        system.start(double, number, delay=3600, within=connection)
    connection.commit()
    assert system.count() == 700


def test_calls_wait_in_the_database_while_no_system_is_open(open_system, postgres_url, connection):
    with connect(postgres_url) as client:
        client.start(double, 4, id="a", within=connection)
    connection.commit()
    assert open_system(double).run("a").result(timeout=DEADLINE) == 8
    assert query(postgres_url, "SELECT count(*) FROM perdure.inbox") == [(0,)]


def test_a_late_refusal_is_logged_and_listed_and_holds_up_nothing(
    system, connection, refused, caplog
):
    ended = system.start(double, 1, id="taken")
    ended.result(timeout=DEADLINE)
    system.gates.take("ann", "support")
    system.start(double, 1, id="taken", within=connection)  # a repeat, which is no conflict
    system.start(double, "secret", id="taken", within=connection)
    system.start(double, 1, id="locked", account="ann", within=connection)
    ended.send("item", "secret", within=connection)
    run = system.start(double, 5, within=connection)
    connection.commit()
    assert run.result(timeout=DEADLINE) == 10
    listed = refused()
    assert [(each["call"], each["run"], each["error"]["type"]) for each in listed] == [
        ("send", "taken", "RunEnded"),
        ("start", "locked", "AccountLocked"),
        ("start", "taken", "RunConflict"),
    ]
    assert "secret" not in str(listed)
    eventually(lambda: caplog.text.count("but is refused") == 3)
    system.purge("ann").result(timeout=DEADLINE)
    assert [each["run"] for each in refused()] == ["taken", "taken"]


def test_a_row_that_is_no_call_is_refused_too(system, postgres_url, refused):
    query(postgres_url, "INSERT INTO perdure.inbox (body) VALUES ('nonsense')")
    assert [each["error"]["type"] for each in refused()] == ["ValueError"]


def test_only_the_newest_refusals_are_kept(system, postgres_url, refused):
    query(postgres_url, "INSERT INTO perdure.inbox (body) SELECT '' FROM generate_series(1, 1100)")
    assert len(refused()) == 1000


def test_the_wrong_place_is_refused_and_leaves_the_transaction_usable(
    open_system, system, postgres, connection, tmp_path
):
    with pytest.raises(ValueError, match="needs a store in PostgreSQL"):
        open_system(path=tmp_path / "state").start(double, 1, within=connection)
    with pytest.raises(ValueError, match="join"):
        system.start(double, 1, serial_key="k", busy="join", within=connection)
    with pytest.raises(TypeError, match="not a Cursor"):
        system.start(double, 1, within=connection.cursor())
    empty, with_a_store = postgres.create_database(), postgres.create_database()
    ActorSystem(with_a_store).close()
    for url in (empty, with_a_store):
        with psycopg.connect(url) as elsewhere:
            with pytest.raises(ValueError, match="another"):
                system.start(double, 1, within=elsewhere)
            assert elsewhere.execute("SELECT 1").fetchone() == (1,)
    with sqlalchemy.create_engine("sqlite://").connect() as sqlite:
        with pytest.raises(ValueError, match="another"):
            system.start(double, 1, within=sqlite)
        sqlite.engine.dispose()
    assert system.count() == 0


def test_another_role_is_told_which_privileges_it_needs(open_system, postgres, postgres_url):
    database = database_of(postgres_url)
    system = open_system(double, path=postgres.admin_url(database))
    with psycopg.connect(postgres_url) as connection:
        with pytest.raises(ValueError, match="USAGE on schema 'perdure'"):
            system.start(double, 1, within=connection)
        for grant in ["USAGE ON SCHEMA perdure", "SELECT ON store", "INSERT ON inbox"]:
            postgres.admin(f"SET search_path = perdure; GRANT {grant} TO app", database=database)
        connection.commit()
        run = system.start(double, 1, within=connection)
    assert run.result(timeout=DEADLINE) == 2
