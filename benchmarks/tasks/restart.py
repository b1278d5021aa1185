"""Coming up: in a new interpreter, and after a crash."""

import os
import signal
import subprocess
import sys
import time

from benchmarks import engines
from benchmarks.trial import Metrics, Trial, check, timed

FIRST_RESULT = """
import sys
from benchmarks.engines import load
with load(sys.argv[1])(sys.argv[2]) as engine:
    print(engine.call("single", 41), flush=True)
"""


def cold_start(trial: Trial) -> Metrics:
    """From launching Python to a result. An untimed launch creates the store and its schema."""
    _first_result(trial)
    return {"ms": 1000 * _first_result(trial)}


def _first_result(trial: Trial) -> float:
    command = [sys.executable, "-c", FIRST_RESULT, trial.engine, str(trial.directory)]
    began = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as host:
        assert host.stdout is not None
        line = host.stdout.readline()
        seconds = time.perf_counter() - began
    check((line, host.returncode), ("42\n", 0))
    return seconds


def recovery(trial: Trial) -> Metrics:
    """From opening the store of a killed host to the last result, with every step still to do."""
    holding = {**os.environ, engines.HOLD_VARIABLE: str(trial.directory / "holding")}
    trial.elsewhere("restart.start_and_die", env=holding, ends=-signal.SIGKILL)
    ids = (trial.directory / "ids").read_text().split()
    engines.load(trial.engine)  # importing is not part of this figure

    opening, engine = timed(trial.open)
    with engine:
        finishing, results = timed(lambda: [engine.result(engine.find(id)) for id in ids])
    check(results, [value + 3 for value in range(trial.size)])
    return {"s": opening + finishing}


def start_and_die(trial: Trial) -> None:
    engine = trial.open()
    handles = engine.start_many("held", range(trial.size))
    (trial.directory / "ids").write_text("\n".join(map(engine.id_of, handles)))
    while not os.path.exists(os.environ[engines.HOLD_VARIABLE]):
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGKILL)
