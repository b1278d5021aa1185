"""Sorts a run's steps into columns, and merges (folds) some so that the graph fits a page."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from graphlib import TopologicalSorter
from itertools import groupby

from perdure._client.display import status_of
from perdure.actors.protocol.views import StepInfo

MOST_ROWS = 6
MOST_COLUMNS = 12

# What an operator wants to see first.
URGENCY = (
    "failed",
    "retrying",
    "waiting",
    "running",
    "interrupted",
    "pending",
    "cancelled",
    "skipped",
    "completed",
)
RANK = {status: rank for rank, status in enumerate(URGENCY)}


@dataclass(eq=False)
class Box:
    """A node of the drawn graph: one step, or several that are folded together."""

    steps: list[StepInfo]
    parents: list["Box"] = field(default_factory=list)

    @property
    def counts(self) -> dict[str, int]:
        return tally(map(status_of, self.steps))


def tally(statuses: Iterable[str]) -> dict[str, int]:
    """How many have each status, the most urgent first."""
    counts = Counter(statuses)
    return {status: counts[status] for status in URGENCY if status in counts}


def fold(steps: Mapping[str, StepInfo], selected: str | None) -> list[list[Box]]:
    """Columns of boxes, each to the right of its parents. The most urgent steps stay unfolded."""
    ranks = {name: -1 if name == selected else RANK[status_of(s)] for name, s in steps.items()}
    levels = _levels(steps)
    shown = _levels_to_show(levels, ranks)
    columns: list[list[Box]] = []
    for is_shown, depths in groupby(range(len(levels)), shown.__contains__):
        if is_shown:
            columns += [_column(levels[depth], ranks) for depth in depths]
        else:
            columns.append([Box([step for depth in depths for step in levels[depth]])])
    box_of = {step.name: box for column in columns for box in column for step in box.steps}
    for box in dict.fromkeys(box_of.values()):
        parents = dict.fromkeys(box_of[name] for step in box.steps for name in step.after)
        box.parents = [parent for parent in parents if parent is not box]
    return columns


def _levels(steps: Mapping[str, StepInfo]) -> list[list[StepInfo]]:
    """The steps by depth: each level depends only on those before it."""
    sorter = TopologicalSorter({name: step.after for name, step in steps.items()})
    sorter.prepare()
    levels = []
    while ready := sorter.get_ready():
        levels.append([steps[name] for name in ready])
        sorter.done(*ready)
    return levels


def _levels_to_show(levels: list[list[StepInfo]], ranks: dict[str, int]) -> set[int]:
    """All of them if they fit; else the two ends, and those around the most urgent step."""
    depths = range(len(levels))
    if len(levels) <= MOST_COLUMNS:
        return set(depths)
    focus = min(depths, key=lambda depth: min(ranks[step.name] for step in levels[depth]))
    return {0, focus - 1, focus, focus + 1, len(levels) - 1}


def _column(level: list[StepInfo], ranks: dict[str, int]) -> list[Box]:
    """A level's boxes. If there are too many, the least urgent steps share one."""
    if len(level) <= MOST_ROWS:
        return [Box([step]) for step in level]
    ordered = sorted(level, key=lambda step: ranks[step.name])
    kept = MOST_ROWS - 2
    return [*(Box([step]) for step in ordered[:kept]), Box(ordered[kept:])]
