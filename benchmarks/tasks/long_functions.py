"""Perdure alone, with workflow functions that take many turns."""

from functools import partial
from itertools import islice

from benchmarks import functions
from benchmarks.tasks.throughput import warmed
from benchmarks.trial import Metrics, Trial, check, timed
from perdure import ActorSystem

CROWD = 320  # more runs than can be parked


def _loop(system: ActorSystem, shape: str, turns: int, runs: int = 1) -> None:
    started = system.start_many(getattr(functions, shape), runs * [turns])
    for _ in islice(started[0].stream(), turns if shape == "waits" else 0):
        started[0].send("go", 1)
    check([run.result() for run in started], runs * [turns])


def turns(shape: str, runs: int, trial: Trial) -> Metrics:
    with warmed(trial) as engine:
        _loop(engine.system, shape, 20)
        seconds, _ = timed(lambda: _loop(engine.system, shape, trial.size, runs))
    return {"rate": runs * trial.size / seconds}


sleeps = partial(turns, "sleeps", 1)
waits = partial(turns, "waits", 1)
children = partial(turns, "children", 1)
crowded = partial(turns, "sleeps", CROWD)


def agent(trial: Trial) -> Metrics:
    with trial.open() as engine:
        empty = engine.stored_bytes()
        check(engine.call("agent", trial.size), trial.size)
    with trial.open() as engine:
        return {"mb": (engine.stored_bytes() - empty) / 1e6}
