import pytest

from perdure.testing import SimulatedSystem
from tests.end_to_end.durable.conftest import crashing_host

__all__ = ["crashing_host"]


@pytest.fixture
def simulated():
    with SimulatedSystem() as system:
        yield system
