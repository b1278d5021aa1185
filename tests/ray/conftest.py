import pytest

from tests.ray.cluster import Cluster, require_private_network
from tests.runtime.executors.support import leaks_forbidden


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.timeout(400))  # the first also waits for the cluster


@pytest.fixture(autouse=True, scope="session")
def private_network():
    require_private_network()


@pytest.fixture(scope="session")
def cluster(private_network):
    cluster = Cluster()
    try:
        cluster.start()
        yield cluster
    finally:
        cluster.close()


@pytest.fixture(autouse=True)
def nothing_leaks():
    with leaks_forbidden():
        yield
