"""The dashboard of a store in PostgreSQL."""

import subprocess

import pytest

from perdure import PostgresStore, connect
from perdure._host.cluster import replica
from tests.postgres import flows
from tests.postgres.flows import collect, hold
from tests.runtime.ui import conftest
from tests.runtime.ui.support import read
from tests.support import DEADLINE, eventually

mount = conftest.mount


@pytest.fixture
def open_host(hosts, postgres_url):
    def open_host():
        host = hosts.start(flows.HOST, postgres_url, 3, stdin=subprocess.PIPE)
        assert host.stdout.readline() == "open\n"
        return host

    return open_host


@pytest.fixture
def client(postgres_url):
    with connect(postgres_url) as client:
        yield client


@pytest.fixture
def web(client, mount):
    return mount(client)


def roles(web):
    """By the id of each replica's process."""
    rows = read(web.get("system")).rows()
    return {int(row[0].split(":")[1]): row[1] for row in rows if len(row) == 3}


def test_the_replicas_and_the_owner_are_shown_through_a_takeover(open_host, client, web, signals):
    first, second = open_host(), open_host()
    eventually(lambda: roles(web) == {first.pid: "owner", second.pid: "follower"})
    first.kill()
    eventually(lambda: roles(web) == {second.pid: "owner"})

    client.start(hold.bind(signals, "began"), id="r")
    eventually(lambda: client.run("r").info().steps["hold"].status == "running")
    client.flush()
    second.kill()
    eventually(lambda: "No host is running" in read(web.get("system")).text)
    assert roles(web) == {}
    assert "hold is not running" in read(web.get("run?id=r")).text


def test_every_page_is_served_and_a_change_reaches_the_owner(open_host, client, web):
    open_host()
    run = client.start(collect, 1, id="r", account="acme", tags={"day": "mon"})
    run.wait(DEADLINE)
    assert "needs item" in read(web.get("?tag=day%3Dmon")).text
    assert web.post("api/send", json={"run": "r", "name": "item", "value": 7}).json() == {}
    assert run.result(timeout=DEADLINE) == [7]
    for path, shown in {
        "run?id=r": "[7]",
        "event?id=r&n=1": "started",
        "overview": "1 started",
        "account?name=acme": "1 run",
        "accounts": "No account is locked",
        "schedules": "No schedules",
    }.items():
        assert shown in read(web.get(path)).text
    assert "perdure_hosted 1" in web.get("metrics").text


def test_an_outage_of_the_database_is_shown_without_its_password_and_passes(
    postgres, postgres_url, mount, monkeypatch
):
    with connect(PostgresStore(postgres_url, lease=1)) as client:
        web = mount(client)
        read(web.get(""))
        with monkeypatch.context() as patch:
            patch.setattr(replica, "SILENCE_TIMEOUT", 0)
            postgres.stop()
            try:
                answer = eventually(lambda: (got := web.get("")).status_code != 200 and got)
            finally:
                postgres.start()
        assert read(answer, 503)["data-state"] == "Unavailable"
        assert postgres.password not in answer.text
        eventually(lambda: web.get("").status_code == 200)
