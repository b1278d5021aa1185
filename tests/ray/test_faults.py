"""Real faults in a real cluster. Every run must complete, and every effect land once."""

import os
import time
import uuid

import pytest

from perdure import RayExecutor, Retry, Workflow
from tests.runtime.executors.support import PATIENCE, flow, hang, is_present, result, step_of
from tests.support import Signals, eventually

RUNS = 60
UNDER_WAY = 10  # after this many executions, steps are held in flight for the fault
PROMPTLY = Retry(delay=0)


@pytest.fixture
def cluster(cluster):
    cluster.start()  # whatever the last test has ended
    return cluster


def pay(ctx):
    """Each execution writes a key of its own, so one that landed twice would show."""
    signals, node = Signals(ctx.input), os.environ["NODE"]
    signals.set("began", node)
    if signals.count("began") > UNDER_WAY and not signals.count("go on"):
        signals.set("held", node)
        signals.wait("go on", timeout=3 * PATIENCE)
    receipt = f"{ctx.run_id}/{ctx.step}/{uuid.uuid4()}"
    ctx.effects.put(receipt, node)
    time.sleep(0.05)
    return receipt


def payments():
    workflow = Workflow("payments")
    for name, after in ("deposit", []), ("balance", ["deposit"]):
        workflow.step(pay, name=name, after=after, executor="tested", retry=PROMPTLY)
    return workflow


def assert_each_landed_once(system, runs):
    for run in runs:
        result(run)
    receipts = [run.result(step) for run in runs for step in run.info().steps]
    assert [key.decode() for key, _ in system.kv.scan()] == sorted(receipts)


def losses_of(run):
    return [event.details["reason"] for event in run.history() if event.kind == "step_lost"]


def test_a_node_is_killed_under_load(cluster, open_system, signals):
    executor = RayExecutor(cluster.address, silence_timeout=15)
    system = open_system(executors={"tested": executor})
    runs = system.start_many(payments(), [signals.folder] * RUNS)
    held = signals.wait("held", 4, PATIENCE)

    def running():
        return sum(step.status == "running" for run in runs for step in run.info().steps.values())

    eventually(lambda: running() == 4)
    cluster.remove(cluster.node(held[0]))
    signals.set("go on")

    assert_each_landed_once(system, runs)
    losses = [reason for run in runs for reason in losses_of(run)]
    assert sum(f"its worker {held[0]} pid" in reason for reason in losses) == 2


def test_a_node_is_frozen_past_a_lease_and_thawed(cluster, open_system, signals):
    def pay_slowly(ctx):
        node = os.environ["NODE"]
        signals.set("began", node)
        while signals.count("began") == 1:  # so the frozen one ends the moment that it thaws
            ctx.progress()
            time.sleep(0.05)
        ctx.effects.put(node, "paid")
        signals.set("ended")
        return node

    def meet(ctx):
        signals.set("met")
        signals.wait("met", 2, PATIENCE)
        return os.environ["NODE"]

    system = open_system(executors={"tested": RayExecutor(cluster.address, num_gpus=1)})
    both = system.start_many(flow(meet), range(2))
    nodes = {result(run) for run in both}  # each has a worker now
    run = system.start(flow(pay_slowly, lease=4, retry=PROMPTLY))
    [frozen] = signals.wait("began", timeout=PATIENCE)
    eventually(lambda: step_of(run).status == "running")
    cluster.node(frozen).freeze()
    try:
        [other] = nodes - {frozen}
        assert result(run) == other
        cluster.node(frozen).thaw("perdure._worker")  # first, so that nothing can stop it
        signals.wait("ended", 2, PATIENCE)
    finally:
        cluster.node(frozen).thaw()

    (signals.folder / "met").unlink()
    assert {result(run) for run in system.start_many(flow(meet), range(2))} == nodes
    assert list(system.kv.scan()) == [(other.encode(), b"paid")]
    assert losses_of(run) == ["its lease of 4 s ran out"]


def test_the_host_is_killed_under_load(cluster, open_system, hosts, directory, signals):
    script = """
        import sys
        from perdure import ActorSystem, RayExecutor
        from tests.ray.test_faults import RUNS, payments

        directory, address, folder = sys.argv[1:]
        system = ActorSystem(directory, executors={"tested": RayExecutor(address)})
        for run in system.start_many(payments(), [folder] * RUNS):
            run.result()
    """
    host = hosts.start(script, directory, cluster.address, signals.folder)
    signals.wait("held", 4, PATIENCE)
    host.kill()
    host.wait()

    # The dead host's actors held every CPU, so a new step can begin only if they are gone.
    system = open_system(payments(), executors={"tested": RayExecutor(cluster.address)})
    signals.wait("held", 5, PATIENCE)
    signals.set("go on")
    runs = list(system.runs())
    assert len(runs) == RUNS
    assert_each_landed_once(system, runs)


def test_a_node_that_is_cut_off_loses_its_step_and_ends_it(cluster, open_system, signals):
    def stay_once(ctx):
        node = os.environ["NODE"]
        signals.set("began", node)
        if signals.count("began") == 1:
            hang(signals)
        return node

    executor = RayExecutor(cluster.address, num_gpus=1, silence_timeout=8)
    run = open_system(executors={"tested": executor}).start(flow(stay_once, retry=PROMPTLY))
    signals.wait("present", timeout=PATIENCE)
    eventually(lambda: step_of(run).status == "running")
    node = cluster.node(signals.values("began")[0])
    node.cut_off()
    try:
        assert result(run) != node.address
        assert "it was silent for 8 s" in losses_of(run)[0]
        eventually(lambda: not is_present(signals))
    finally:
        cluster.remove(node)


def test_a_cluster_that_goes_away_delays_its_steps_until_it_is_back(cluster, open_system):
    def where(ctx):
        return os.environ.get("NODE", "host")

    system = open_system(executors={"tested": RayExecutor(cluster.address, silence_timeout=8)})
    workflow = flow(where, retry=Retry(attempts=1, crashes=1))
    assert result(system.start(workflow)) != "host"
    cluster.stop()

    delayed = system.start(workflow)
    reason = f"no answer yet from Ray at {cluster.address}"
    eventually(lambda: reason in (step_of(delayed).reason or ""), PATIENCE)
    assert result(system.start(Workflow.sequence("local", [where]))) == "host"

    cluster.start()
    assert delayed.result(timeout=2 * PATIENCE) in [node.address for node in cluster.nodes]
    assert (step_of(delayed).attempt, step_of(delayed).losses) == (1, 0)
