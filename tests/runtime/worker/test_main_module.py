"""Steps and classes that are defined in `__main__`, however that was run."""

import subprocess
import sys
import textwrap

import pytest

from tests.support import DEADLINE

SHOP = """
import enum, os, sys
from dataclasses import dataclass, field
from typing import NamedTuple
from perdure import ActorSystem, Workflow

print("the script runs", flush=True)
VERSION = sys.argv[1]

class Size(enum.Enum):
    SMALL = 1, "S"

    def __init__(self, number, label):
        self.label = label

class Point(NamedTuple):
    x: int

@dataclass(frozen=True)
class Order:
    @dataclass(slots=True)
    class Line:
        size: Size
        at: Point

    lines: list = field(default_factory=list)

    def describe(self):
        return f"{VERSION} {self.lines[0].size.label}"

class Unmentioned:
    def describe(self):
        return VERSION

wf = Workflow("shop")

@wf.step
def take(ctx):
    return Order([Order.Line(Size.SMALL, Point(1))])

@wf.step(after=take)
def ship(ctx):
    ctx.wait("go")
    order = ctx.result(take)
    assert order == take(ctx) and order.lines[0].size is Size.SMALL
    return order, order.describe(), ctx.input.describe(), ctx.input

with ActorSystem("state", [wf]) as system:
    if VERSION == "old":
        print(system.start(wf, Unmentioned(), id="1").wait().status)
    else:
        system.run("1").send("go")
        order, *descriptions, unmentioned = system.run("1").result()
        assert order == take(None) and order.lines[0].size is Size.SMALL
        assert type(unmentioned) is Unmentioned
        print(*descriptions)
"""


@pytest.mark.parametrize("how", ["script", "-c", "stdin"])
def test_steps_and_classes_come_back_as_todays_after_a_restart(hosts, how):
    def run(version):
        if how == "script":
            return hosts.run(SHOP, version)
        source = ["-c", SHOP] if how == "-c" else ["-"]
        host = hosts.launch(sys.executable, *source, version, stdin=subprocess.PIPE)
        return host.communicate(SHOP if how == "stdin" else "", DEADLINE)[0]

    assert run("old") == "the script runs\nwaiting\n"
    assert run("new") == "the script runs\nnew S new\n"


def run(hosts, body):
    """Run `body` beside an open system of one worker, and give the lines that it printed."""
    prelude = """
        import os, threading
        from dataclasses import dataclass
        from perdure import *

        def start(step, input=None, **options):
            wf = Workflow.sequence(step.__name__, [step], retry=Retry(attempts=1))
            return system.start(wf, input, **options)
    """
    return hosts.run(textwrap.dedent(prelude) + textwrap.dedent(body)).splitlines()


def test_a_missing_class_blocks_at_no_cost_until_it_is_registered_again(hosts):
    body = """
        def weigh(ctx):
            return ctx.input.kilos, ctx.attempt

        class Parcel:
            kilos = 1

        wf = Workflow.sequence("weigh", [weigh], retry=Retry(attempts=1, crashes=1))
        with ActorSystem("state") as system:
            system.start(Workflow.sequence("weigh", [weigh], executor="none"), Parcel(), id="1")
        del Parcel

        system = ActorSystem("state", [wf], workers=1)
        info = system.run("1").wait()
        print(info.status, "Parcel" in info.reason)

        class Parcel:
            kilos = 2

        system.register(wf)
        print(system.run("1").result())
    """
    assert run(hosts, body) == ["blocked True", "(2, 1)"]


def test_a_class_that_is_defined_again_reaches_a_warm_worker(hosts):
    body = """
        system = ActorSystem("state", workers=1)
        for number in (1, 2):
            RATE = number

            @dataclass
            class Price:
                def total(self, fixed=number):
                    return fixed

            def bill(ctx):
                return RATE, ctx.input.total(), type(ctx.input)(), os.getpid()

            *bill, pid = start(bill, Price()).result()
            assert bill == [number, number, Price()]
            print(pid)
    """
    first, second = run(hosts, body)
    assert first == second


