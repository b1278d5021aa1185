import os

import psutil
import pytest

from perdure import RayExecutor, Retry
from tests.runtime.executors.support import (
    PATIENCE,
    RAY_EXAMPLE,
    flow,
    hang,
    is_present,
    result,
    step_of,
)
from tests.support import eventually


def test_the_example_in_the_docs_runs_with_a_gpu(cluster, hosts):
    environment = os.environ | {"RAY_ADDRESS": cluster.address}
    printed = hosts.run(RAY_EXAMPLE, env=environment).splitlines()
    assert "trained on GPU 0" in printed  # Ray may print notices of its own


def test_a_local_module_travels_in_the_runtime_env(cluster, open_system, tmp_path):
    package = tmp_path / "hidden" / "prices"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("TEA = 3")

    def price(ctx):
        import prices

        return prices.TEA, os.environ["SHOP"]

    environment = {"py_modules": [str(package)], "env_vars": {"SHOP": "north"}}
    executor = RayExecutor(cluster.address, runtime_env=environment)
    assert result(open_system(executors={"tested": executor}).start(flow(price))) == (3, "north")


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_gpus": 8}, "has yet to start a worker with num_cpus=1, num_gpus=8"),
        ({"num_gups": 1}, "num_gups"),
    ],
)
def test_a_worker_that_ray_will_not_start_delays_the_step_with_a_reason(
    cluster, open_system, options, reason
):
    system = open_system(executors={"tested": RayExecutor(cluster.address, **options)})
    run = system.start(flow(lambda ctx: None))
    eventually(lambda: reason in (step_of(run).reason or ""), PATIENCE)
    assert (step_of(run).status, step_of(run).losses) == ("pending", 0)


def test_a_step_can_use_ray_itself(cluster, open_system):
    def delegate(ctx):
        import ray

        return ray.get(ray.remote(lambda: 7).remote()), ray.get_runtime_context().gcs_address

    system = open_system(executors={"tested": RayExecutor(cluster.address)})
    assert result(system.start(flow(delegate))) == (7, cluster.address)


def test_a_driver_that_dies_takes_its_steps_along_and_is_replaced(cluster, open_system, signals):
    def stay_once(ctx):
        if not signals.count("present"):
            hang(signals)

    system = open_system(executors={"tested": RayExecutor(cluster.address)})
    run = system.start(flow(stay_once, retry=Retry(delay=0)))
    signals.wait("present", timeout=PATIENCE)
    eventually(lambda: step_of(run).status == "running")
    [driver] = [p for p in psutil.Process().children() if "ray.driver" in " ".join(p.cmdline())]
    driver.kill()
    result(run)
    eventually(lambda: not is_present(signals))
    [loss] = [event for event in run.history() if event.kind == "step_lost"]
    assert "Ray's driver has exited" in loss.details["reason"]
