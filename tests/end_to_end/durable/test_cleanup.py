"""`undo` and `on_finish`."""

import threading
import time

import pytest

from perdure import Cancel, Fail, RunCancelled, Succeed, Workflow
from tests.end_to_end.durable.support import NEVER, QUICKLY, closed, failure_of, reaches, result_of
from tests.support import eventually


def nothing(ctx):
    return None


def declines(ctx):
    raise ValueError("declined")


class Saga:
    """A workflow on threads, whose steps note it when they are undone."""

    def __init__(self, **options):
        self.wf = Workflow("saga", **options)
        self.undone = []

    def step(self, name, function=nothing, **options):
        defaults = {"undo": self.note, "retry": NEVER, "executor": "threads"}
        self.wf.step(function, name=name, **defaults | options)

    def note(self, ctx):
        self.undone.append(ctx.step)


def test_undo_runs_in_reverse_for_every_step_that_was_dispatched(system):
    saga = Saga()
    saga.step("first")
    saga.step("no undo", after="first", undo=None)
    saga.step("left", after="no undo")
    saga.step("right", after="no undo")
    saga.step("fails", declines, after=["left", "right"])
    saga.step("never began", after="fails")
    run = system.start(saga.wf)
    assert failure_of(run).step == "fails"
    assert saga.undone in (["fails", "left", "right", "first"], ["fails", "right", "left", "first"])
    assert run.info().cleanup["undo:never began"].status == "skipped"


@pytest.mark.parametrize(
    ("ending", "status", "undone"),
    [
        ("fine", "completed", []),
        (Succeed("early"), "completed", []),
        (Fail("no"), "failed", ["last", "first"]),
        (Cancel("no"), "cancelled", ["last", "first"]),
    ],
)
def test_undo_runs_only_if_the_run_fails_or_is_cancelled(system, ending, status, undone):
    saga = Saga()
    saga.step("first")
    saga.step("last", lambda ctx: ending, after="first")
    assert (closed(system.start(saga.wf)).status, saga.undone) == (status, undone)


def test_undo_sees_the_result_if_there_is_one_and_commits_effects(system, form):
    wf = Workflow("order")

    @form
    async def refund(ctx):
        await ctx.aio.sleep(0)
        result = await ctx.aio.result(ctx.step, "absent")
        ctx.effects.put(ctx.step, f"{result}, {ctx.outcome.status}")

    wf.step(lambda ctx: "receipt", name="paid", undo=refund)
    wf.step(declines, after="paid", undo=refund, retry=NEVER)
    failure_of(system.start(wf))
    assert dict(system.kv.scan()) == {b"paid": b"receipt, failed", b"declines": b"absent, failed"}


def test_a_step_that_timed_out_is_undone(system, signals):
    wf = Workflow("order")

    @wf.step(timeout=0.2, retry=NEVER, undo=lambda ctx: signals.set("refund"))
    def charge(ctx):
        time.sleep(600)

    assert failure_of(system.start(wf)).error.type == "StepTimeout"
    assert signals.count("refund") == 1


def test_undo_waits_until_the_executions_of_a_cancelled_run_have_ended(system):
    saga, began, may_end = Saga(), threading.Event(), threading.Event()

    def charge(ctx):
        began.set()
        may_end.wait(30)
        saga.undone.append("the charge ended")

    saga.step("charge", charge)
    run = system.start(saga.wf)
    assert began.wait(30) and run.cancel("changed my mind")
    with pytest.raises(TimeoutError):
        run.result(timeout=0.05)
    assert (run.status, saga.undone) == ("cancelled", [])

    may_end.set()
    with pytest.raises(RunCancelled, match="changed my mind"):
        result_of(run)
    assert saga.undone == ["the charge ended", "charge"]


def test_a_run_that_outlasts_its_timeout_is_undone(system, clock):
    saga = Saga(timeout=60)
    saga.step("waits", lambda ctx: ctx.wait("never"))
    run = reaches(system.start(saga.wf), "waiting")
    clock.advance(60)
    assert failure_of(run).error.type == "WorkflowTimeout"
    assert saga.undone == ["waits"]


def test_a_run_that_never_began_has_nothing_to_undo_but_still_finishes(system):
    saga = Saga(on_finish=lambda ctx: ctx.effects.put("finished", ctx.outcome.status))
    saga.step("first")
    run = system.start(saga.wf, delay=600)
    run.cancel()
    closed(run)
    assert (saga.undone, system.kv.get("finished")) == ([], b"cancelled")


def test_undo_retries_under_a_key_of_its_own(system):
    saga, keys = Saga(), []

    def refund(ctx):
        keys.append(ctx.idempotency_key)
        if ctx.attempt == 1:
            raise OSError("try again")

    saga.step("charge", lambda ctx: Fail(ctx.idempotency_key), undo=refund, retry=QUICKLY)
    run = system.start(saga.wf)
    charge_key = failure_of(run).error.message
    assert keys[0] == keys[1] != charge_key
    assert [failure.undo for failure in run.failures()] == [False]


def test_failed_clean_up_shows_in_failures_and_stops_nothing(system):
    saga = Saga(on_finish=lambda ctx: Fail("no mail"))
    saga.step("first")
    saga.step("second", after="first", undo=lambda ctx: 1 / 0)
    saga.step("third", declines, after="second")
    run = system.start(saga.wf)
    assert failure_of(run).error.message == "declined"
    assert saga.undone == ["third", "first"]
    assert [(f.step, f.undo, f.error.type) for f in run.failures()] == [
        ("third", False, "ValueError"),
        ("second", True, "ZeroDivisionError"),
        ("on_finish", False, "Fail"),
    ]


