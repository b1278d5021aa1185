"""Writes a system's figures in Prometheus's text format."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

GAUGES = {
    "steps_ready": "Steps that wait for a worker or a limit.",
    "steps_running": "Steps that an executor holds.",
    "actors": "Runs that have an actor in memory.",
    "buffered_updates": "Status updates that wait for a commit.",
    "purges_peak_in_flight": "The most purges that have run at once.",
}
COUNTERS = {
    "steps_completed": "Steps that have completed.",
    "steps_failed": "Steps that have failed for good.",
    "steps_retried": "Executions that were followed by a retry.",
    "steps_lost": "Executions that ended without an outcome.",
    "actor_restarts": "Actors that were rebuilt after a crash.",
    "commits": "Commits to the store.",
    "failed_commits": "Commits that failed.",
    "purge_runner_calls": "Calls of the purge runner.",
}
LABEL_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def prometheus(stats: Mapping[str, Any]) -> str:
    """The text of every metric. `stats` holds the fields of a `Stats`, by name."""
    workers = Counter(worker.executor for worker in stats["workers"])
    lines = [
        *_metric("runs", "gauge", "Runs in the store.", _labelled("status", stats["runs"].items())),
        *_metric("workers", "gauge", "Workers.", _labelled("executor", workers.items())),
    ]
    for name, meaning in GAUGES.items():
        lines += _metric(name, "gauge", meaning, {"": stats[name]})
    for name, meaning in COUNTERS.items():
        lines += _metric(f"{name}_total", "counter", meaning, {"": stats[name]})
    return "".join(f"{line}\n" for line in lines)


def _labelled(label: str, values: Iterable[tuple[str, int]]) -> dict[str, int]:
    """Samples keyed by their label, written as `{label="text"}` with the text escaped."""
    return {f'{{{label}="{text.translate(LABEL_ESCAPES)}"}}': value for text, value in values}


def _metric(name: str, kind: str, meaning: str, samples: Mapping[str, int]) -> Iterator[str]:
    yield f"# HELP perdure_{name} {meaning}"
    yield f"# TYPE perdure_{name} {kind}"
    yield from (f"perdure_{name}{labels} {value}" for labels, value in samples.items())
