"""`retry()` repeats no finished work: activities, children, rounds and inputs are kept."""

import asyncio
import json
from collections import Counter

import pytest

from perdure import (
    Continue,
    Fail,
    RunFailed,
    WaitTimeout,
    Workflow,
    activity,
    current,
    workflow,
)
from perdure.testing import SimulatedSystem
from tests.end_to_end.durable.support import NEVER, closed, failure_of, result_of


class World:
    """Activities that note their keys, and fail for as long as their argument is `down`."""

    def __init__(self, system, *down):
        self.system, self.down, self.keys, self.undone = system, set(down), {}, []

        def work(name):
            self.keys.setdefault(name, []).append(current().idempotency_key)
            if name in self.down:
                raise ConnectionError(name)
            return name.upper()

        def refund(result, name):
            if f"undo {name}" in self.down:
                raise ConnectionError
            self.undone.append(name)

        async def work_async(name):
            return work(name)

        self.work = work
        self.do = activity(name="do", retry=NEVER)(work)
        self.book = activity(name="book", retry=NEVER, undo=refund)(work)
        self.do_async = activity(name="do_async", retry=NEVER)(work_async)

    def fails(self, wf, input=None):
        run = self.system.start(wf, input)
        assert run.wait().closed_at and run.status == "failed"
        return run

    def retried(self, run, *still_down, **options):
        self.down = set(still_down)
        return run.retry(**options)

    def tally(self):
        """By name: how often it ran, and under how many keys. No key may be shared."""
        assert max(Counter(key for keys in self.keys.values() for key in {*keys}).values()) == 1
        return {name: (len(keys), len({*keys})) for name, keys in self.keys.items()}


ONCE, SAME_KEY, NEW_KEY = (1, 1), (2, 1), (2, 2)


@pytest.fixture
def world(simulated):
    return World(simulated, "ship")


@pytest.fixture(params=["function", "step"])
def define(request):
    def define(body, name="order"):
        if request.param == "function":
            return workflow(name=name)(body)
        graph = Workflow(name)
        graph.step(lambda ctx: body(), name=name, retry=NEVER)
        return graph

    return define


def test_completed_calls_are_kept_and_the_one_that_failed_keeps_its_key(world, define):
    run = world.fails(define(lambda: [world.do("charge"), world.do("ship"), world.do("email")]))
    again = world.retried(run, "ship")
    again.wait()
    last = world.retried(again)
    assert last.result() == ["CHARGE", "SHIP", "EMAIL"]
    assert world.tally() == {"charge": ONCE, "ship": (3, 1), "email": ONCE}
    assert list(last.info().steps) == ["order", "do", "do#2", "do#3"]


def test_an_undone_call_and_those_completed_after_it_get_new_keys(world, define):
    def order():
        return [world.do("check"), world.book("charge"), world.do("invoice"), world.do("ship")]

    again = world.retried(world.fails(define(order)), "ship")
    again.wait()
    assert world.tally() == {"check": ONCE, "charge": NEW_KEY, "invoice": NEW_KEY, "ship": SAME_KEY}
    world.retried(again).result()
    assert world.tally() == {"check": ONCE, "charge": (3, 3), "invoice": (3, 3), "ship": (3, 1)}
    assert world.undone == ["charge", "charge"]


def test_a_new_key_outlasts_a_later_retry_that_did_not_reach_it(world):
    def order():
        return [world.book("charge"), world.do("pack"), world.do("ship")]

    again = world.retried(world.fails(workflow(order)), "pack")
    again.wait()
    world.retried(again).result()
    assert world.keys["pack"][0] != world.keys["pack"][1] == world.keys["pack"][2]
    assert world.tally()["ship"] == SAME_KEY


def test_an_error_that_a_function_handled_is_kept_with_the_path_that_it_took(world):
    def order():
        try:
            paid = world.do("card")
        except ConnectionError:
            paid = world.do("invoice")
        return paid, world.do("ship")

    world.down.add("card")
    assert world.retried(world.fails(workflow(order))).result() == ("INVOICE", "SHIP")
    assert world.tally() == {"card": ONCE, "invoice": ONCE, "ship": SAME_KEY}


