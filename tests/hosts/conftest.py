import subprocess

import pytest

import perdure
from perdure._host import follower

HOST = """
    import sys
    from perdure import ActorSystem
    from tests.hosts import flows

    with ActorSystem(sys.argv[1], flows.ALL):
        print("open", flush=True)
        sys.stdin.read()
"""


@pytest.fixture
def open_host(hosts, directory):
    """Starts a process that keeps `directory` open, with the shared flows, until its input ends."""

    def open_host(source=HOST, *arguments):
        process = hosts.start(source, directory, *arguments, stdin=subprocess.PIPE)
        assert process.stdout.readline() == "open\n"
        return process

    return open_host


@pytest.fixture
def connect(directory, nothing_leaks):
    clients = []

    def connect(path=directory):
        clients.append(perdure.connect(path))
        return clients[-1]

    yield connect
    for client in clients:
        client.close()


@pytest.fixture
def impatient(monkeypatch):
    """Call it to shorten the time for which followers wait for a silent owner."""
    return lambda: monkeypatch.setattr(follower, "PATIENCE", 0.5)
