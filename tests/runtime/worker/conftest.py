import pytest

from perdure import Workflow
from tests.support import DEADLINE


@pytest.fixture
def neighbour(signals):
    """Starts a step that is running until `finish()`, which checks that nothing disturbed it."""

    def start(system):
        def stand_by(ctx):
            signals.set("neighbour began")
            signals.wait("neighbour may end")

        run = system.start(Workflow.sequence("neighbour", [stand_by]))
        signals.wait("neighbour began")

        def finish():
            signals.set("neighbour may end")
            run.result(timeout=DEADLINE)
            assert signals.count("neighbour began") == 1

        return finish

    return start
