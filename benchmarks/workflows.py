"""The workflows that Perdure runs. Every worker imports this module, so it stays light.

A step does next to nothing, but it passes a value on, so a result proves that all steps ran.
"""

import time
from collections.abc import Callable
from functools import cache

from benchmarks.engines import hold
from perdure import Context, Continue, Queue, Workflow


def first(ctx: Context[int]) -> int:
    return ctx.input + 1


def first_held(ctx: Context[int]) -> int:
    hold()
    return ctx.input + 1


def second(ctx: Context[int]) -> int:
    return ctx.result("first") + 1


def third(ctx: Context[int]) -> int:
    return ctx.result("second") + 1


def reverse_input(ctx: Context[bytes]) -> bytes:
    return ctx.input[::-1]


def reverse_again(ctx: Context[bytes]) -> bytes:
    return ctx.result(reverse_input)[::-1]


def reverse_last(ctx: Context[bytes]) -> bytes:
    return ctx.result(reverse_again)[::-1]


def link(ctx: Context[int]) -> int:
    index = int(ctx.step)
    return ctx.result(str(index - 1)) + 1 if index else 1


def branch(ctx: Context[int]) -> int:
    return int(ctx.step) + 1


def join(ctx: Context[int]) -> int:
    return sum(ctx.result(str(index)) for index in range(ctx.input))


def count_to(ctx: Context[int]) -> list[int]:
    return list(range(ctx.input))


def item(ctx: Context[int], value: int) -> int:
    return value + 1


def add_up(ctx: Context[int]) -> int:
    return sum(ctx.result(item))


def add_one(value: int) -> int:
    return value + 1


def record_calls(ctx: Context[int]) -> int:
    value = 0
    for index in range(ctx.input):
        value = ctx.once(str(index), add_one, value)
    return value


def go_round(ctx: Context[int]) -> object:
    rounds = (ctx.state or 0) + 1
    return rounds if rounds == ctx.input else Continue(rounds)


def wait_for_input(ctx: Context[int]) -> int:
    return ctx.input + ctx.wait("go")


def burn_cpu(ctx: Context[int]) -> int:
    total = 0
    for number in range(ctx.input):
        total += number
    return total


async def sleep(ctx: Context[float]) -> float:
    import asyncio  # here, so that the other workloads do not pay for it

    await asyncio.sleep(ctx.input)
    return ctx.input


def nap(ctx: Context[float]) -> float:
    time.sleep(ctx.input)
    return ctx.input


def naps(name: str, count: int) -> Workflow:
    workflow = Workflow(name)
    for index in range(count):
        workflow.step(nap, name=str(index), after=[str(index - 1)] if index else [])
    return workflow


def three_steps(name: str, head: Callable[[Context[int]], int]) -> Workflow:
    workflow = Workflow(name)
    workflow.step(head, name="first")
    workflow.step(second, after=["first"])
    workflow.step(third, after=["second"])
    return workflow


@cache
def chain(size: int) -> Workflow:
    workflow = Workflow(f"chain-{size}")
    for index in range(size):
        workflow.step(link, name=str(index), after=[str(index - 1)] if index else [])
    return workflow


@cache
def fan_out(size: int) -> Workflow:
    workflow = Workflow(f"fan-out-{size}")
    names = [str(index) for index in range(size)]
    for name in names:
        workflow.step(branch, name=name)
    workflow.step(join, after=names)
    return workflow


def map_items() -> Workflow:
    workflow = Workflow("map")
    workflow.step(count_to)
    workflow.map(item, over=count_to)
    workflow.step(add_up, after=[item])
    return workflow


FIXED = {
    workflow.name: workflow
    for workflow in [
        Workflow.sequence("single", [first]),
        three_steps("triple", first),
        three_steps("held", first_held),
        Workflow.sequence("relay", [reverse_input, reverse_again, reverse_last]),
        Workflow.sequence("once", [record_calls]),
        Workflow.sequence("loop", [go_round]),
        Workflow.sequence("waiting", [wait_for_input]),
        Workflow.sequence("burning", [burn_cpu]),
        Workflow.sequence("sleeping", [sleep]),
        naps("nap", 1),
        naps("three-naps", 3),
        map_items(),
    ]
}
RATED = Workflow.sequence("rated", [first], queue=Queue("daily", rate=1, per=86_400))
SIZED = {"chain": chain, "fan_out": fan_out}
