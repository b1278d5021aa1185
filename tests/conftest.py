import signal
import threading

import psutil
import pytest

from perdure import ActorSystem
from tests.support import Hosts, Signals, eventually, is_alive

# A shell's background job ignores SIGINT, and the hosts that tests interrupt would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--on-postgres", action="store_true", help="keep the stores in PostgreSQL")


def pytest_collection_modifyitems(config, items):
    if config.option.on_postgres:
        from tests.postgres.directory_only import keep_those_for_postgres

        keep_those_for_postgres(config, items)


@pytest.fixture(autouse=True)
def nothing_leaks():
    """Fail a test that leaves a thread or a process behind."""

    def alive():
        children = psutil.Process().children(recursive=True)
        # AnyIO has one pool for the process, whose threads idle for ten seconds before they end.
        threads = [each for each in threading.enumerate() if not each.name.startswith("AnyIO")]
        return {*threads, *(child for child in children if is_alive(child.pid))}

    before = alive()
    yield
    try:
        eventually(lambda: alive() <= before, timeout=10)
    except AssertionError:
        pytest.fail(f"the test leaked {alive() - before}")


@pytest.fixture
def directory(request, tmp_path):
    """Where the test's store is. With --on-postgres, that is the URL of a new database."""
    if request.config.option.on_postgres:
        return request.getfixturevalue("postgres_url")
    return tmp_path / "state"


@pytest.fixture
def open_system(directory, nothing_leaks):
    """Opens `directory`, or another `path`. Whatever is still open is closed after the test."""
    systems = []

    def open_system(*workflows, path=directory, **options):
        systems.append(ActorSystem(path, workflows, **options))
        return systems[-1]

    yield open_system
    for system in reversed(systems):
        system.close(0)


@pytest.fixture
def system(open_system):
    return open_system()


@pytest.fixture
def signals(tmp_path):
    return Signals(tmp_path / "signals")


@pytest.fixture
def hosts(tmp_path, nothing_leaks):
    hosts = Hosts(tmp_path)
    yield hosts
    hosts.end_all()


@pytest.fixture(scope="session")
def postgres():
    """A real server, shared by the tests of this process. One that stops it must start it again."""
    from tests.postgres.servers import Postgres  # the short suites run without psycopg

    with Postgres() as server:
        yield server


@pytest.fixture
def postgres_url(postgres):
    """The URL of an empty database, owned by an unprivileged role."""
    url = postgres.create_database()
    yield url
    postgres.drop_database(url)
