"""Pydantic makes a class for each `Page[Item]`, which has no name to be found by."""

import sys

import pytest

PAGES = """
    import sys
    from typing import Generic, TypeVar
    from pydantic import BaseModel
    from perdure import ActorSystem, Retry, Workflow

    T = TypeVar("T")

    class Page(BaseModel, Generic[T]):
        items: list[T]

    class Tree(BaseModel, Generic[T]):
        value: T
        children: "list[Tree[T]]" = []

    class Crate(BaseModel):
        page: "Page[Item]"  # which is not defined yet

    class Item(BaseModel):
        name: str

    class Folder(BaseModel):
        folders: "Page[Folder] | None" = None

    class Shelf(BaseModel):
        page: Page[Item]

    class Names(Page[str]):
        pass

    ItemPage = Page[Item]

    def samples():
        page = Page[Item](items=[{"name": "bolt"}])
        return [
            page,
            Page[list[int]](items=[["1"]]),
            Page[Page[Item]](items=[page]),
            Page[Item | None](items=[None]),
            Page(items=[1]),
            Shelf(page=page),
            Names(items=["nut"]),
            Tree[int](value=1, children=[{"value": "2"}]),
            Folder(folders={"items": [{}]}),
            Crate(page=page),
        ]

    def check(values):
        assert values == samples()
        assert list(map(type, values)) == list(map(type, samples()))
        assert values[8].model_dump() == {"folders": {"items": [{"folders": None}]}}
        assert type(values[0]) is type(values[5].page) is ItemPage

    flow = Workflow("pages")

    @flow.step(retry=Retry(attempts=1))
    def make(ctx):
        check(ctx.input)
        return samples()

    @flow.step(after=make, retry=Retry(attempts=1))
    def use(ctx):
        for values in (ctx.wait("more"), ctx.input, ctx.result(make)):
            check(values)
        return ctx.input

    with ActorSystem("state", [flow], workers=1) as system:
        if sys.argv[1] == "first":
            print(system.start(flow, samples(), id="1").wait(30).status)
        else:
            check(system.run("1").result("make", timeout=30))
            system.run("1").send("more", samples())
            check(system.run("1").result(timeout=30))
            print(system.run("1").status)
"""


def test_generic_models_from_a_script_go_both_ways_and_outlive_a_restart(hosts):
    assert hosts.run(PAGES, "first") == "waiting\n"
    assert hosts.run(PAGES, "second") == "completed\n"


@pytest.mark.skipif(sys.version_info < (3, 12), reason="the syntax came with Python 3.12")
def test_models_with_type_parameters_do_too(hosts):
    script = PAGES.replace("(BaseModel, Generic[T])", "[T](BaseModel)")
    assert hosts.run(script, "first") == "waiting\n"
    assert hosts.run(script, "second") == "completed\n"
