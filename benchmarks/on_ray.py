"""Steps a second on `RayExecutor`, beside bare Ray tasks on the same cluster: `make bench-ray`.

Each side has four workers, two on each node, which stay warm. The sides take turns, and a ratio is
taken within each round, since the machine's speed drifts.
"""

import argparse
import contextlib
import logging
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import NamedTuple

from perdure import ActorSystem, RayExecutor, Workflow
from tests.ray.cluster import Cluster

WORKERS = 4
TARGET = 0.7

Side = Callable[[float, range], list[int]]


class Load(NamedTuple):
    title: str
    seconds: float  # that each step sleeps
    count: int
    at_once: int


LOADS = [
    Load("No-op, 1,000 at once", 0.0, 1_000, 1_000),
    Load("Sleeps 2 ms, 300 at once", 0.002, 300, 300),
    Load("Sleeps 30 ms, 80 at once", 0.03, 80, 80),
    Load("No-op, one at a time", 0.0, 100, 1),
]


def work(seconds: float, number: int) -> int:
    if seconds:
        time.sleep(seconds)
    return number + 1


@contextlib.contextmanager
def on_bare_ray(address: str) -> Iterator[Side]:
    import ray

    ray.init(address, logging_level=logging.ERROR)
    task = ray.remote(max_retries=0)(work)
    try:
        yield lambda seconds, numbers: ray.get([task.remote(seconds, n) for n in numbers])
    finally:
        ray.shutdown()  # Ray ends a driver whose cluster goes first


def on_perdure(system: ActorSystem) -> Side:
    def workflow(seconds: float) -> Workflow[int, int]:
        steps = [lambda ctx: work(seconds, ctx.input)]
        return Workflow.sequence(f"sleeps {seconds}", steps, executor="ray")

    workflows = {load.seconds: workflow(load.seconds) for load in LOADS}

    def run(seconds: float, numbers: range) -> list[int]:
        return [run.result() for run in system.start_many(workflows[seconds], numbers)]

    while len(system.stats().workers) < WORKERS:
        run(max(workflows), range(50))
    return run


def rate(side: Side, load: Load) -> float:
    results: list[int] = []
    began = time.perf_counter()
    for first in range(0, load.count, load.at_once):
        results += side(load.seconds, range(first, first + load.at_once))
    seconds = time.perf_counter() - began
    if results != list(range(1, load.count + 1)):
        raise RuntimeError(f"wrong results in {load.title!r}")
    return load.count / seconds


def compare(ours: Side, bare: Side, load: Load, rounds: int) -> str:
    rates: dict[Side, list[float]] = {ours: [], bare: []}
    for round in range(rounds + 1):
        for side in (ours, bare) if round % 2 else (bare, ours):
            rates[side].append(rate(side, load))
    steps, tasks = rates[ours][1:], rates[bare][1:]  # the first round warms up
    ratios = [a / b for a, b in zip(steps, tasks, strict=True)]
    return (
        f"| {load.title} | {median(steps):,.0f} | {median(tasks):,.0f} "
        f"| {median(ratios):.0%} ({min(ratios):.0%} to {max(ratios):.0%}) |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    with contextlib.ExitStack() as stack:
        cluster = stack.enter_context(contextlib.closing(Cluster(nodes=2, cpus=2)))
        cluster.start()
        # Our workers hold the nodes' nominal GPUs, which leaves the CPUs to the bare tasks.
        executor = RayExecutor(cluster.address, workers=WORKERS, num_cpus=0, num_gpus=0.5)
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        system = stack.enter_context(ActorSystem(folder, executors={"ray": executor}))
        ours, bare = on_perdure(system), stack.enter_context(on_bare_ray(cluster.address))
        print(f"{os.cpu_count()} cores; medians of {rounds} rounds; the target is {TARGET:.0%}\n")
        print("| Load | Perdure, steps/s | Bare Ray, tasks/s | Ratio (range) |\n|---|--:|--:|--:|")
        for load in LOADS:
            print(compare(ours, bare, load, rounds), flush=True)


if __name__ == "__main__":
    main()
