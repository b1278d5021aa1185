"""Values that one deploy stores, and that the next loads with changed classes."""

import json
import os

import pytest

from tests.support import ROOT, Hosts

DEPLOY = """
    import json
    from dataclasses import dataclass, field

    from perdure import ActorSystem, Continue, Retry, RunStatus, UnstorableValue, Workflow
    from tests.runtime.base.changing_classes import NEW, faults, stored, unfillable
    from tests.support import eventually

    @dataclass(frozen=True, slots=True)
    class InScript:  # a worker gets this class by value
        id: int
        if NEW:
            tags: list = field(default_factory=list)
        city: str = ""

    orders, waits = Workflow("orders"), Workflow("waits")

    @orders.step
    def first(ctx):
        return stored(), InScript(1, city="Paris")

    @orders.step(after=[first], retry=Retry(attempts=1))
    def second(ctx):
        if ctx.state is None:
            return Continue(stored())
        memo = ctx.once("memo", stored)
        ctx.wait("go")
        result, in_script = ctx.result(first)
        places = {"input": ctx.input, "result": result, "memo": memo, "state": ctx.state}
        places["sent"] = ctx.wait("value")
        found = {place: faults(value) for place, value in places.items()}
        return found | {"script": [in_script.id, in_script.tags, in_script.city]}

    @waits.step
    def wait(ctx):
        ctx.wait("go")
        return repr(ctx.input)

    def settled(run, status):
        eventually(lambda: run.status is status)
        return run

    with ActorSystem("state", [orders, waits], workers=1) as system:
        if not NEW and not list(system.runs()):
            settled(system.start(orders, stored(), id="order"), RunStatus.WAITING)
            system.run("order").send("value", stored())
            for name, value in unfillable().items():
                settled(system.start(waits, value, id=name), RunStatus.WAITING)
            print("null")
        elif NEW:
            system.run("order").send("go")
            seen = system.run("order").result(timeout=30)
            seen["client"] = faults(system.run("order").result(first)[0])
            for run in system.runs(workflow="waits"):
                system.run(run.id).send("go")
                seen[run.id] = settled(system.run(run.id), RunStatus.BLOCKED).info().reason
            print(json.dumps(seen))
        else:
            print(json.dumps({n: system.run(n).result(timeout=30) for n in unfillable()}))
"""


@pytest.fixture(scope="module")
def deploys(tmp_path_factory):
    """What the new deploy saw, and then the old one when it was brought back."""
    hosts = Hosts(tmp_path_factory.mktemp("deploys"))
    environments = (os.environ | {"PYTHONPATH": str(ROOT), "DEPLOY": d} for d in ("old", "new", ""))
    try:
        return [json.loads(hosts.run(DEPLOY, env=env)) for env in environments][1:]
    finally:
        hosts.end_all()


@pytest.mark.parametrize("place", ["input", "result", "memo", "state", "sent", "client"])
def test_a_value_loads_as_its_changed_class_would_make_it(deploys, place):
    assert deploys[0][place] == []


def test_a_class_of_the_script_itself_may_change_too(deploys):
    assert deploys[0]["script"] == [1, [], "Paris"]


@pytest.mark.parametrize("field", ["zone", "rate", "owner", "size", "unit", "ratio"])
def test_a_field_that_cannot_be_filled_blocks_the_run_until_the_class_is_mended(deploys, field):
    changed, brought_back = deploys
    name = f"Needs{field.title()}"
    assert f"{name} lacks the field {field!r}" in changed[field]
    assert brought_back[field].startswith(f"{name}(")
