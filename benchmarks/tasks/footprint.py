"""The room that finished runs take on disk."""

from benchmarks.tasks.throughput import run_triples
from benchmarks.trial import Metrics, Trial


def per_step(trial: Trial) -> Metrics:
    with trial.open() as engine:  # not warmed up, which would leave free pages to fill
        empty = engine.stored_bytes()
        run_triples(engine, trial.size)
    with trial.open() as engine:  # closing has moved the last commits out of any journal
        return {"bytes": (engine.stored_bytes() - empty) / (3 * trial.size)}
