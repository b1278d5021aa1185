"""Perdure alone, with a long backlog: another account's latency, memory, and reopening."""

import json
from functools import partial
from statistics import median

from benchmarks import usage
from benchmarks.trial import Metrics, Trial, check, timed
from benchmarks.workflows import FIXED, RATED
from perdure import ActorSystem, Workflow

BATCH = 1000
ACCOUNTS = 100  # that share a backlog
STEP = 0.01
SAMPLES = 21
WORKERS = 4
FOR_EVER = 86_400.0


def fairness(trial: Trial) -> Metrics:
    """One account's run of three steps, idle and behind `trial.size` steps of another."""

    def run_three_steps() -> float:
        return system.start(FIXED["three-naps"], STEP, account="small").result()

    def median_ms() -> float:
        samples = [timed(run_three_steps) for _ in range(SAMPLES)]
        check([result for _, result in samples], [STEP] * SAMPLES)
        return 1000 * median(seconds for seconds, _ in samples)

    system = ActorSystem(trial.directory / "store", workers=WORKERS)
    try:
        for run in system.start_many(FIXED["nap"], [STEP] * 50):  # starts the workers
            run.result()
        idle = median_ms()
        for offset in range(0, trial.size, BATCH):
            inputs = [STEP] * min(BATCH, trial.size - offset)
            system.start_many(FIXED["nap"], inputs, account="large")
        behind = median_ms()
        check(system.stats().steps_ready > 0, True, "that the backlog outlasted the samples")
    finally:
        system.close(0)
    return {"idle": idle, "behind": behind, "times": behind / idle}


def held_by(cause: str) -> Workflow:
    return RATED if cause == "rate" else FIXED["nap"]


def fill(cause: str, trial: Trial) -> None:
    system, peak = ActorSystem(trial.directory / "store", workers=WORKERS), 0
    try:
        for offset in range(0, trial.size, BATCH):
            inputs = [FOR_EVER] * min(BATCH, trial.size - offset)
            system.start_many(held_by(cause), inputs, account=str(offset // BATCH % ACCOUNTS))
            peak = max(peak, usage.of_process().heap)
    finally:
        system.close(0)
    (trial.directory / "filled.json").write_text(json.dumps({"mb": peak / 1e6}))


fill_behind_rate = partial(fill, "rate")
fill_behind_workers = partial(fill, "workers")


def on_disk(cause: str, trial: Trial) -> Metrics:
    """The host's whole heap at its peak while the runs start, and then in a host that reopens."""
    trial.elsewhere(f"backlogs.fill_behind_{cause}")
    reopen = partial(ActorSystem, trial.directory / "store", [held_by(cause)], workers=WORKERS)
    seconds, system = timed(reopen)
    try:
        stats, heap = system.stats(), usage.of_process().heap
    finally:
        system.close(0)
    check(sum(stats.runs.values()), trial.size, "the number of runs")
    check(stats.steps_ready + stats.steps_running, stats.runs["running"], "the number of steps")
    check(stats.runs["running"] >= trial.size - 1, True, "that the runs still wait")
    filled: Metrics = json.loads((trial.directory / "filled.json").read_text())
    return filled | {"reopen s": seconds, "reopen mb": heap / 1e6, "loaded": stats.actors}


behind_rate = partial(on_disk, "rate")
behind_workers = partial(on_disk, "workers")
