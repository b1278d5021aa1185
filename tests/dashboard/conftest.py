import os
import shutil
import socket
import threading

import httpx
import pytest
import uvicorn
from playwright.sync_api import expect, sync_playwright
from starlette.applications import Starlette
from starlette.routing import Mount

import perdure
from tests.support import DEADLINE

PREFIX = "/ops/perdure"


@pytest.fixture
def mount(open_system):
    """Serves a dashboard under PREFIX in a host's app, and gives an HTTP client for it."""
    stops = []

    def mount(system, authorize=lambda request: True):
        host = Starlette(routes=[Mount(PREFIX, perdure.dashboard(system, authorize=authorize))])
        host.state.name = "the host"
        listener = socket.create_server(("127.0.0.1", 0))
        server = uvicorn.Server(uvicorn.Config(host, log_config=None, ws="none"))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        url = f"http://127.0.0.1:{listener.getsockname()[1]}{PREFIX}/"
        client = httpx.Client(base_url=url, timeout=DEADLINE, trust_env=False, verify=False)

        def stop():
            client.close()
            server.should_exit = server.force_exit = True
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


@pytest.fixture
def page(nothing_leaks):
    """A page in Chromium. A script's error or a breach of the security policy fails the test."""
    chromium = shutil.which("chromium")
    if chromium is None:
        reason = "the browser tests need 'chromium' on PATH; .ci/install-chromium installs it"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    expect.set_options(timeout=1000 * DEADLINE)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        page, faults = browser.new_page(reduced_motion="reduce"), []
        page.on("pageerror", lambda error: faults.append(error.message))
        page.on("console", lambda said: "Security Policy" in said.text and faults.append(said.text))
        yield page
        browser.close()
    assert not faults
