import pytest

from tests.executors.contract import Contract
from tests.ray.cluster import Cluster


@pytest.mark.usefixtures("cluster")
class TestRay(Contract):
    source = f"import perdure; executor = perdure.RayExecutor({Cluster.address!r}, workers=2)"