@pytest.mark.parametrize("ending", ["raise", "raise another", "Fail"])
def test_the_call_that_failed_it_is_made_again_however_its_error_was_passed_on(
    world, define, ending
):
    def order():
        world.do("charge")
        try:
            world.do("ship")
        except ConnectionError:
            if ending == "Fail":
                return Fail("no courier")
            world.do("apologise")
            if ending == "raise":
                raise
            raise RuntimeError from None
        return world.do("thank")

    assert world.retried(world.fails(define(order))).result() == "THANK"
    assert world.tally().items() >= {"charge": ONCE, "ship": SAME_KEY, "thank": ONCE}.items()


@pytest.mark.parametrize("kind", ["function", "step"])
def test_branches_keep_their_own_answers_and_keys(world, kind):
    async def branch(name):
        await current().aio.sleep(len(name))
        return await world.do_async(name), await world.do_async(f"after {name}")

    async def order(*ctx):
        results = await asyncio.gather(
            *map(branch, ["charge", "ship", "a"]), return_exceptions=True
        )
        for result in results:
            if isinstance(result, Exception):
                raise result
        return results

    graph = Workflow("order")
    graph.step(order, retry=NEVER)
    run = world.retried(world.fails(graph if kind == "step" else workflow(order)))
    assert run.result() == [
        (name.upper(), f"AFTER {name.upper()}") for name in ("charge", "ship", "a")
    ]
    tally = world.tally()
    assert tally.pop("ship") == SAME_KEY and set(tally.values()) == {ONCE}


def test_a_race_that_is_kept_has_the_same_winner(world):
    async def order():
        ctx = current().aio
        tasks = [asyncio.ensure_future(each) for each in (ctx.wait("never"), ctx.sleep(5))]
        done, (loser,) = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        loser.cancel()
        await world.do_async("charge")
        return tasks.index(*done), await world.do_async("ship")

    run = world.system.start(workflow(order))
    world.system.advance(10)
    began = world.system.now
    assert world.retried(run).result() == (1, "SHIP") and (world.system.now - began).seconds == 0


def test_a_function_is_given_its_consumed_inputs_again(world):
    def order():
        first = current().wait("note")
        world.book("charge")
        return first, current().wait("note"), world.do("ship"), current().wait("note")

    run = world.system.start(workflow(order))
    for note in ("one", "two"):
        run.send("note", note)
    run.wait()
    again = world.retried(run, "charge")
    again.wait()
    last = world.retried(again)
    last.send("note", "three")
    assert last.result() == ("one", "two", "SHIP", "three")


def test_a_wait_whose_timeout_failed_the_function_waits_again(world):
    def order():
        world.do("charge")
        try:
            return current().wait("approval", timeout=60)
        except WaitTimeout:
            return Fail("nobody approved")

    run = world.system.start(workflow(order))
    world.system.advance(61)
    again = run.retry()
    again.send("approval", "yes")
    assert again.result() == "yes" and world.tally() == {"charge": ONCE}


def test_a_function_keeps_its_memos_times_and_spawns_and_a_step_starts_its_memos_empty(world):
    job, memos = activity(name="job")(lambda: world.work("job")), iter(range(9))

    def order():
        kept = current().once("memo", next, memos), current().now(), current().spawn(job)
        seen.append(kept)
        world.do("ship")

    seen = []
    world.retried(world.fails(workflow(order))).result()
    assert seen[0] == seen[1] and world.tally()["job"] == ONCE
    graph = Workflow("graph")
    graph.step(lambda ctx: (ctx.once("memo", next, memos), world.do("ship")), name="s", retry=NEVER)
    world.down = {"ship"}
    assert world.retried(world.fails(graph)).result() == (2, "SHIP")


def test_a_kept_call_that_is_made_with_other_arguments_blocks_the_retry(world, define):
    names = ["charge"]
    run = world.fails(define(lambda: [world.do(names[-1]), world.do("ship")]))
    names.append("reworded")
    again = world.retried(run)
    assert "other arguments" in again.wait().reason
    again.resume()
    assert again.result() == ["CHARGE", "SHIP"] and "reworded" not in world.keys


def test_a_completed_child_is_kept_and_a_failed_one_is_retried_in_turn(world, define):
    pay = workflow(name="pay")(lambda: world.do("charge"))
    deliver = workflow(name="deliver")(lambda: [world.do("pack"), world.do("ship")])
    run = world.retried(world.fails(define(lambda: [pay(), deliver()])))
    assert run.result() == ["CHARGE", ["PACK", "SHIP"]]
    assert world.tally() == {"charge": ONCE, "pack": ONCE, "ship": SAME_KEY}
    second, first = world.system.runs(workflow=deliver)
    assert (second.info().retry_of, second.info().parent) == (first.id, run.id)


