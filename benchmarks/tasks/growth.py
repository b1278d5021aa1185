"""Perdure alone, where cost could outgrow the work, or one run hold up the others."""

import contextlib
import os
import time
from collections.abc import Callable
from functools import partial

from benchmarks import usage
from benchmarks.growth_workflows import (
    CALLER_OF_MAP,
    CALLING_MAP,
    COUNTING,
    QUEUING_MAP,
    RATED_MAP,
    SPAWNING,
    UNDONE_MAP,
    WAITING_MAP,
)
from benchmarks.tasks.population import ACCOUNT, filled
from benchmarks.trial import Metrics, Trial, check
from benchmarks.turns import watching_turns
from benchmarks.workflows import FIXED
from perdure import ActorSystem, RunNotFound, connect
from perdure.storage.backends.lmdb.backend import DirectoryBackend
from perdure.storage.backends.lmdb.directory import Directory

FIRST_ADDED_TABLE = b"c"
LOOK_EVERY = 0.05
SENDS_TIMED = 100
BATCH = 1000
KEPT_FOR = 1.0
SAMPLES = 20


def wait_until(condition: Callable[[], object]) -> None:
    while not condition():
        time.sleep(LOOK_EVERY)


def one_key(trial: Trial) -> Metrics:
    with ActorSystem(trial.directory / "store", workers=6) as system:
        runs = system.start_many(COUNTING, range(trial.size))
        for run in runs:
            run.result()
        check(system.kv.get("total"), b"%d" % trial.size)
        executions = [1 + sum(e.kind == "step_lost" for e in run.history()) for run in runs]
    return {"mean": sum(executions) / trial.size, "most": max(executions)}


def unread(trial: Trial) -> Metrics:
    """The last sends, to a run that takes none of them."""
    with watching_turns() as turns, ActorSystem(trial.directory / "store") as system:
        run = system.start(FIXED["waiting"], 0)
        run.wait()
        totals = []
        for number in range(trial.size):
            run.send("unread", number)
            totals.append(turns.total)
        check(run.info().unread, {"unread": trial.size})
    count = min(SENDS_TIMED, trial.size - 1)
    return {"ms": 1000 * (totals[-1] - totals[-1 - count]) / count}


def spawns(trial: Trial) -> Metrics:
    """One step spawns them all, every other one under an id of its own."""
    with watching_turns() as turns, ActorSystem(trial.directory / "store") as system:
        check(system.start(FIXED["single"], 0).result(), 1)
        turns.take_longest()
        parent, heaps = system.start(SPAWNING, trial.size), []
        wait_until(
            lambda: (
                heaps.append(usage.of_process().heap)
                or system.count(status="completed") == trial.size + 2
            )
        )
        check(system.run("child-1").result(), 2)
        check(parent.result(), trial.size)
    return {
        "longest": turns.take_longest(),
        "collection": 1000 * turns.longest_collection,
        "mb": max(heaps) / 1e6,
        "each": 1e6 * turns.total / trial.size,
    }


def large_map(trial: Trial) -> Metrics:
    """The dispatcher's longest turn during each thing that can be done with a large map."""
    store, size, longest = trial.directory / "store", trial.size, Metrics()
    reopen = partial(ActorSystem, store, [WAITING_MAP, RATED_MAP])

    def during(what: str, action: Callable[[], object], expected: object = None) -> None:
        found = action()
        system.flush()
        system.flush()  # so that the action's last turn is over
        longest[what] = max(longest.get(what, 0.0), turns.take_longest())
        check(found if expected is not None else None, expected, what)

    with watching_turns() as turns:
        with reopen() as system:
            check(system.start(FIXED["single"], 0).result(), 1)
            turns.take_longest()
            run, held = (
                system.start(WAITING_MAP, size, id="a"),
                system.start(RATED_MAP, size, id="b"),
            )
            during("running", lambda: run.wait().status, "waiting")
            during("reading", lambda: run.info().steps["item"].items["completed"], size - 1)
            during("reading", lambda: [*run.failures(), run.resume_input("item")], [None])
            during("reading", lambda: len(run.result("count_to")), size)
            during("reading", lambda: bool(run.checkpoint()), True)
            during("reading", lambda: system.stats().steps_ready, size - 1)
            during("history", lambda: len(run.history()) > 2 * size, True)
            with connect(store) as other:
                during("history", lambda: len(other.run("a").history()) > 2 * size, True)
            during("pausing", held.pause)
            during("pausing", held.resume)
        with reopen() as system:
            run, held = system.run("a"), system.run("b")
            during("reloading", partial(run.send, "other"))
            during("cancelling", held.cancel, True)
            during("cancelling", run.cancel, True)
            during("retrying", lambda: run.retry(id="c").wait().status, "waiting")
            retry = system.run("c")
            during(
                "ending", lambda: retry.send("go") or sum(retry.result()), size * (size + 1) // 2
            )
            during("deleting", lambda: [each.delete() for each in (run, held, retry)])
            during("deleting", system.compact)
            undone = system.start(UNDONE_MAP, size)
            during("undoing", lambda: undone.wait().cleanup["undo:item"].items, {"completed": size})
    return {**longest, "collection": 1000 * turns.longest_collection}


