import pytest

from tests.ray.cluster import Cluster
from tests.runtime.executors.contract import Contract


@pytest.mark.usefixtures("cluster")
class TestRay(Contract):
    source = f"import perdure; executor = perdure.RayExecutor({Cluster.address!r}, workers=2)"
