"""Writes a system's figures in Prometheus's text format."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from msgspec import Struct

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
BY_WORKFLOW = {  # each with its second label
    "runs": ("status", "Runs in the store, by workflow."),
    "runs_ended_total": ("status", "Runs whose outcome has been decided, by workflow."),
    "steps_total": ("outcome", "How executions have ended, by workflow."),
    "steps_ready": ("queue", "Steps that wait for a worker or a limit, by workflow and queue."),
    "steps_running": ("queue", "Steps that an executor holds, by workflow and queue."),
    "oldest_ready_step_age_seconds": ("queue", "The longest wait, by workflow and queue."),
}
LABEL_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


class QueueFigures(Struct, array_like=True):
    """The steps of one workflow in one queue or, if `queue` is empty, in none."""

    workflow: str
    queue: str
    ready: int = 0
    running: int = 0
    oldest_age: float = 0.0  # of those that are ready, in seconds

    def add_ready(self, steps: int, age: float) -> None:
        self.ready += steps
        self.oldest_age = max(self.oldest_age, age)


class Breakdown(Struct, array_like=True):
    """What `Stats` has no field for. A tuple is a workflow, a status or outcome, and a count."""

    runs: list[tuple[str, str, int]] = []
    runs_ended: list[tuple[str, str, int]] = []
    executions: list[tuple[str, str, int]] = []
    queues: list[QueueFigures] = []
    executing: int = 0  # the steps that executors hold, and have begun
    losses: int = 0  # with those after which a step is given up on


def prometheus(stats: Mapping[str, Any]) -> str:
    """The text of every metric. `stats` holds the fields of a `Stats`, by name."""
    workers = Counter(worker.executor for worker in stats["workers"])
    lines = [
        *_metric(
            "runs", "gauge", "Runs in the store.", _labelled(["status"], stats["runs"].items())
        ),
        *_metric("workers", "gauge", "Workers.", _labelled(["executor"], workers.items())),
    ]
    for name, meaning in GAUGES.items():
        lines += _metric(name, "gauge", meaning, {"": stats[name]})
    for name, meaning in COUNTERS.items():
        lines += _metric(f"{name}_total", "counter", meaning, {"": stats[name]})
    breakdown = stats["_breakdown"]
    lines += _metric("hosted", "gauge", "1 if a host is running steps.", {"": int(stats["hosted"])})
    if breakdown is not None:
        meaning = "Steps that have begun, and not ended."
        lines += _metric("steps_executing", "gauge", meaning, {"": breakdown.executing})
        meaning = "Executions that were lost, with each step's last."
        lines += _metric("losses_total", "counter", meaning, {"": breakdown.losses})
    lines += _by_workflow(breakdown or Breakdown())
    return "".join(f"{line}\n" for line in lines)


def _by_workflow(breakdown: Breakdown) -> Iterator[str]:
    queues = breakdown.queues
    oldest = round(max((each.oldest_age for each in queues), default=0.0), 6)
    meaning = "How long the oldest ready step has waited."
    yield from _metric("oldest_ready_step_age_seconds", "gauge", meaning, {"": oldest})
    rows: dict[str, Iterable[Sequence[Any]]] = {
        "runs": breakdown.runs,
        "runs_ended_total": breakdown.runs_ended,
        "steps_total": breakdown.executions,
        "steps_ready": [(q.workflow, q.queue, q.ready) for q in queues],
        "steps_running": [(q.workflow, q.queue, q.running) for q in queues],
        "oldest_ready_step_age_seconds": [
            (q.workflow, q.queue, round(q.oldest_age, 6)) for q in queues
        ],
    }
    for name, (label, meaning) in BY_WORKFLOW.items():
        kind = "counter" if name.endswith("_total") else "gauge"
        samples = _labelled(["workflow", label], sorted(map(tuple, rows[name])))
        yield from _metric(f"workflow_{name}", kind, meaning, samples)


def _labelled(labels: Sequence[str], rows: Iterable[Sequence[Any]]) -> dict[str, float]:
    """Samples keyed as `{label="text"}`, with the text escaped. A row ends with its value."""
    samples = {}
    for *texts, value in rows:
        escaped = (text.translate(LABEL_ESCAPES) for text in texts)
        pairs = (f'{label}="{text}"' for label, text in zip(labels, escaped, strict=True))
        samples[f"{{{','.join(pairs)}}}"] = value
    return samples


def _metric(name: str, kind: str, meaning: str, samples: Mapping[str, float]) -> Iterator[str]:
    yield f"# HELP perdure_{name} {meaning}"
    yield f"# TYPE perdure_{name} {kind}"
    yield from (f"perdure_{name}{labels} {value}" for labels, value in samples.items())
