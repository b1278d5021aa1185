"""Perdure alone: steps that compute or sleep, a slow disk, and calls behind a backlog."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any
from unittest import mock

from benchmarks.tasks.throughput import bulk
from benchmarks.trial import Metrics, Trial, check, timed
from benchmarks.workflows import FIXED
from perdure import ActorSystem
from perdure.storage.backends.lmdb.backend import DirectoryBackend

ADDITIONS_PER_STEP = 1_500_000  # about 50 ms
SLEEP = 1.0
COMMIT_DELAY = 0.005
PAUSE_BETWEEN_CALLS = 0.001


def run_all(system: ActorSystem, shape: str, inputs: list[Any]) -> list[Any]:
    return [run.result() for run in system.start_many(FIXED[shape], inputs)]


def cpu_bound(workers: int, trial: Trial) -> Metrics:
    with ActorSystem(trial.directory / "store", workers=workers) as system:
        for count in (4, trial.size):  # the first pass starts the workers
            inputs = [ADDITIONS_PER_STEP] * count
            seconds, results = timed(partial(run_all, system, "burning", inputs))
            check(results, [ADDITIONS_PER_STEP * (ADDITIONS_PER_STEP - 1) // 2] * count)
    return {"rate": trial.size / seconds}


one_worker = partial(cpu_bound, 1)
two_workers = partial(cpu_bound, 2)


def async_sleeps(trial: Trial) -> Metrics:
    with ActorSystem(trial.directory / "store") as system:
        for inputs in ([0.0], [SLEEP] * trial.size):  # the first pass starts a worker
            seconds, results = timed(partial(run_all, system, "sleeping", inputs))
            check(results, inputs)
    return {"s": seconds}


def slow_disk(trial: Trial) -> Metrics:
    commit = DirectoryBackend.commit
    commits = 0

    def slow_commit(*arguments: Any) -> None:
        nonlocal commits
        commits += 1
        commit(*arguments)
        time.sleep(COMMIT_DELAY)

    with mock.patch.object(DirectoryBackend, "commit", slow_commit):
        metrics = bulk(trial)
    check(commits > 0, True, "that commits were slowed")
    return metrics


def backlog(trial: Trial) -> Metrics:
    with ActorSystem(trial.directory / "store") as system:
        check(run_all(system, "single", [0]), [1])
        runs = system.start_many(FIXED["triple"], list(range(trial.size)))
        metrics = time_starts_during(runs[-1].result, system)
        check([run.result() for run in runs], [value + 3 for value in range(trial.size)])
    return metrics


def time_starts_during(
    work: Callable[[], object], system: ActorSystem, between: Callable[[], object] = lambda: None
) -> Metrics:
    """How long a bystander's calls to `start` take for as long as `work` lasts, in ms."""
    calls = []
    with ThreadPoolExecutor(1) as thread:
        working = thread.submit(work)
        while not (calls and working.done()):
            start = partial(system.start, FIXED["single"], len(calls), account="bystander")
            calls.append(timed(start))
            between()
            time.sleep(PAUSE_BETWEEN_CALLS)
        working.result()
    check([run.result() for _, run in calls], [value + 1 for value in range(len(calls))])
    waits = sorted(1000 * seconds for seconds, _ in calls)
    return {
        "median": waits[len(waits) // 2],
        "p99": waits[len(waits) * 99 // 100],
        "longest": waits[-1],
        "calls": len(waits),
    }
