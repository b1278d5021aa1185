import pytest

import perdure
from perdure.testing import SimulatedSystem
from tests.end_to_end.durable.conftest import clock, form
from tests.end_to_end.finding.tools import WORKFLOWS

__all__ = ["clock", "form"]


@pytest.fixture
def simulated():
    with SimulatedSystem() as system:
        yield system


@pytest.fixture(params=["owner", "connect", "simulated"])
def client(request, open_system, directory):
    """Each way to reach an engine that runs the workflows in `tools`."""
    if request.param == "simulated":
        opened = SimulatedSystem(WORKFLOWS)
    else:
        opened = open_system(*WORKFLOWS)
        opened = perdure.connect(directory) if request.param == "connect" else opened
    with opened:
        yield opened