def queued_items(trial: Trial) -> Metrics:
    """Each item of a map runs up to an activity, whose queue is full."""
    size, longest = trial.size, Metrics()
    all_wait = f'steps_ready{{workflow="queuing-map",queue="one-a-day"}} {size - 1}\n'
    with watching_turns() as turns, ActorSystem(trial.directory / "store") as system:
        check(system.start(FIXED["single"], 0).result(), 1)
        turns.take_longest()
        run = system.start(QUEUING_MAP, size)
        actions = {
            "running": lambda: wait_until(lambda: all_wait in system.stats().prometheus()),
            "reading": lambda: check(run.info().steps["item"].items["pending"], size - 1),
            "pausing": lambda: (run.pause(), run.resume()),
            "cancelling": lambda: check(run.cancel(), True),
        }
        for what, action in actions.items():
            action()
            system.flush()
            system.flush()  # so that the action's last turn is over
            longest[what] = turns.take_longest()
    return longest


def children(trial: Trial) -> Metrics:
    """A run calls a map, each of whose items calls a child. None is loaded when its news comes."""
    store, size, longest = trial.directory / "store", trial.size, Metrics()
    reopen = partial(ActorSystem, store, [CALLER_OF_MAP, CALLING_MAP, FIXED["waiting"]])

    def wait_for(what: str, status: str, count: int) -> None:
        wait_until(lambda: system.stats().runs.get(status) == count)
        longest[what] = turns.take_longest()

    with watching_turns() as turns:
        with reopen() as system:
            system.start(CALLER_OF_MAP, size, id="top")
            wait_for("calling", "waiting", size + 2)
        with reopen() as system:
            next(system.runs(workflow="waiting")).send("go", 1)
            wait_for("ending", "completed", 1)
        with reopen() as system:
            check(system.run("top").cancel(), True)
            wait_for("cancelling", "cancelled", size + 1)
    return longest


def migration(trial: Trial) -> Metrics:
    """A store of format 1 is made by leaving out the tables that format 2 adds."""
    source, old = filled("single", trial).directory / "store", trial.directory / "store"
    old.mkdir()
    with (
        contextlib.closing(DirectoryBackend.open(Directory(source))) as new_backend,
        contextlib.closing(DirectoryBackend.open(Directory(old))) as old_backend,
    ):
        old_backend.commit(dict(new_backend.scan(b"\0", FIRST_ADDED_TABLE)))
        check(old_backend.format_version, 1)
    with watching_turns() as turns, ActorSystem(old) as system:
        check(system.count(workflow="single", account=ACCOUNT), trial.size)
    return {"longest": turns.take_longest()}


def retained(trial: Trial) -> Metrics:
    """Runs start as fast as they end. The peaks of the second half, against those of the first."""
    store, samples = trial.directory / "store", []
    batch = min(BATCH, trial.size // SAMPLES)
    with ActorSystem(store, retention=KEPT_FOR) as system:
        earlier = []
        for _ in range(trial.size // batch):
            earlier.append(system.start_many(FIXED["single"], range(batch))[-1])
            if len(earlier) > 2:
                with contextlib.suppress(RunNotFound):  # it has expired already
                    check(earlier.pop(0).result(), batch)
            descriptors = len(os.listdir("/proc/self/fd"))
            heap, stored = usage.of_host_and_workers().heap, (store / "data.mdb").stat().st_size
            samples.append((heap / 1e6, descriptors, stored / 1e6))
        wait_until(lambda: system.stats().steps_completed == len(samples) * batch)
    metrics = Metrics()
    for name, values in zip(
        ("heap", "descriptors", "store"), zip(*samples, strict=True), strict=True
    ):
        first, second = max(values[: len(values) // 2]), max(values[len(values) // 2 :])
        metrics |= {name: second, f"{name} growth": second / first}
    return metrics
