import pytest


@pytest.fixture
def runner(signals):
    """A purge runner that signals `called`, and returns once its account's name is signalled."""

    def runner(order):
        signals.set("called", order.account)
        signals.wait(order.account)

    return runner
