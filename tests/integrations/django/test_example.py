"""examples/django_shop, under gunicorn and through kills."""

import contextlib
import os
import signal
import socket
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.support import DEADLINE, ROOT, eventually

EXAMPLE = ROOT / "examples" / "django_shop"


class Shop:
    """The example's processes. The listener outlives them, so a request waits for a restart."""

    def __init__(self, hosts, folder, url, listener):
        self._hosts, self._folder, self._url, self._listener = hosts, folder, url, listener
        self._environment = os.environ | {"SHOP_DATA": str(folder), "SHOP_DATABASE": url or ""}
        self.address = f"http://127.0.0.1:{listener.getsockname()[1]}"

    def _launch(self, *words, **options):
        options |= {"cwd": EXAMPLE, "env": self._environment}
        return self._hosts.launch(sys.executable, *words, **options)

    def manage(self, *words):
        return self._launch("manage.py", *words)

    def serve(self):
        server = self.manage("perdure", "serve")
        assert server.stdout.readline() == "serving the project\n"
        return server

    @contextlib.contextmanager
    def gunicorn(self):
        """The master and its workers all end by SIGKILL."""
        fd = self._listener.fileno()
        words = "-m", "gunicorn", "shop.wsgi", "--workers", 2, "--bind", f"fd://{fd}"
        master = self._launch(*words, "--no-control-socket", pass_fds=[fd], start_new_session=True)
        try:
            yield
        finally:
            os.killpg(master.pid, signal.SIGKILL)
            master.wait()

    def request(self, method, path, **form):
        url = self.address + path
        return httpx.request(
            method, url, data=form, timeout=2 * DEADLINE, trust_env=False, verify=False
        )

    def order(self, total):
        return self.request("POST", "/orders", email="ada@example.com", total=total).json()["order"]

    def count(self, rows):
        if self._url:
            import psycopg

            database = psycopg.connect(self._url)
        else:
            database = sqlite3.connect(self._folder / "shop.sqlite3", timeout=DEADLINE)
        with contextlib.closing(database):
            return database.execute(f"select count(*) from {rows}").fetchone()[0]


@pytest.fixture
def shop(request, place, hosts, tmp_path):
    url = request.getfixturevalue("postgres_url") if "postgres" in place else None
    with socket.create_server(("127.0.0.1", 0)) as listener:
        shop = Shop(hosts, tmp_path, url, listener)
        assert shop.manage("migrate").wait() == 0
        yield shop


@pytest.mark.timeout(300)
def test_every_committed_order_is_fulfilled_once_though_every_process_is_killed(shop):
    accepted = []

    def buy(enough):
        while not enough():
            with contextlib.suppress(httpx.TransportError):
                accepted.append(shop.order(42))

    is_over = False
    with ThreadPoolExecutor(3) as buyers:
        try:
            server = shop.serve()
            with shop.gunicorn():
                large = shop.order(5000)
                buying = [buyers.submit(buy, lambda: is_over) for _ in range(3)]
                eventually(lambda: shop.count("shop_order where confirmed") >= 5, 2 * DEADLINE)
                server.kill()
            before = len(accepted)
            with shop.gunicorn():  # with nothing to run the tasks
                eventually(lambda: len(accepted) >= before + 10, 2 * DEADLINE)
        finally:
            is_over = True
        server = shop.serve()
        with shop.gunicorn():
            for each in buying:
                each.result()
            assert shop.request("GET", f"/orders/{large}").json()["invoice"] is None
            assert shop.request("POST", f"/orders/{large}/approval").status_code == 202
            eventually(lambda: shop.request("GET", f"/orders/{large}").json()["invoice"], 90)
    eventually(lambda: shop.count("shop_order where not (confirmed and acknowledged)") == 0, 90)
    eventually(lambda: shop.count("perdure_outbox") == 0)
    orders = shop.count("shop_order")
    assert shop.count("shop_invoice") == orders > len(accepted)
    assert shop.manage("perdure", "count").communicate()[0] == f"{2 * orders}\n"
    server.terminate()
    assert server.wait(DEADLINE) == 0