@pytest.mark.parametrize("is_gone", [False, True])
def test_a_child_that_a_person_has_retried_is_not_retried_again(world, define, is_gone):
    child = workflow(name="child")(lambda: [world.book("charge"), world.do("ship")])
    run = world.fails(define(lambda: child()))
    (failed,) = world.system.runs(workflow=child)
    world.retried(failed).result()
    if is_gone:
        failed.delete()
    assert run.retry().result() == ["CHARGE", "SHIP"] and world.tally()["charge"] == NEW_KEY


def test_a_steps_child_with_another_input_is_another_child(world):
    names, graph = ["first"], Workflow("order")
    child = workflow(name="child")(lambda name: world.do(name))
    graph.step(lambda ctx: [child(names[-1]), world.do("ship")], name="step", retry=NEVER)
    run = world.fails(graph)
    names.append("second")
    assert world.retried(run).result() == ["SECOND", "SHIP"] and world.tally()["second"] == ONCE


@pytest.mark.parametrize("down", ["charge", "ship"])
def test_a_child_that_is_gone_starts_again_under_its_old_keys(world, down):
    child, graph = workflow(name="child")(lambda: world.do("charge")), Workflow("order")
    graph.step(lambda ctx: [child(), world.do("ship")], name="step", retry=NEVER)
    world.down = {down}
    run = world.fails(graph)
    next(iter(world.system.runs(workflow=child))).delete()
    assert world.retried(run).result() == ["CHARGE", "SHIP"] and world.tally()["charge"] == SAME_KEY


def test_a_retry_waits_for_a_child_that_is_still_cleaning_up(world, define):
    @workflow(name="child", on_finish=lambda ctx: ctx.sleep(60))
    def child():
        return world.do("charge"), current().wait("go")

    run = world.system.start(define(lambda: child()))
    world.system.advance(1)
    run.cancel()
    run.wait()
    again = run.retry()
    world.system.advance(200)
    next(iter(world.system.runs(workflow=child))).send("go", 1)
    assert again.result() == ("CHARGE", 1) and world.tally() == {"charge": ONCE}


def test_an_activity_on_an_executor_of_its_own_follows_the_same_table(world, define):
    def elsewhere(name, **options):
        return activity(name=name, retry=NEVER, executor="threads", **options)(world.work)

    do, book = elsewhere("there"), elsewhere("book there", undo=lambda *_: None)
    world.retried(world.fails(define(lambda: [do("check"), book("charge"), do("ship")]))).result()
    assert world.tally() == {"check": ONCE, "charge": NEW_KEY, "ship": SAME_KEY}


def test_a_loop_goes_on_from_its_last_finished_round(world, define):
    def pages():
        page = current().state or 0
        world.do(f"page {page}")
        return Continue(page + 1) if page < 2 else world.do("ship") and current().round

    assert world.retried(world.fails(define(pages))).result() == 2
    assert world.tally() == {"page 0": ONCE, "page 1": ONCE, "page 2": ONCE, "ship": SAME_KEY}


def test_a_loop_goes_back_to_the_first_round_with_an_undone_call(world, define):
    def pages():
        page = current().round
        (world.book if page == 1 else world.do)(f"page {page}")
        return Continue(page + 1) if page < 2 else world.do("ship")

    world.retried(world.fails(define(pages))).result()
    assert world.tally() == {"page 0": ONCE, "page 1": NEW_KEY, "page 2": NEW_KEY, "ship": SAME_KEY}


def test_each_item_keeps_its_own_calls(world):
    graph = Workflow("order")
    graph.step(lambda ctx: ["a", "ship", "booked"], name="list")

    @graph.map(over="list", retry=NEVER)
    def items(ctx, name):
        return world.do(f"pack {name}"), (world.book if name == "booked" else world.do)(name)

    assert len(world.retried(world.fails(graph)).result()) == 3
    tally = world.tally()
    assert (tally.pop("ship"), tally.pop("booked"), *{*tally.values()}) == (SAME_KEY, NEW_KEY, ONCE)


def test_from_step_takes_the_label_of_a_call_and_kept_calls_can_still_be_undone(world, define):
    world.down = set()
    run = world.system.start(define(lambda: [world.book("charge"), world.do("a"), world.do("b")]))
    run.result()
    failure_of(again := world.retried(run, "b", from_step="do"))
    assert world.tally() == {"charge": ONCE, "a": NEW_KEY, "b": NEW_KEY}
    assert world.undone == ["charge"]
    world.retried(again).result()
    assert world.tally()["charge"] == NEW_KEY
    with pytest.raises(ValueError, match="has no step 'do#9'"):
        run.retry("do#9")


