"""Runs the shop as three replicas, kills the owner under load, and checks every order.

python examples/replicated_shop/failover.py postgresql://app@localhost/shop

Give it a database that it may fill: it adds the tables `orders` and `payments`, and a store.
"""

import argparse
import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from typing import Any

import httpx
import psycopg

REPLICAS, CUSTOMERS = 3, 8
PATIENCE = 120.0


@contextlib.contextmanager
def replica(url: str, listener: socket.socket) -> Iterator[subprocess.Popen[bytes]]:
    """All of them accept from one socket, which stands for a load balancer."""
    command = [sys.executable, "-m", "uvicorn", "shop:app", "--fd", str(listener.fileno())]
    command += ["--app-dir", str(Path(__file__).parent), "--log-level", "warning"]
    environment = os.environ | {"DATABASE_URL": url}
    with subprocess.Popen(command, env=environment, pass_fds=[listener.fileno()]) as process:
        try:
            yield process
        finally:
            process.terminate()


def request(http: httpx.Client, method: str, path: str, **options: Any) -> httpx.Response:
    """A request that a dying replica drops is sent again, as a careful client would."""
    deadline = time.monotonic() + PATIENCE
    while time.monotonic() < deadline:
        with contextlib.suppress(httpx.TransportError):
            if (response := http.request(method, path, **options)).status_code != 503:
                return response.raise_for_status()
        time.sleep(0.1)
    raise TimeoutError(f"{method} {path} got no answer")


def buy(http: httpx.Client, number: int) -> str:
    request(http, "PUT", f"/orders/{number}", json={"total": 1 + number % 100})
    status: str = request(http, "GET", f"/orders/{number}?wait=60").json()["status"]
    return status


def query(url: str, statement: str, *arguments: object) -> tuple[Any, ...]:
    with psycopg.connect(url) as database:
        return database.execute(statement, arguments).fetchall()[0]


def find_owner(url: str) -> int:
    """The id of its process, from a replica's name, which is `host:process:random`."""
    return int(query(url, "SELECT holder FROM perdure.store")[0].split(":")[-2])


def main(url: str, orders: int) -> None:
    first = int(time.time()) * 10**6  # so that it can run again on the same database
    numbers = range(first, first + orders)
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        started = [stack.enter_context(replica(url, listener)) for _ in range(REPLICAS)]
        replicas = {process.pid: process for process in started}
        print(f"{REPLICAS} replicas serve {address}; {CUSTOMERS} customers place {orders} orders")

        http = stack.enter_context(httpx.Client(base_url=address, timeout=90, trust_env=False))
        customers = ThreadPoolExecutor(CUSTOMERS)
        stack.callback(partial(customers.shutdown, wait=False, cancel_futures=True))
        completed = 0
        purchases = [customers.submit(buy, http, number) for number in numbers]
        for done, purchase in enumerate(as_completed(purchases), 1):
            completed += purchase.result() == "completed"
            if done == orders // 3:
                replicas[owner := find_owner(url)].kill()
                print(f"after {done} orders, the owner is killed: process {owner}")
        print(f"process {find_owner(url)} has taken over")

    [sound] = query(
        url,
        """SELECT count(*) FROM orders WHERE id = ANY (%s) AND parcel IS NOT NULL
        AND ARRAY[total] = ARRAY(SELECT amount FROM payments WHERE order_id = id)""",
        [f"order-{number}" for number in numbers],
    )
    print(f"{completed} of {orders} orders completed; {sound} were shipped, and paid exactly once")
    sys.exit(0 if completed == sound == orders else 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("url", nargs="?", default=os.environ.get("DATABASE_URL"))
    parser.add_argument("--orders", type=int, default=300, help="default: 300")
    arguments = parser.parse_args()
    if arguments.url is None or arguments.orders < 3 * CUSTOMERS:
        parser.error(f"give a PostgreSQL URL, and at least {3 * CUSTOMERS} orders")
    main(arguments.url, arguments.orders)
