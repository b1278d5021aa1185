"""One measurement in a process of its own: `python -m benchmarks.trial TASK ENGINE SIZE DIR`."""

import faulthandler
import json
import subprocess
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from time import perf_counter
from typing import TypeVar

from benchmarks import engines

T = TypeVar("T")
Metrics = dict[str, float]

DEADLINE = 300  # seconds, after which a trial prints its threads' stacks and fails
SECONDS_PER_ITEM = 0.01  # or, for a very large one, this many for each of its size


@dataclass(frozen=True)
class Trial:
    engine: str
    size: int
    directory: Path  # the trial's own; its parent is shared by all the trials of a benchmark

    @property
    def metrics_file(self) -> Path:
        return self.directory / "metrics.json"

    def open(self) -> engines.Engine:
        return engines.load(self.engine)(str(self.directory))

    def command(self, task: str) -> list[str]:
        """What runs `task`, which is `module.function` under benchmarks.tasks."""
        arguments = [task, self.engine, str(self.size), str(self.directory)]
        return [sys.executable, "-m", "benchmarks.trial", *arguments]

    def elsewhere(self, task: str, *, env: Mapping[str, str] | None = None, ends: int = 0) -> None:
        """Run a preparatory task in another process, so that it leaves no trace in this one."""
        status = subprocess.run(self.command(task), env=env).returncode
        check(status, ends, f"the exit status of {task}")


def timed(work: Callable[[], T]) -> tuple[float, T]:
    began = perf_counter()
    outcome = work()
    return perf_counter() - began, outcome


def check(actual: object, expected: object, what: str = "a result") -> None:
    if actual != expected:
        raise AssertionError(f"{what} is {actual!r:.200}, not {expected!r:.200}")


def main(task: str, engine: str, size: str, directory: str) -> None:
    faulthandler.dump_traceback_later(max(DEADLINE, SECONDS_PER_ITEM * int(size)), exit=True)
    module, function = task.split(".")
    trial = Trial(engine, int(size), Path(directory))
    metrics = getattr(import_module(f"benchmarks.tasks.{module}"), function)(trial)
    if metrics is not None:
        trial.metrics_file.write_text(json.dumps(metrics))


if __name__ == "__main__":
    main(*sys.argv[1:])