def test_each_dispatched_item_of_a_map_is_undone_before_what_came_first(system):
    saga = Saga()
    saga.step("seats", lambda ctx: [2, 0, 1])

    def release(ctx, seat):
        saga.undone.append(seat)
        return 1 / (seat - 1)

    saga.wf.map(
        lambda ctx, seat: 1 / seat,
        name="book",
        over="seats",
        undo=release,
        retry=NEVER,
        executor="threads",
    )
    run = system.start(saga.wf)
    failure_of(run)
    assert (sorted(saga.undone[:3]), saga.undone[3:]) == ([0, 1, 2], ["seats"])
    assert [(f.item, f.undo) for f in run.failures()] == [(1, False), (2, True)]


def test_undo_may_call_a_child(open_system):
    refund = Workflow("refund")
    refund.step(lambda ctx: ctx.effects.put("refunded", ctx.input), name="pay", executor="threads")
    saga = Saga()
    saga.step("charge", declines, undo=lambda ctx: ctx.call(refund, "42"))
    system = open_system(refund)
    failure_of(system.start(saga.wf))
    assert system.kv.get("refunded") == b"42"


def test_clean_up_cannot_wait_for_input(system):
    saga = Saga()
    saga.step("charge", declines, undo=lambda ctx: ctx.wait("permission"))
    run = system.start(saga.wf)
    failure_of(run)
    assert "a clean-up step cannot wait" in run.failures()[-1].error.message


def test_on_finish_runs_last_with_the_outcome_however_the_run_ended(system, signals, form):
    @form
    async def report(ctx):
        ended = ctx.outcome
        seen = await ctx.aio.result("work", "no result")
        error = ended.error and ended.error.message
        signals.set(ctx.run_id, (str(ended.status), ended.result, ended.step, error, seen))
        if ended.status == "cancelled":
            signals.set("reason", ended.reason)

    wf = Workflow("job", on_finish=report)

    @wf.step(retry=NEVER, undo=lambda ctx: signals.set(ctx.run_id, "undo"))
    def work(ctx):
        assert ctx.outcome is None
        return {"good": lambda: 42, "bad": lambda: declines(ctx)}[ctx.wait("how")]()

    good, bad, stopped = (system.start(wf, id=id) for id in ("good", "bad", "stopped"))
    good.send("how", "good")
    bad.send("how", "bad")
    reaches(stopped, "waiting").cancel("enough")

    assert result_of(good) == 42
    assert signals.values("good") == ["('completed', 42, None, None, 42)"]
    failure_of(bad)
    assert signals.values("bad") == ["undo", "('failed', None, 'work', 'declined', 'no result')"]
    closed(stopped)
    assert signals.values("stopped") == ["undo", "('cancelled', None, None, None, 'no result')"]
    assert signals.values("reason") == ["enough"]


@pytest.mark.parametrize("ending", [Fail("no"), Cancel("no"), Succeed("other")])
def test_on_finish_cannot_change_the_outcome(system, ending):
    saga = Saga(on_finish=lambda ctx: ending)
    saga.step("work", lambda ctx: 42)
    run = system.start(saga.wf)
    assert (result_of(run), run.status, saga.undone) == (42, "completed", [])


def test_clean_up_waits_for_its_code_after_a_restart(open_system):
    saga = Saga()
    saga.step("waits", lambda ctx: ctx.wait("never"))
    with open_system() as system:
        reaches(system.start(saga.wf, id="run"), "waiting")
    system = open_system()
    run = system.run("run")
    run.cancel()
    assert "not registered" in eventually(lambda: run.info().reason)
    system.register(saga.wf)
    closed(run)
    assert saga.undone == ["waits"]


def test_undo_and_on_finish_survive_kills_like_any_step(crashing_host, signals):
    host = crashing_host("""
        def note(ctx):
            name = ctx.step if ctx.step == "on_finish" else f"undo {ctx.step}"
            signals.set("order", name)
            hang_once(name)

        wf = Workflow("saga", on_finish=note)
        workflows, begin = [wf], lambda system: system.start(wf, id="run")
        wf.step(lambda ctx: None, name="reserve", undo=note)
        wf.step(lambda ctx: Fail("declined"), name="charge", after="reserve", undo=note)
    """)
    for name in ("undo charge", "undo reserve", "on_finish"):
        host.kill_at(name)
    assert "declined" in host.finish()
    assert signals.values("order") == 2 * ["undo charge"] + 2 * ["undo reserve"] + 2 * ["on_finish"]


def test_a_step_whose_host_was_killed_is_undone_though_it_never_ran_again(
    crashing_host, signals, open_system
):
    crashing_host("""
        wf = Workflow("saga")
        workflows, begin = [wf], lambda system: system.start(wf, id="run")
        wf.step(lambda ctx: hang_once("charge"), name="charge", undo=print)
    """).kill_at("charge")
    saga, system = Saga(), open_system()
    saga.step("charge")
    system.run("run").cancel()
    system.register(saga.wf)
    closed(system.run("run"))
    assert saga.undone == ["charge"]
