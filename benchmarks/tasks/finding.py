"""Perdure alone: the first page of a search, among very many finished runs."""

import faulthandler
from dataclasses import replace
from datetime import timedelta
from itertools import islice
from statistics import median
from typing import Any

from benchmarks.trial import DEADLINE, Metrics, Trial, check, timed
from benchmarks.workflows import FIXED
from perdure import ActorSystem, Context, Workflow

BATCH = 1000
PAGE = 50
CHILDREN = 300
REPEATS = 21


def spawn_children(ctx: Context[None]) -> None:
    for number in range(CHILDREN):
        ctx.spawn("single", number)


def fill(trial: Trial) -> None:
    """Every run has the tag of its batch. The parent and its children are in the middle."""
    parent = Workflow.sequence("parent", [spawn_children])
    batch = min(BATCH, trial.size // 2)
    with ActorSystem(trial.directory / "store", [FIXED["single"], parent]) as system:
        for offset in range(0, trial.size, batch):
            faulthandler.dump_traceback_later(DEADLINE, exit=True)  # for each batch
            if offset <= trial.size // 2 < offset + batch:
                system.start(parent, id="parent", tags={"order": "17", "shop": "main"}).result()
            inputs = range(offset, min(offset + batch, trial.size))
            tags = {"batch": str(offset), "shop": "main"}
            system.start_many("single", inputs, tags=tags)[-1].wait()
        for straggler in system.runs(status="running"):
            straggler.wait()
        check(system.count(status="completed"), trial.size + 1 + CHILDREN, "the number of runs")
    (trial.directory / "filled").touch()


def first_pages(trial: Trial) -> Metrics:
    shared = replace(trial, directory=trial.directory.parent / f"tagged-{trial.size}")
    if not (shared.directory / "filled").exists():
        shared.directory.mkdir(parents=True, exist_ok=True)
        faulthandler.cancel_dump_traceback_later()
        shared.elsewhere("finding.fill")
        faulthandler.dump_traceback_later(DEADLINE, exit=True)
    with ActorSystem(shared.directory / "store") as system:
        middle = system.run("parent").info().created_at

        def milliseconds(expected: int, **filters: Any) -> float:
            pages = [
                timed(lambda: list(islice(system.runs(**filters), PAGE))) for _ in range(REPEATS)
            ]
            check({len(page) for _, page in pages}, {expected}, f"the size of a page of {filters}")
            return 1000 * median(seconds for seconds, _ in pages)

        return {
            "tag": milliseconds(PAGE, tags={"batch": "0"}),
            "two tags": milliseconds(1, tags={"shop": "main", "order": "17"}),
            "parent": milliseconds(PAGE, parent="parent"),
            "time": milliseconds(PAGE, since=middle - timedelta(hours=1), until=middle),
        }
