"""The servers are what the other tests take them for."""

import psycopg
import pytest

from tests.support import eventually, is_alive


def value(url, query):
    with psycopg.connect(url) as connection:
        return connection.execute(query).fetchone()[0]


def test_the_role_is_unprivileged_and_needs_its_password(postgres, postgres_url):
    for url in postgres_url, postgres.pooled(postgres_url):
        assert not value(url, "SELECT rolsuper OR rolcreatedb FROM pg_roles WHERE rolname = user")
        with pytest.raises(psycopg.OperationalError, match="authentication failed"):
            psycopg.connect(url, password="wrong")


def test_a_role_can_be_given_only_a_schema(postgres):
    with psycopg.connect(postgres.create_database(schema="mine"), autocommit=True) as connection:
        connection.execute("CREATE TABLE mine.rows ()")
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            connection.execute("CREATE SCHEMA another")


def test_pgbouncer_shares_a_session_between_clients(postgres, postgres_url):
    url, query = postgres.pooled(postgres_url), "SELECT pg_backend_pid()"
    with psycopg.connect(url, autocommit=True) as first:
        assert first.execute(query).fetchone()[0] == value(url, query)


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_a_restart_drops_connections_and_keeps_commits(postgres, postgres_url, mode):
    with psycopg.connect(postgres_url, autocommit=True) as connection:
        connection.execute("CREATE TABLE kept AS SELECT 7")
        postgres.restart(mode)
        with pytest.raises(psycopg.OperationalError):
            connection.execute("SELECT 1")
    assert value(postgres_url, "TABLE kept") == 7


def test_the_server_ends_when_its_starter_is_killed(hosts):
    host = hosts.start("""
        import time
        from tests.postgres.servers import Postgres

        print(Postgres().pid, flush=True)
        time.sleep(600)
    """)
    pid = int(host.stdout.readline())
    assert is_alive(pid)
    host.kill()
    eventually(lambda: not is_alive(pid))
