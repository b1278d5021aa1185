import asyncio
import socket
import threading

import httpx
import pytest
import uvicorn
from starlette.applications import Starlette
from starlette.routing import Mount

import perdure
from tests.support import DEADLINE

PREFIX = "/ops/perdure"


class Server(uvicorn.Server):
    """Stops at once. Uvicorn's own polls and pauses would take longer than most tests."""

    def __init__(self, app):
        super().__init__(uvicorn.Config(app, log_config=None, ws="none", lifespan="off"))
        self.stopping = threading.Event()

    async def main_loop(self):
        await asyncio.to_thread(self.stopping.wait)

    async def shutdown(self, sockets):
        self.servers[0].close()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
        for connection in list(self.server_state.connections):
            connection.transport.abort()


@pytest.fixture
def mount(open_system):
    """Serves a dashboard under PREFIX in a host's app, and gives an HTTP client for it."""
    stops = []

    def mount(system, authorize=lambda request: True, **options):
        dashboard = perdure.dashboard(system, authorize=authorize, **options)
        host = Starlette(routes=[Mount(PREFIX, dashboard)])
        host.state.name = "the host"
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        server = Server(host)
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}{PREFIX}/"
        client = httpx.Client(base_url=url, timeout=DEADLINE, trust_env=False, verify=False)

        def stop():
            client.close()
            server.stopping.set()
            thread.join()

        client.stop_server = stop
        stops.append(stop)
        return client

    yield mount
    for stop in stops:
        stop()


@pytest.fixture
def web(mount, system):
    return mount(system)