def test_from_the_functions_own_name_everything_is_done_anew(world):
    run = world.system.start(workflow(name="w")(lambda: [current().wait("go"), world.do("a")]))
    run.send("go", 1)
    assert run.result() == run.retry().result() == run.retry("w").result() == [1, "A"]
    assert world.tally() == {"a": NEW_KEY}


@pytest.mark.parametrize("kind", ["activity", "step"])
def test_after_a_failed_undo_the_retry_is_blocked_until_a_person_settles_it(world, kind):
    graph = Workflow("order")
    graph.step(lambda ctx: world.work("charge"), name="book", retry=NEVER, undo=lambda ctx: 1 / 0)
    graph.step(lambda ctx: world.do("ship"), name="ship", after=["book"])
    function = workflow(name="order")(lambda: world.book("charge") and world.do("ship"))
    world.down.add("undo charge")
    run = world.fails(graph if kind == "step" else function)
    first = world.retried(run)
    first.resume()
    assert f"'undo:book' of run {run.id!r} failed" in first.wait().reason
    first.cancel()
    first.wait()
    second = first.retry()
    assert second.wait().status == "blocked" and world.tally()["charge"] == ONCE
    run.complete_step("undo:book")
    assert second.result() == "SHIP" and world.tally()["charge"] == NEW_KEY


def test_once_the_run_with_the_failed_undo_is_gone_a_resume_lets_the_retry_go_on(world):
    world.down.add("undo charge")
    run = world.fails(workflow(name="order")(lambda: world.book("charge") and world.do("ship")))
    again = world.retried(run)
    run.delete()
    assert again.wait().status == "blocked"
    again.resume()
    assert again.result() == "SHIP"


def test_large_answers_outlive_the_retried_run_and_a_restart(open_system, signals, define):
    @activity(name="load")
    def load():
        signals.set("loaded")
        return bytes(100_000)

    @activity(name="ship", retry=NEVER)
    def ship():
        return 1 / signals.count("fixed")

    child = workflow(name="child")(lambda: bytes(50_000))
    wf = define(lambda: (len(load()) + len(child()), ship(), current().sleep(0)))
    with open_system(wf) as system:
        with pytest.raises(RunFailed):
            result_of(run := system.start(wf))
        signals.set("fixed")
        again = closed(run).retry(id="again")
        again.pause()
        run.delete()
    again = open_system(wf).run("again")
    again.resume()
    assert result_of(again) == (150_000, 1, None) and signals.count("loaded") == 1


def test_a_retry_under_retention_keeps_what_an_expired_child_gave_its_function():
    with SimulatedSystem(retention=100) as system:
        world = World(system, "ship")
        child = workflow(name="child")(lambda: world.do("charge"))
        order = workflow(name="order")(lambda: [child(), current().sleep(150), world.do("ship")])
        assert world.retried(world.fails(order)).result() == ["CHARGE", None, "SHIP"]
        assert world.tally()["charge"] == ONCE


def test_a_renamed_activity_and_a_renamed_child_keep_their_answers_and_keys(world, define):
    def release(activity_name, child_name):
        do = activity(name=activity_name, aliases="do", retry=NEVER)(world.work)
        pay = workflow(name=child_name, aliases="pay")(lambda: do("charge"))
        return define(lambda: [pay(), do("pack"), do("ship"), do("email")])

    run = world.fails(release("do", "pay"))
    world.system.register(release("deliver", "collect"))
    assert world.retried(run).result() == ["CHARGE", "PACK", "SHIP", "EMAIL"]
    assert world.tally() == {"charge": ONCE, "pack": ONCE, "ship": SAME_KEY, "email": ONCE}


@pytest.mark.parametrize("was_patched", [False, True])
def test_a_retry_stays_on_its_side_of_a_patch_that_it_had_passed(world, define, was_patched):
    def before():
        return world.do("charge"), world.do("ship")

    def after():
        charged = other("charge anew") if current().patched("charge anew") else world.do("charge")
        return charged, current().patched("at the failure") and world.do("ship")

    other = activity(name="other")(world.work)
    run = world.fails(define(after if was_patched else before))
    world.system.register(define(after))
    charge = "charge anew" if was_patched else "charge"
    assert world.retried(run).result() == (charge.upper(), "SHIP")
    assert world.tally() == {charge: ONCE, "ship": SAME_KEY}


