import pytest


@pytest.fixture(autouse=True)
def desk_signals(signals, monkeypatch):
    monkeypatch.setenv("DESK_SIGNALS", str(signals.folder))
