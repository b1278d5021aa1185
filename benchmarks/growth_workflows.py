"""The workflows whose cost must not grow faster than their work."""

from benchmarks.workflows import FIXED, count_to, item
from perdure import Context, NonRetryable, Queue, Workflow, activity

ONE_A_DAY = Queue("one-a-day", rate=1, per=86_400)


def increment(ctx: Context[int]) -> None:
    ctx.effects.put("total", str(int(ctx.kv.get("total") or 0) + 1))


def spawn_all(ctx: Context[int]) -> int:
    for number in range(ctx.input):
        ctx.spawn(FIXED["single"], number, id=f"child-{number}" if number % 2 else None)
    return ctx.input


def all_but_last(ctx: Context[int], value: int) -> int:
    if value == ctx.input - 1 and ctx.attempt == 1:
        ctx.wait("go")
    return value + 1


def fail(ctx: Context[int]) -> None:
    raise NonRetryable("so that the map is undone")


def call_one(ctx: Context[int], value: int) -> object:
    return ctx.call(FIXED["waiting"], value)


def call_map(ctx: Context[int]) -> object:
    return ctx.call(CALLING_MAP, ctx.input)


@activity(queue=ONE_A_DAY)
def rated(value: int) -> int:
    return value


def call_rated(ctx: Context[int], value: int) -> int:
    return rated(value)


def _map(name: str, function: object, **options: object) -> Workflow:
    workflow = Workflow(name)
    workflow.step(count_to)
    workflow.map(function, over=count_to, name="item", **options)
    return workflow


COUNTING = Workflow.sequence("counting", [increment])
SPAWNING = Workflow.sequence("spawning", [spawn_all])
WAITING_MAP = _map("waiting-map", all_but_last)  # its last item waits for input
CALLING_MAP = _map("calling-map", call_one)  # each item has a child that waits for input
CALLER_OF_MAP = Workflow.sequence("caller-of-map", [call_map])
RATED_MAP = _map("rated-map", item, queue=ONE_A_DAY)
QUEUING_MAP = _map("queuing-map", call_rated)  # each item waits for its activity's queue
UNDONE_MAP = _map("undone-map", item, undo=item)
UNDONE_MAP.step(fail, after="item")
