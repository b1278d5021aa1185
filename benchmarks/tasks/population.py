"""Perdure alone, with very many runs in its store: at rest, opening, and purging."""

import gc
import shutil
import time
from dataclasses import replace
from functools import partial
from statistics import median

from benchmarks import functions, usage
from benchmarks.tasks.strain import run_all, time_starts_during
from benchmarks.trial import Metrics, Trial, check, timed
from benchmarks.turns import watching_turns
from benchmarks.workflows import FIXED
from perdure import ActorSystem

ACCOUNT = "crowd"
BATCH = 1000
OPENINGS = 9
LONGEST_IDLE_WATCH = 5.0
STATUS_AT_REST = {"single": "completed", "waiting": "waiting", "function": "waiting"}
SHAPES = FIXED | {"function": functions.waiting_function}


def populate(system: ActorSystem, shape: str, numbers: range) -> None:
    """Bring runs to rest a batch at a time, as a live system gathers them, keeping no handles."""
    for offset in range(0, len(numbers), BATCH):
        inputs = list(numbers[offset : offset + BATCH])
        ids = [f"run-{number}" for number in inputs]
        system.start_many(SHAPES[shape], inputs, ids=ids, account=ACCOUNT)[-1].wait()
    for straggler in system.runs(status="running"):
        straggler.wait()


def check_at_rest(system: ActorSystem, shape: str, count: int) -> None:
    status = STATUS_AT_REST[shape]
    check(sum(1 for _ in system.runs(status=status)), count, f"the number of {status} runs")


def fill(shape: str, trial: Trial) -> None:
    with ActorSystem(trial.directory / "store") as system:
        populate(system, shape, range(trial.size))
        check_at_rest(system, shape, trial.size)
    (trial.directory / "filled").touch()


fill_single = partial(fill, "single")
fill_waiting = partial(fill, "waiting")


def filled(shape: str, trial: Trial) -> Trial:
    """A closed store of `trial.size` runs, built once and shared by the trials that need it."""
    shared = replace(trial, directory=trial.directory.parent / f"{shape}-{trial.size}")
    if not (shared.directory / "filled").exists():
        shared.directory.mkdir(exist_ok=True)
        shared.elsewhere(f"population.fill_{shape}")
    return shared


def waiting(trial: Trial, shape: str = "waiting") -> Metrics:
    with ActorSystem(trial.directory / "store") as system:
        warm_up = range(-min(BATCH, trial.size), 0)  # starts the workers
        populate(system, shape, warm_up)
        gc.collect()
        before = usage.of_host_and_workers()
        seconds, _ = timed(lambda: populate(system, shape, range(trial.size)))
        system.flush()
        gc.collect()
        after = usage.of_host_and_workers()
        idle, _ = timed(lambda: time.sleep(min(seconds, LONGEST_IDLE_WATCH)))
        idle_cpu = usage.of_host_and_workers().cpu - after.cpu

        check_at_rest(system, shape, len(warm_up) + trial.size)
        for number in range(0, trial.size, max(trial.size // 100, 1)):
            run = system.run(f"run-{number}")
            run.send("go", 1)
            check(run.result(), number + 1)
    return {
        "bytes": (after.heap - before.heap) / trial.size,
        "threads": after.threads - before.threads,
        "all threads": after.all_threads,
        "cpu": 100 * idle_cpu / idle,
    }


waiting_functions = partial(waiting, shape="function")


def opening(shape: str, trial: Trial) -> Metrics:
    """Opening and a first read, so that work put off until after `ActorSystem` returns counts."""
    store = filled(shape, trial).directory / "store"
    times = []
    for _ in range(OPENINGS):
        began = time.perf_counter()
        with ActorSystem(store, [FIXED[shape]]) as system:
            check(system.kv.get("absent"), None)
            times.append(time.perf_counter() - began)
            if trial.size:
                check(system.run(f"run-{trial.size - 1}").status, STATUS_AT_REST[shape])
    return {"ms": 1000 * median(times)}


open_finished = partial(opening, "single")
open_waiting = partial(opening, "waiting")


def reopen(trial: Trial) -> None:
    ActorSystem(trial.directory / "store").close()


def purge(trial: Trial) -> Metrics:
    shutil.copytree(filled("single", trial).directory / "store", trial.directory / "store")
    # A copy is verified when first opened, and the memory freed by that would hide the purge's.
    trial.elsewhere("population.reopen")
    with watching_turns() as turns, ActorSystem(trial.directory / "store") as system:
        check(run_all(system, "single", [0]), [1])
        check(system.run(f"run-{trial.size - 1}").result(), trial.size)
        heaps = [usage.of_process().heap]
        seconds: list[float] = []

        def erase() -> None:
            seconds.append(timed(lambda: system.purge(ACCOUNT).result())[0])

        turns.take_longest()
        metrics = time_starts_during(erase, system, lambda: heaps.append(usage.of_process().heap))
        metrics["turn"] = turns.take_longest()
        check(list(system.runs(account=ACCOUNT)), [], "what is left of the account")
        check(len(list(system.runs(account="bystander"))), metrics["calls"], "the other's runs")
    return {**metrics, "s": seconds[0], "mib": (max(heaps) - heaps[0]) / 2**20}
