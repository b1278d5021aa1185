from functools import partial

import pytest

from perdure.actors.core.clock import SystemClock
from tests.end_to_end.durable.support import CrashingHost, WallClock, as_async, as_plain


@pytest.fixture(params=[as_plain, as_async], ids=["plain", "async"])
def form(request):
    return request.param


@pytest.fixture
def clock(monkeypatch):
    """A system notices that this clock has moved at its next call."""
    clock = WallClock()
    monkeypatch.setattr(SystemClock, "now", staticmethod(clock.now))
    return clock


@pytest.fixture
def crashing_host(hosts, directory, signals):
    return partial(CrashingHost, hosts, directory, signals)
