import pytest

from tests.end_to_end.durable.conftest import clock, crashing_host

__all__ = ["clock", "crashing_host"]


def shrink(monkeypatch, loaded=2, per_load=3):
    monkeypatch.setattr("perdure.actors.dispatch.tracker.MOST_LOADED", loaded)
    monkeypatch.setattr("perdure.actors.dispatch.admission.LONG_LANE", 1)
    monkeypatch.setattr("perdure.actors.dispatch.admission.FEWEST_TO_SWEEP", 4)
    monkeypatch.setattr("perdure.actors.run.backlog.RUNS_PER_LOAD", per_load)


@pytest.fixture
def small(monkeypatch):
    """All but a few waiting runs go to the backlog."""
    shrink(monkeypatch)


@pytest.fixture(params=["in memory", "on disk", "on disk, loaded singly"])
def anywhere(request, monkeypatch):
    if request.param != "in memory":
        shrink(monkeypatch, 0, 1 if "singly" in request.param else 3)
