"""Workflows for the tests of replicas, and ways to look at a store."""

import os

import psycopg

from perdure import Retry, activity, current, workflow

HOST = """
    import sys
    from perdure import ActorSystem, PostgresStore
    from tests.postgres import flows

    with ActorSystem(PostgresStore(sys.argv[1], lease=float(sys.argv[2])), flows.ALL, workers=1):
        print("open", flush=True)
        sys.stdin.read()
"""


@workflow(executor="threads")
def double(number):
    return 2 * number


@workflow(executor="threads")
def collect(count):
    return [current().wait("item") for _ in range(count)]


@activity(retry=Retry(attempts=1, crashes=1))
def hold(signals, name):
    """Says which host it runs under, and waits to be let go."""
    signals.set(name, os.getppid())
    signals.wait("go", timeout=100)
    return os.getppid()


def name_of_step(ctx):
    return ctx.step


ALL = [double, collect, hold]


def query(url, statement, *parameters):
    with psycopg.connect(url, autocommit=True) as connection:
        cursor = connection.execute(statement, parameters or None)
        return cursor.fetchall() if cursor.description else None
