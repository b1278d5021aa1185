"""Runs and graphs on a warm engine, timed by the same code whichever engine it is."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from statistics import median

from benchmarks.engines import Engine
from benchmarks.trial import Metrics, Trial, check, timed

FIRST_WARM_UP_BATCH = 30
WARM_UP_SECONDS = 0.5


@contextmanager
def warmed(trial: Trial, shape: str = "triple") -> Iterator[Engine]:
    """An engine with its workers started and its caches filled; the cold start is timed apart."""
    with trial.open() as engine:
        run_triples(engine, batch := FIRST_WARM_UP_BATCH, shape)
        deadline = time.monotonic() + WARM_UP_SECONDS
        while batch < trial.size and time.monotonic() < deadline:
            run_triples(engine, batch := 2 * batch, shape)
        yield engine


def run_triples(
    engine: Engine, count: int, shape: str = "triple", *, singly: bool = False
) -> float:
    """Steps per second, from the first start to the last result."""

    def work() -> list[int]:
        if singly:
            handles = [engine.start(shape, value) for value in range(count)]
        else:
            handles = engine.start_many(shape, range(count))
        return [engine.result(handle) for handle in handles]

    seconds, results = timed(work)
    check(results, [value + 3 for value in range(count)])
    return 3 * count / seconds


def bulk(trial: Trial, shape: str = "triple") -> Metrics:
    with warmed(trial, shape) as engine:
        return {"rate": run_triples(engine, trial.size, shape)}


bulk_functions = partial(bulk, shape="three_activities")


def singly(trial: Trial) -> Metrics:
    with warmed(trial) as engine:
        return {"rate": run_triples(engine, trial.size, singly=True)}


def latency(trial: Trial) -> Metrics:
    with warmed(trial) as engine:
        calls = [timed(partial(engine.call, "single", value)) for value in range(trial.size)]
    check([result for _, result in calls], [value + 1 for value in range(trial.size)])
    return {"ms": 1000 * median(seconds for seconds, _ in calls)}


def one_run(shape: str, trial: Trial, *, adds_up: bool = False) -> Metrics:
    """One run of `trial.size` steps, after one a tenth as large."""
    with warmed(trial) as engine:
        for size in (max(trial.size // 10, 1), trial.size):
            engine.define(shape, size)
            seconds, result = timed(partial(engine.call, shape, size))
            check(result, size * (size + 1) // 2 if adds_up else size)
    return {"rate": trial.size / seconds}


chain = partial(one_run, "chain")
once = partial(one_run, "once")
activities = partial(one_run, "activities")
loop = partial(one_run, "loop")
fan_out = partial(one_run, "fan_out", adds_up=True)
map_items = partial(one_run, "map", adds_up=True)


def large_values(trial: Trial) -> Metrics:
    values = [os.urandom(1_000_000) for _ in range(trial.size)]
    with warmed(trial) as engine:
        seconds, results = timed(
            lambda: [engine.result(handle) for handle in engine.start_many("relay", values)]
        )
    check(results, [value[::-1] for value in values])
    return {"rate": 3 * trial.size / seconds}


def busy_host(trial: Trial) -> Metrics:
    """Bulk runs, while a thread of the host takes the GIL whenever it can."""
    done = threading.Event()

    def spin() -> None:
        while not done.is_set():
            pass

    with warmed(trial) as engine:
        threading.Thread(target=spin).start()
        try:
            return {"rate": run_triples(engine, trial.size)}
        finally:
            done.set()
