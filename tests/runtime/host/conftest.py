import os
import signal
import subprocess

import pytest

import perdure
from perdure._host import follower

HOST = """
    import sys
    from perdure import ActorSystem
    from tests.runtime.host import flows

    with ActorSystem(sys.argv[1], flows.ALL):
        print("open", flush=True)
        sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def no_head_start(monkeypatch):
    """Connections then race the systems for a vacant directory, which is quicker and harder."""
    monkeypatch.setattr(follower, "PASSIVE_CLAIM_DELAY", 0.02)


@pytest.fixture
def open_hosts(hosts, directory):
    """Starts processes that keep `directory` open, with the shared flows, until input ends."""

    def open_hosts(count, source=HOST):
        processes = [hosts.start(source, directory, stdin=subprocess.PIPE) for _ in range(count)]
        assert [process.stdout.readline() for process in processes] == ["open\n"] * count
        return processes

    return open_hosts


@pytest.fixture
def open_host(open_hosts):
    return lambda source=HOST: open_hosts(1, source)[0]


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

    def impatient(patience=0.05):
        monkeypatch.setattr(follower, "SILENCE_TIMEOUT", patience)
        monkeypatch.setattr(follower, "TICK", 0.01)  # all that a stall of this process counts for

    return impatient


@pytest.fixture
def freeze():
    def freeze(process):
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)

    return freeze
