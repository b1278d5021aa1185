"""Real web servers on loopback."""

import os
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import psutil
import pytest

from tests.support import DEADLINE, ROOT, eventually, is_alive

WSGI_APP = """
import os
from perdure import ActorSystem
from tests.runtime.host import flows
from tests.support import Signals

system = ActorSystem("state", flows.ALL)

def application(environ, respond):
    run = system.start(flows.count, id=environ["PATH_INFO"])
    for word in ("one", "two"):
        run.send("word", word, id=word)
    respond("200 OK", [])
    return [" ".join([*run.result(), str(os.getpid())]).encode()]
"""


@pytest.fixture
def serve(hosts):
    """Starts a server on a socket made here, and ends it with all that it has started."""
    family = set()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"

        def serve(*command):
            command = [str(part).format(fd=listener.fileno()) for part in command]
            options = {"pass_fds": [listener.fileno()], "start_new_session": True, "stdout": None}
            family.add(server := hosts.launch(sys.executable, "-m", *command, **options))
            return server

        with httpx.Client(base_url=url, timeout=2 * DEADLINE, trust_env=False) as serve.http:
            yield serve
    for server in family:
        if any(is_alive(p.pid) and _group_of(p) == server.pid for p in psutil.process_iter()):
            os.killpg(server.pid, signal.SIGKILL)


def _group_of(process):
    try:
        return os.getpgid(process.pid)
    except ProcessLookupError:
        return None


def test_the_fastapi_example_approves_survives_a_kill_and_deletes_an_account(serve):
    command = "uvicorn", "--app-dir", ROOT / "examples", "--fd", "{fd}", "fastapi_orders:app"
    server, http = serve(*command), serve.http

    def state(path):
        return http.get(f"/accounts/{path}", params={"wait": 30}).json()

    for path, total in [("acme/orders/1", 5), ("other/orders/1", 5), ("acme/orders/2", 5_000)] * 2:
        assert http.put(f"/accounts/{path}", json={"total": total}).status_code == 202
    assert http.put("/accounts/acme/orders/1", json={"total": 6}).status_code == 409
    assert state("acme/orders/1") == {"status": "completed", "invoice": 1}
    assert state("acme/orders/2") == {"status": "waiting", "invoice": None}

    server.kill()
    server.wait()
    server = serve(*command)
    approval = http.post("/accounts/acme/orders/2/approval", json={"approved": True})
    assert approval.status_code == 204
    assert state("acme/orders/2") == {"status": "completed", "invoice": 2}

    assert http.delete("/accounts/acme").json() == {"orders_erased": 2}
    assert http.get("/accounts/acme/orders/1").status_code == 404
    for bad_id in ("9" * 200, "%00"):
        assert http.get(f"/accounts/acme/orders/{bad_id}").status_code == 422
    assert state("other/orders/1") == {"status": "completed", "invoice": 1}
    server.terminate()
    server.wait(DEADLINE)


@pytest.mark.parametrize("preload", [False, True], ids=["plain", "preload"])
def test_gunicorn_loses_nothing_when_the_owner_is_killed_under_load(
    serve, connect, directory, tmp_path, preload
):
    (tmp_path / "app.py").write_text(WSGI_APP)
    options = ["--workers", 4, "--bind", "fd://{fd}", "--no-control-socket"]
    master = serve("gunicorn", *options, *["--preload"] * preload, "app")
    done, servers, stop = [], set(), threading.Event()

    def load(name):
        number = 0
        while not stop.is_set():
            try:
                response = serve.http.get(f"/{name}-{number}")
            except httpx.TransportError:
                continue  # its process was killed, so the client repeats the request
            *words, pid = response.raise_for_status().text.split()
            assert words == ["one", "two"]
            servers.add(int(pid))
            done.append(number := number + 1)

    def more_gets_done():
        enough = len(done) + 20
        eventually(lambda: len(done) >= enough or any(each.done() for each in loads))

    with ThreadPoolExecutor() as pool:
        loads = [pool.submit(load, name) for name in "abcd"]
        try:
            eventually(lambda: len(servers) == 4, 2 * DEADLINE)
            client = connect(directory)
            owner = client.start("whose").result()
            assert owner == master.pid if preload else owner in servers
            os.kill(owner, signal.SIGKILL)
            if preload:  # gunicorn's workers leave once their master is dead
                serve("gunicorn", *options, "--preload", "app")
            assert client.start("whose").result(timeout=DEADLINE) != owner
            more_gets_done()
        finally:
            stop.set()
        for each in loads:
            each.result()
    results = [run.result(timeout=DEADLINE) for run in client.runs(workflow="count")]
    assert int(client.kv.get("count")) == len(results) == len(done) > 0
