"""Accounts take turns, and `Queue(by="account")` gives each its own limits."""

import pickle
import threading

import pytest

from perdure import Queue, ThreadExecutor, Workflow, activity, current, workflow
from perdure.testing import SimulatedSystem
from tests.end_to_end.dispatch.tools import HOUR, finish, noting
from tests.end_to_end.durable.support import closed, workflow_of
from tests.stores import tables
from tests.support import DEADLINE, eventually

pytestmark = pytest.mark.usefixtures("anywhere")

EACH_HOURLY = Queue("each", rate=1, per=HOUR, by="account")
calls = []


def release(result):
    calls.append(("release", current().account))


@activity(queue=EACH_HOURLY, undo=release)
def reserve():
    calls.append(("reserve", current().account))


@workflow
def reserves(name):
    reserve()
    if name != "c":
        raise ValueError("declined")


def start(system, wf, counts, **options):
    """For each account, that many runs whose input is its name."""
    return [
        run
        for name, count in counts.items()
        for run in system.start_many(wf, [name] * count, account=name.strip("-") or None, **options)
    ]


def test_accounts_take_turns_and_runs_without_one_count_as_one():
    order = []
    with SimulatedSystem() as system:
        finish(start(system, noting(order), {"a": 6, "b": 2, "-": 3}))
    assert "".join(order) == "ab-ab-a-aaa"


def test_priority_comes_before_turns():
    with SimulatedSystem() as system:
        wf = noting(order := [])
        runs = start(system, wf, {"a": 2, "b": 2}) + start(system, wf, {"c": 3, "d": 1}, priority=1)
        finish(runs + start(system, wf, {"e": 1}, priority=-1))
    assert "".join(order) == "cdccababe"


def test_each_step_of_a_run_waits_for_one_of_another_accounts_backlog():
    with SimulatedSystem() as system:
        start(system, noting(order := [], "bulk"), {"a": 50})
        finish(start(system, noting(order, steps=3), {"b": 1}))
    assert "".join(order[:6]) == "ababab"


@pytest.mark.parametrize("limits", [{"rate": 1}, {"rate": 2}, {"rate": 5}, {"concurrency": 1}])
def test_accounts_take_turns_in_a_queue_that_they_share(limits):
    with SimulatedSystem() as system:
        wf = noting(order := [], queue=Queue("shared", **limits))
        finish(start(system, wf, {"a": 20, "b": 20, "c": 20}))
    for end in range(len(order)):
        counts = [order[:end].count(name) for name in "abc"]
        assert max(counts) - min(counts) <= 2, "".join(order)


def test_steps_that_keep_arriving_do_not_take_every_place_in_a_queue():
    """The only worker is busy too, so a step that is woken for a place cannot take it at once."""
    order, queue = [], Queue("shared", rate=1, per=10)
    with SimulatedSystem() as system:
        wf = noting(order, queue=queue)
        runs = start(system, wf, {"a": 4})
        for _ in range(8):
            system.advance(9)
            runs += start(system, wf, {"b": 1})
            system.advance(1)
        finish(runs)
    assert order[:8].count("a") == 4


def test_a_backlog_of_plain_steps_lets_another_accounts_async_step_have_the_worker(
    open_system, signals
):
    def plain(ctx):
        signals.set("order", "a")
        signals.wait("go")

    async def on_loop(ctx):
        signals.set("order", "b")

    system = open_system(workers=1)
    runs = start(system, workflow_of(plain, executor="processes"), {"a": 200})
    signals.wait("order")
    runs += start(system, workflow_of(on_loop, executor="processes"), {"b": 1})
    signals.set("go")
    finish(runs)
    assert signals.values("order").index("b") < 5


def test_each_account_has_its_own_concurrency(open_system):
    order, go = [], threading.Event()
    queue = Queue("each", concurrency=2, by="account")
    wf = workflow_of(lambda ctx: order.append(ctx.input) or go.wait(DEADLINE), queue=queue)
    system = open_system(executors={"threads": ThreadExecutor(20)})
    runs = start(system, wf, {"a": 5, "b": 3, "-": 4})
    eventually(lambda: len(order) == 6)
    stats = system.stats()
    assert ("".join(sorted(order)), stats.steps_running, stats.steps_ready) == ("--aabb", 6, 6)
    go.set()
    finish(runs)


def test_each_account_has_its_own_rate():
    with SimulatedSystem() as system:
        start(system, noting(order := [], queue=EACH_HOURLY), {"a": 3, "b": 2, "-": 1})
        hours = []
        for _ in range(3):
            system.advance(HOUR - 1)
            hours.append("".join(sorted(order)))
            order.clear()
    assert hours == ["-ab", "ab", "a"]


def test_an_activity_and_its_undo_keep_to_their_accounts_rate():
    calls.clear()
    with SimulatedSystem([reserves]) as system:
        start(system, reserves, {"a": 1, "b": 1, "c": 3})
        hours = []
        for _ in range(3):
            system.advance(HOUR - 1)
            hours.append(sorted(f"{what} {name}" for what, name in calls))
            calls.clear()
    assert hours == [
        ["reserve a", "reserve b", "reserve c"],
        ["release a", "release b", "reserve c"],
        ["reserve c"],
    ]


def test_an_accounts_rate_holds_across_a_restart_until_it_is_purged(open_system, directory):
    def stored_starts():
        with tables(directory) as store:
            return len(list(store.account_rates.scan()))

    wf = noting(order := [], queue=EACH_HOURLY)
    with open_system(wf) as system:
        finish(start(system, wf, {"a": 1, "b": 1}))
    assert stored_starts() == 2
    with open_system(wf) as system:
        start(system, wf, {"a": 1, "b": 1})
        finish(start(system, wf, {"c": 1}))
        assert (sorted(order), system.stats().steps_ready) == (["a", "b", "c"], 2)
        for name in "ac":
            system.purge(name).result(DEADLINE)
        closed(*start(system, wf, {"a": 1}))
    assert stored_starts() == 2


def test_a_map_of_one_account_does_not_hold_up_another():
    wf, order = Workflow("map"), []
    wf.step(lambda ctx: list(range(30)), name="items")
    wf.map(lambda ctx, item: order.append(ctx.input), name="each", over="items")
    with SimulatedSystem() as system:
        finish(start(system, wf, {"a": 1, "b": 1}))
    assert order[:20].count("b") in (9, 10, 11)


@pytest.mark.parametrize("by", ["workflow", "", True, 0])
def test_a_queue_is_by_account_or_by_nothing(by):
    with pytest.raises(ValueError, match="by must be one of account"):
        Queue("q", 1, by=by)


def test_a_queue_that_was_pickled_with_the_released_fields_is_shared():
    queue = Queue("q", 1)
    del vars(queue)["by"]
    assert pickle.loads(pickle.dumps(queue)) == Queue("q", 1, by=None)
