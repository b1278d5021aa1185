"""`connect`, when no system owns the directory."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import perdure
from perdure._host import follower
from tests.runtime.host import flows
from tests.support import eventually


def test_a_start_with_no_owner_survives_a_kill_and_runs_at_the_next_open(open_host, open_system):
    starter = open_host("""
        import sys
        import perdure
        from tests.runtime.host import flows

        perdure.connect(sys.argv[1]).start(flows.double, 21, id="early")
        print("open", flush=True)
        sys.stdin.read()
    """)
    assert psutil.Process(starter.pid).children() == []
    starter.kill()
    assert open_system(flows.double).run("early").result() == 42


def test_a_connection_gives_way_to_a_system_and_its_waits_go_on(connect, open_system):
    clients = [connect() for _ in range(3)]
    run = clients[0].start(flows.double, 2)
    with ThreadPoolExecutor() as pool:
        waits = [pool.submit(client.run(run.id).result, timeout=30) for client in clients]
        open_system(flows.double)
        assert [wait.result() for wait in waits] == [4, 4, 4]


def test_a_connection_outlives_the_owner_but_never_runs_a_step(connect, open_system):
    system, client = open_system(flows.double), connect()
    system.close()
    run = client.start("double", 5)
    with pytest.raises(TimeoutError):
        run.result(timeout=0.1)
    assert client.stats().workers == []
    open_system(flows.double)
    assert run.result() == 10


def test_connections_take_turns_with_no_owner(directory):
    def visit(number):
        with perdure.connect(directory) as client:
            client.start(flows.double, number, id=str(number))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(visit, range(12)))
    with perdure.connect(directory) as client:
        assert sorted(int(run.id) for run in client.runs()) == list(range(12))


def test_an_idle_connection_lets_go_of_the_store(connect, directory, monkeypatch):
    monkeypatch.setattr(follower, "PASSIVE_IDLE_TIMEOUT", 0.0)
    monkeypatch.setattr(follower, "TICK", 0.01)
    run = connect().start(flows.double, 1)
    eventually(lambda: not (directory / "owner.sock").exists())
    assert run.info().workflow == "double"


def test_connecting_to_a_damaged_store_says_so(connect, directory):
    connect().close()
    (directory / "data.mdb").write_bytes(b"")
    with pytest.raises(perdure.CorruptStore, match="missing or empty"):
        connect()