@pytest.mark.parametrize("kind", ["loop", "branches"])
def test_work_that_completed_after_the_failure_is_given_the_time_that_it_had(world, kind):
    @activity(name="stamp", retry=NEVER)
    def stamp(name, at):
        return world.work(name)

    def loop():
        errors = []
        for name in ("ship", "charge"):
            try:
                stamp(name, current().now())
            except ConnectionError as error:
                errors.append(error)
        if errors:
            raise ExceptionGroup("some failed", errors)
        return current().now()

    async def branches():
        async def ship():
            return await world.do_async("ship") and await current().aio.now()

        async def charge():
            await current().aio.sleep(1)
            stamp("charge", await current().aio.now())

        shipped, _ = await asyncio.gather(ship(), charge(), return_exceptions=True)
        if isinstance(shipped, Exception):
            raise shipped
        return shipped

    run = world.system.start(workflow(loop if kind == "loop" else branches))
    world.system.advance(3600)
    began = world.system.now
    assert world.retried(run).result() >= began
    assert world.tally() == {"ship": SAME_KEY, "charge": ONCE}


def test_a_completed_step_that_follows_an_undone_one_is_new_even_if_it_had_a_call_undone(world):
    graph = Workflow("order")
    graph.step(lambda ctx: world.book("charge") and len(world.keys["charge"]), name="pay")

    @graph.step(after=["pay"])
    def invoice(ctx):
        return world.work("own"), world.do(f"bill {ctx.result('pay')}"), world.book("seat")

    graph.step(lambda ctx: world.do("ship"), name="ship", after=[invoice])
    assert world.retried(world.fails(graph)).wait().status == "completed"
    assert world.tally().items() >= {"own": NEW_KEY, "bill 2": ONCE, "seat": NEW_KEY}.items()


def test_a_child_that_is_gone_does_not_leave_its_keys_to_one_with_another_input(world):
    names, graph = ["first"], Workflow("order")
    child = workflow(name="child")(lambda name: world.do(name))
    graph.step(lambda ctx: [child(names[-1]), world.do("ship")], name="step", retry=NEVER)
    run = world.fails(graph)
    next(iter(world.system.runs(workflow=child))).delete()
    names.append("second")
    assert world.retried(run).result() == ["SECOND", "SHIP"] and world.tally()["second"] == ONCE


def test_a_call_with_other_arguments_takes_only_the_key_of_the_call_in_its_own_place(world):
    def order():
        errors = []
        for name in ("ship", "bill", "email"):
            try:
                world.do(f"bill {len(errors)}" if name == "bill" else name)
            except ConnectionError as error:
                errors.append(error)
        if errors:
            raise ExceptionGroup("some failed", errors)

    world.down.add("email")
    world.retried(world.fails(workflow(order))).result()
    assert world.tally() == {"ship": SAME_KEY, "bill 1": ONCE, "bill 0": ONCE, "email": SAME_KEY}


def test_a_reworded_call_that_had_failed_keeps_its_key_on_a_path_that_a_retry_took(world):
    def order():
        try:
            world.do("ship")
        except ConnectionError:
            world.do("apologise")
            raise
        return world.do(words[-1])

    words = ["thank"]
    again = world.retried(world.fails(workflow(order)), "thank")
    again.wait()
    words.append("reworded")
    assert world.retried(again).result() == "REWORDED"
    assert world.keys["reworded"] == world.keys["thank"] != world.keys["apologise"]


def test_a_run_from_a_checkpoint_undoes_the_calls_of_the_steps_that_it_skips(world):
    graph = Workflow("order")
    graph.step(lambda ctx: [world.book("charge"), world.book("x" * 100_000)], name="pay")
    graph.step(lambda ctx: [ctx.wait("go"), world.book("ship")], name="ship", after=["pay"])
    (first := world.system.start(graph)).wait()
    with SimulatedSystem() as elsewhere:
        run = elsewhere.start(graph, checkpoint=first.checkpoint())
        run.send("go")
        assert list(run.wait().cleanup) == ["undo:book#3", "undo:book#2", "undo:book"]
        assert world.undone == ["ship", "x" * 100_000, "charge"]
        assert json.loads(run.checkpoint())["steps"] == {}
