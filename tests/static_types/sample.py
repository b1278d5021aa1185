"""Read by mypy, and never run. It must refuse the lines marked as errors, and no others."""

from typing import Any, assert_type

from perdure import Call, Client, Context, Retry, Run, Workflow, activity, workflow


@activity
def charge(total: int, currency: str = "EUR") -> str:
    return f"{total} {currency}"


@activity(retry=Retry(attempts=5), timeout=30)
async def weigh(item: str) -> float:
    return len(item)


@workflow
def order(total: int, *, email: str = "") -> str:
    return charge(total)


@workflow(name="quoting")
async def quote(item: str) -> float:
    return await weigh(item)


@workflow
def tidy() -> bool:
    return True


graph = Workflow[int, str]("graph")


class Bank:
    @activity
    def pay(self, total: int) -> str:
        return str(total)


async def direct_calls() -> None:
    assert_type(charge(1, currency="NOK"), str)
    assert_type(order(1, email="a"), str)
    assert_type(await weigh("a"), float)
    assert_type(await quote("a"), float)
    assert_type(Bank().pay(1), str)
    charge("1")  # error
    charge()  # error
    order(1, mail="a")  # error
    await weigh(1)  # error
    await quote(1)  # error
    Bank().pay("1")  # error
    _a: int = charge(1)  # error
    _b: str = await quote("a")  # error
    weigh("a")  # error
    activity(retries=3)  # error


def binding() -> None:
    assert_type(order.bind(1, email="a"), Call[str])
    assert_type(quote.bind("a"), Call[float])
    assert_type(weigh.bind(item="a"), Call[float])
    order.bind("1")  # error
    order.bind()  # error
    quote.bind(1)  # error


def starting(system: Client, either: Workflow[int, str] | str) -> None:
    system.start(either, 1)
    system.start_many(either, [1])
    assert_type(system.start(order.bind(1), id="a", delay=1), Run[str])
    assert_type(system.start(order, 1), Run[str])
    assert_type(system.start(quote, "a"), Run[float])
    assert_type(system.start(charge, 1), Run[str])
    assert_type(system.start(tidy), Run[bool])
    assert_type(system.start(order, checkpoint="{}"), Run[str])
    assert_type(system.start(graph, 1), Run[str])
    assert_type(system.start(graph), Run[str])
    assert_type(system.start(wf="order", input=1), Run[Any])
    assert_type(system.start(quote.bind("a")).result(), float)
    system.start(order, "1")  # error
    system.start(quote, 1)  # error
    system.start(graph, "1")  # error
    system.start(order)  # error
    system.start(tidy, 1)  # error
    system.start(order.bind(1), 1)  # error
    system.start(order.bind(1), ids="a")  # error
    system.start(len, "a")  # error
    _a: int = system.start(order.bind(1)).result()  # error
    _b: str = system.start(quote, "a").result()  # error


def starting_many(system: Client) -> None:
    assert_type(system.start_many(order, [1, 2], ids=["a", "b"]), list[Run[str]])
    assert_type(system.start_many(quote, ["a"]), list[Run[float]])
    assert_type(system.start_many(order.bind(n) for n in range(2)), list[Run[str]])
    assert_type(system.start_many(graph, range(2)), list[Run[str]])
    assert_type(system.start_many("order", [1]), list[Run[Any]])
    system.start_many(order, ["1"])  # error
    system.start_many(order)  # error
    system.start_many([order.bind(1)], [1])  # error
    _a: int = system.start_many([order.bind(1)])[0].result()  # error


async def starting_on_a_loop(system: Client) -> None:
    assert_type(await system.aio.start(order.bind(1)), Run[str])
    assert_type(await system.aio.start(tidy), Run[bool])
    assert_type(await system.aio.start(graph, 1), Run[str])
    assert_type(await system.aio.start_many(quote, ["a"]), list[Run[float]])
    assert_type(await system.aio.start_many([quote.bind("a")]), list[Run[float]])
    run = await system.aio.start(quote, "a")
    assert_type(await run.aio.result(), float)
    await system.aio.start(order, "1")  # error
    await system.aio.start(order)  # error
    await system.aio.start_many(quote, [1])  # error
    await system.aio.start_many(quote)  # error
    _a: str = await run.aio.result()  # error


async def children(ctx: Context) -> None:
    assert_type(ctx.call(order.bind(1), priority=1), str)
    assert_type(ctx.call(quote, "a"), float)
    assert_type(ctx.call(tidy), bool)
    assert_type(ctx.call(graph, 1), str)
    assert_type(await ctx.aio.call(quote.bind("a")), float)
    assert_type(await ctx.aio.call(order, 1), str)
    assert_type(ctx.spawn(order.bind(1), id="a", delay=1), str)
    assert_type(ctx.spawn(quote, "a"), str)
    assert_type(ctx.spawn(tidy), str)
    assert_type(ctx.spawn(graph), str)
    assert_type(ctx.spawn("order", 1), str)
    ctx.call(order, "1")  # error
    ctx.call(order)  # error
    await ctx.aio.call(quote, 1)  # error
    await ctx.aio.call(quote)  # error
    ctx.spawn(order, "1")  # error
    ctx.spawn(order)  # error
    ctx.spawn(order.bind(1), 1)  # error
    _a: int = ctx.call(order, 1)  # error
    _b: str = await ctx.aio.call(quote.bind("a"))  # error
