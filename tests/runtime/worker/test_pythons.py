"""What differs between versions of Python."""

import sys

import pytest

from tests.support import DEADLINE

LAZY = """
    import functools, sys
    from dataclasses import dataclass, fields
    from typing import TYPE_CHECKING, NamedTuple, TypedDict
    from pydantic import BaseModel
    from perdure import ActorSystem, Workflow

    if TYPE_CHECKING:
        from decimal import Decimal
        from perdure import Context

    @dataclass
    class Line:
        count: int
        price: Decimal | None = None
        parts: list[Line] | None = None

        def total(self) -> Decimal:
            return self.count

    class Point(NamedTuple):
        x: Decimal

    class Options(TypedDict):
        rate: Decimal

    class Plain:
        size: int

    class Order(BaseModel):
        customer: Customer

        def discount(self, rate: Decimal) -> Decimal: ...

    class Customer(BaseModel):
        name: str

    def logged(step):
        @functools.wraps(step)
        def wrapper(*args: Context):
            return step(*args)
        return wrapper

    class Weigh:
        def __call__(self, ctx: Context) -> Decimal:
            return Plain.__annotations__, [field.name for field in fields(Line)]

    @logged
    def build(ctx: Context, count: Decimal = 2, *, x: Decimal = 3) -> Decimal:
        return Line(count).total(), Point(x), Options(rate=4), ctx.input

    def order(ctx: Context, name: Decimal) -> Order:
        return Order(customer={"name": name})

    flow = Workflow("lazy")
    flow.step(build)
    flow.step(functools.partial(order, name="Ann"), name="order")
    flow.step(Weigh(), name="weigh")
    try:
        flow.step(order, name="wrong")
    except TypeError as error:
        print(error)

    with ActorSystem("state", [flow], workers=1) as system:
        run = system.start(flow, Line(1))
        assert run.result(timeout=30) == ({"size": int}, ["count", "price", "parts"])
        assert run.result("build") == (2, Point(3), {"rate": 4}, Line(1))
        assert run.result("order").customer == Customer(name="Ann")
"""


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are lazy from Python 3.14")
def test_annotations_may_name_what_only_a_type_checker_imports(hosts):
    assert "a step must take (ctx), but order takes" in hosts.run(LAZY)


def test_code_lent_by_another_minor_version_is_refused_and_never_loaded(
    system, hosts, directory, tmp_path
):
    follower = """
        import os, sys
        from perdure import ActorSystem, Workflow
        from perdure._worker import shipping

        class Trace:
            def __reduce__(self):
                return os.mkdir, (os.path.abspath("loaded"),)

        trace = Trace()
        shipping.PYTHON = "3.10"
        with ActorSystem(sys.argv[1]) as system:
            system.start(Workflow.sequence("lent", [lambda ctx: trace]), id="lent").wait(30)
    """
    hosts.run(follower, directory)
    info = system.run("lent").wait(DEADLINE)
    assert info.status == "blocked"
    assert "packed by Python 3.10" in info.reason
    assert "worker runs Python {}.{}".format(*sys.version_info) in info.reason
    assert not (tmp_path / "loaded").exists()
