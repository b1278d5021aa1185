"""Runs that meet changed code: mismatches block them, and patches and aliases let them go on."""

import asyncio
import inspect

import pytest

from perdure import Workflow, activity, current, workflow
from perdure.testing import SimulatedSystem


class Shop:
    """A system with a run of `order` that waits for "go", and the activities that it calls."""

    def __init__(self, system, is_async):
        self.system, self.is_async, self.done = system, is_async, []
        self.charge = self.activity("charge", undo=lambda *_: self.done.append("undo"))
        self.email, self.check = self.activity("email"), self.activity("check")

    def activity(self, name, **options):
        def work(*args):
            self.done.append(name)
            return name, *args

        return activity(name=name, **options)(work)

    def deploy(self, steps, name="order", **options):
        """`steps` is a generator of the calls to make, as (function, arguments...)."""
        charge = self.charge  # so that clean-up finds it

        def plain():
            return charge and [call(*args) for call, *args in steps(current())]

        async def on_a_loop():
            results = []
            for call, *args in steps(current().aio):
                result = charge and call(*args)
                results.append(await result if inspect.isawaitable(result) else result)
            return results

        function = on_a_loop if self.is_async else plain
        self.system.register(workflow(name=name, **options)(function))

    def begin(self, steps):
        self.deploy(steps)
        run = self.system.start("order")
        assert run.wait().status == "waiting"
        return run

    def first_version(self, ctx):
        yield self.charge, 10
        yield self.email, "thanks"
        yield ctx.wait, "go"


@pytest.fixture(params=[False, True], ids=["plain", "async"])
def shop(request):
    with SimulatedSystem() as system:
        yield Shop(system, request.param)


def raises(shop, ctx):
    yield shop.charge, 10
    raise KeyError("a bad deploy")


def returns_early(shop, ctx):
    yield shop.charge, 10


def calls_another(shop, ctx):
    yield shop.check, 10
    yield from shop.first_version(ctx)


def drops_a_call(shop, ctx):
    yield shop.charge, 10
    yield ctx.wait, "go"


def changes_the_kind(shop, ctx):
    yield ctx.sleep, 0


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (raises, "now raises KeyError"),
        (returns_early, "now returns"),
        (calls_another, "activity 'charge' next, but the code now calls activity 'check'"),
        (drops_a_call, "had called activity 'email' next"),
        (changes_the_kind, "now calls sleep"),
    ],
)
def test_a_bad_deploy_blocks_the_run_undoes_nothing_and_can_be_rolled_back(shop, change, reason):
    run = shop.begin(shop.first_version)
    shop.deploy(lambda ctx: change(shop, ctx))
    run.send("go", "went")
    info = run.wait()
    assert info.status == "blocked" and reason in info.reason
    run.resume()
    assert run.wait().status == "blocked"
    shop.deploy(shop.first_version)
    assert run.result() == [("charge", 10), ("email", "thanks"), "went"]
    assert shop.done == ["charge", "email"]


def test_where_only_arguments_differ_a_resume_accepts_the_recorded_answers(shop):
    def reworded(ctx):
        yield shop.charge, 10
        yield shop.email, "thank you"
        yield ctx.wait, "go"
        yield ctx.sleep, 1

    run = shop.begin(shop.first_version)
    shop.deploy(reworded)
    run.send("go")
    assert "resume the run to accept the recorded answers" in run.wait().reason
    shop.deploy(reworded)
    assert run.wait().status == "blocked"
    run.resume()
    assert run.result() == [("charge", 10), ("email", "thanks"), None, None]
    assert shop.done == ["charge", "email"]


def test_a_patch_is_for_runs_that_have_not_passed_it_and_may_be_dropped_later(shop):
    def patched(ctx):
        if current().patched("check first"):
            yield shop.check, 10
        yield from shop.first_version(ctx)
        if current().patched("email twice"):
            yield shop.email, "again"

    def settled(ctx):
        yield shop.check, 10
        yield from shop.first_version(ctx)

    def names(run):
        run.send("go", ["go"])
        return [name for name, *_ in run.result()]

    old, new, later = shop.begin(shop.first_version), shop.begin(patched), shop.begin(patched)
    assert names(old) == ["charge", "email", "go", "email"]
    assert names(new) == ["check", "charge", "email", "go", "email"]
    shop.deploy(settled)
    assert names(later) == ["check", "charge", "email", "go"]


def test_aliases_carry_runs_over_a_rename_of_a_workflow_and_of_an_activity(shop):
    run = shop.begin(shop.first_version)
    shop.email = shop.activity("notify", aliases=["email"])
    shop.deploy(shop.first_version, "purchase", aliases=["order"])
    run.send("go")
    assert run.result() == [("charge", 10), ("email", "thanks"), None]


def test_arguments_that_are_not_plain_data_are_not_compared(shop):
    def steps(ctx):
        yield shop.email, {"b", "a", repr(object())}, object()
        yield ctx.wait, "go"

    shop.email = activity(name="email")(lambda *args: "sent")
    run = shop.begin(steps)
    run.send("go")
    assert run.result() == ["sent", None]


def test_stored_arguments_that_no_longer_fit_block_the_run():
    with SimulatedSystem([workflow(name="order")(lambda total: current().wait("go"))]) as system:
        run = system.start("order", 1)
        run.wait()
        system.register(workflow(name="order")(lambda total, email: current().wait("go")))
        run.send("go")
        assert "give new parameters defaults" in run.wait().reason
        system.register(workflow(name="order")(lambda total, email="": current().wait("go")))
        assert run.wait().status == "completed"


def test_branches_that_are_written_in_another_order_keep_their_answers():
    @activity
    async def price(item):
        return len(item)

    def version(items):
        async def basket():
            prices = await asyncio.gather(*map(price, items))
            await current().aio.wait("go")
            return dict(zip(items, prices, strict=True))

        return workflow(name="basket")(basket)

    with SimulatedSystem() as system:
        run = system.start(version(["fig", "apple"]))
        run.wait()
        system.register(version(["apple", "fig"]))
        run.send("go")
        assert run.result() == {"apple": 5, "fig": 3}


def test_a_name_that_a_step_recorded_for_another_workflow_blocks_the_run():
    card, invoice = (workflow(name=name)(lambda name=name: name) for name in ("card", "invoice"))

    def version(child):
        graph = Workflow("order")
        graph.step(lambda ctx: (ctx.call(child, name="pay"), ctx.wait("go")), name="step")
        return graph

    with SimulatedSystem() as system:
        run = system.start(version(card))
        system.advance(1)
        system.register(version(invoice))
        run.send("go")
        assert "recorded for workflow 'card', but is now made of 'invoice'" in run.wait().reason
        system.register(version(card))
        assert run.result() == ("card", None)