def test_classes_with_slots_keep_them_in_a_worker(hosts):
    body = """
        class Base:
            __slots__ = ("__hidden", "__weakref__")

            def hidden(self, *new):
                [self.__hidden] = new or [self.__hidden]
                return self.__hidden

        class One(Base):
            __slots__ = "only"

        @dataclass(slots=True, frozen=True)
        class Frozen:
            size: int = 3

        def step(ctx):
            one = One()
            one.only = one.hidden(ctx.input.hidden() + 1)
            return one, Frozen(), hasattr(one, "__dict__")

        base = Base()
        base.hidden(1)
        system = ActorSystem("state")
        one, *rest = start(step, base).result()
        print(one.only, one.hidden(), *rest)
    """
    assert run(hosts, body) == ["2 2 Frozen(size=3) False"]


def test_an_unpicklable_global_is_named_before_anything_runs(hosts):
    body = """
        cache_lock = threading.Lock()

        def helper():
            return [cache_lock for _ in range(1)]

        def step(ctx):
            helper()

        system = ActorSystem("state")
        try:
            start(step)
        except InvalidWorkflow as error:
            print(error)
        print(list(system.runs()))
    """
    message, runs = run(hosts, body)
    assert "'cache_lock', which helper uses, cannot be pickled" in message
    assert runs == "[]"


def test_a_msgspec_struct_is_refused_rather_than_sent_without_its_fields(hosts):
    body = """
        import msgspec

        class Sale(msgspec.Struct):
            product: str

        def step(ctx):
            return Sale("tea")

        system = ActorSystem("state")
        try:
            start(step)
        except InvalidWorkflow as error:
            print(error)
    """
    [message] = run(hosts, body)
    assert message.endswith("move the msgspec.Struct Sale to a module")


def test_a_msgspec_struct_as_the_input_blocks_the_run_with_the_same_advice(hosts):
    body = """
        import msgspec

        class Sale(msgspec.Struct):
            product: str

        def step(ctx):
            return ctx.input.product

        system = ActorSystem("state")
        info = start(step, Sale("tea")).wait()
        print(info.status, info.reason)
    """
    [line] = run(hosts, body)
    assert line.startswith("blocked")
    assert "move the msgspec.Struct Sale to a module" in line


def test_a_traceback_shows_the_scripts_name_and_source(hosts):
    body = """
        def step(ctx):
            raise ValueError("declined")

        system = ActorSystem("state")
        print(start(step).wait().steps["step"].error.traceback)
    """
    _, place, source, *_ = run(hosts, body)
    assert 'host_0.py", line' in place
    assert source.strip() == 'raise ValueError("declined")'


def test_later_code_undoes_neither_worker_init_nor_a_steps_own_globals(hosts):
    body = """
        model, pools, connection = None, {}, None

        def open_pools():
            pools["db"] = "open"

        def set_up():
            global model
            model = "{}!".format
            open_pools()

        def first(ctx):
            global connection
            connection = "connected"
            return model("first"), pools

        def second(ctx):
            return model("second"), pools, connection

        system = ActorSystem("state", workers=1, worker_init=set_up)
        print(*start(first).result())
        print(*start(second).result())
    """
    assert run(hosts, body) == ["first! {'db': 'open'}", "second! {'db': 'open'} connected"]


def test_a_step_hands_a_function_of_the_script_to_a_forked_pool(hosts):
    body = """
        import multiprocessing

        @dataclass
        class Square:
            area: int

        def square(side):
            return Square(side * side)

        def step(ctx):
            with multiprocessing.get_context("fork").Pool(2) as pool:
                return pool.map(square, [2, 3])

        system = ActorSystem("state")
        print(start(step).result())
    """
    assert run(hosts, body) == ["[Square(area=4), Square(area=9)]"]


def test_a_step_of_a_package_run_with_dash_m_imports_its_siblings(hosts, tmp_path):
    source = """
        from perdure import ActorSystem, Retry, Workflow

        def step(ctx):
            from .prices import TEA
            return TEA, __debug__

        with ActorSystem("state") as system:
            print(*system.start(Workflow.sequence("w", [step], retry=Retry(attempts=1))).result())
    """
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/__main__.py").write_text(textwrap.dedent(source))
    (tmp_path / "shop/prices.py").write_text("TEA = 3")
    host = hosts.launch(sys.executable, "-O", "-m", "shop")
    assert host.communicate(timeout=DEADLINE)[0] == "3 False\n"
