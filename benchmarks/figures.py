"""How a workload is described: the cases to measure, and the figures drawn from their metrics."""

import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from statistics import median
from typing import Literal, NamedTuple

from benchmarks.engines import DBOS_POSTGRES, PERDURE, PERDURE_POSTGRES

Round = Mapping[str, Mapping[str, float]]  # one round of a workload: metrics by case

BOUNDS = {"at least": operator.ge, "at most": operator.le, "under": operator.lt}


class Case(NamedTuple):
    task: str  # module.function under benchmarks.tasks
    size: int
    quick_size: int
    engine: str = PERDURE
    delay: float = 0  # seconds added to each round trip to PostgreSQL

    @property
    def uses_postgres(self) -> bool:
        return self.engine in (PERDURE_POSTGRES, DBOS_POSTGRES)


class Target(NamedTuple):
    bound: Literal["at least", "at most", "under"]
    limit: float

    def is_met_by(self, value: float) -> bool:
        return bool(BOUNDS[self.bound](value, self.limit))


class Summary(NamedTuple):
    median: float
    low: float
    high: float


def summarise(rounds: list[Round], value: Callable[[Round], float]) -> Summary | None:
    """Over the rounds that measured every case that `value` needs, if there are any."""
    values = []
    for round in rounds:
        try:
            values.append(value(round))
        except KeyError:
            continue
    return Summary(median(values), min(values), max(values)) if values else None


def metric(case: str, name: str) -> Callable[[Round], float]:
    return lambda round: round[case][name]


def ratio(above: str, below: str, name: str) -> Callable[[Round], float]:
    """Taken within each round, since the machine's speed drifts from one round to the next."""
    return lambda round: round[above][name] / round[below][name]


@dataclass(frozen=True)
class Figure:
    title: str
    unit: str
    value: Callable[[Round], float]
    target: Target | None = None


@dataclass(frozen=True)
class Comparison:
    """One metric, side by side. The cases are named for their engines."""

    title: str
    unit: str
    metric: str
    lead_over_dbos: float | None = None  # the target; it implies being ahead of huey

    @property
    def is_rate(self) -> bool:
        return self.unit.endswith("/s")

    def of(self, engine: str) -> Callable[[Round], float]:
        return metric(engine, self.metric)

    def lead(self, engine: str, over: str) -> Callable[[Round], float]:
        """How many times better `engine` did: more is better in a rate, less in anything else."""
        pair = (engine, over) if self.is_rate else (over, engine)
        return ratio(*pair, self.metric)


@dataclass(frozen=True)
class OnPostgres(Comparison):
    """The case `ours` beside DBOS on the same server."""

    ours: str = PERDURE_POSTGRES


@dataclass(frozen=True)
class Workload:
    cases: dict[str, Case]
    figures: list[Figure | Comparison]
