"""Writes `half_way_store.zip`: `python -m tests.compatibility.half_way_store`, at commit 28c3fd9.

Its runs stopped half-way through a journal, in a map's item or in a later round. It is never
written again, because every later release must finish them.
"""

import asyncio
import shutil
import tempfile
import time
import zipfile
from pathlib import Path

from perdure import ActorSystem, Continue, Retry, Workflow
from tests.fixtures.format_1 import DAY, WRITTEN_AT, SystemClock  # its path differs by release
from tests.support import eventually

ARCHIVE = Path(__file__).with_suffix(".zip")
OPTIONS = {"executor": "threads", "retry": Retry(attempts=1)}
CENTURY = 36_500 * DAY
PLACES = ("item", "round")
STOPS = ("timed wait", "sleep", "call", "named call", "gathered waits")
RUN_IDS = [f"{place}, {stop}" for place in PLACES for stop in STOPS]


def workflows(era):
    """Memos and children give back their `era`, "old" or "new"."""

    def child(ctx):
        return era, ctx.wait("go") if ctx.input else None

    async def every_call(ctx):
        aio, stop = ctx.aio, ctx.input
        spawned = [ctx.spawn("child"), ctx.spawn("child")]
        memo = await aio.once("memo", lambda: (era, ctx.idempotency_key, spawned))
        early = await aio.wait("early", timeout=CENTURY)
        await aio.sleep(DAY if stop == "sleep" else 0.001)
        children = [
            await aio.call("child", stop == "call"),
            await aio.call("child", stop == "named call", name="named"),
        ]
        inputs = await asyncio.gather(aio.wait("left"), aio.wait("right"), aio.wait("left"))
        return {
            "memo": memo,
            "key": ctx.idempotency_key,
            "spawned": spawned,
            "children": children,
            "inputs": [early, *inputs],
        }

    async def in_item(ctx, item):
        return await every_call(ctx) if item else await ctx.aio.once("memo", lambda: "first")

    async def in_round(ctx):
        if ctx.round == 0:
            return Continue(await ctx.aio.once("memo", lambda: "first"))
        return [ctx.state, await every_call(ctx)]

    children, items, rounds = Workflow("child"), Workflow("item"), Workflow("round")
    children.step(child, **OPTIONS)
    items.step(lambda ctx: [0, 1], name="numbers", **OPTIONS)
    items.map(in_item, over="numbers", **OPTIONS)
    rounds.step(in_round, **OPTIONS)
    return [children, items, rounds]


def unpack(directory):
    shutil.unpack_archive(ARCHIVE, directory)
    return directory


def fill(directory):
    offset = WRITTEN_AT.timestamp() - time.time()
    SystemClock.now = staticmethod(lambda: time.time() + offset)
    with ActorSystem(directory, workflows("old")) as system:
        for run_id in RUN_IDS:
            place, stop = run_id.split(", ")
            run = system.start(place, stop, id=run_id)
            if stop != "timed wait":
                run.send("early", "early")
            run.send("left", "first left")
        # For each place, one child where it stops at "call", and two at each later stop.
        eventually(lambda: len(list(system.runs(workflow="child"))) == 10)
        eventually(lambda: len(list(system.runs(status="completed"))) == 6)
        eventually(lambda: len(list(system.runs(status="waiting"))) == 14)
        system.compact()


def write(archive):
    with tempfile.TemporaryDirectory() as directory:
        fill(directory)
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as packed:
            for name in ("format", "data.mdb"):
                packed.write(Path(directory, name), name)


if __name__ == "__main__":
    write(ARCHIVE)
    print(f"wrote {ARCHIVE.name}, {ARCHIVE.stat().st_size:,} bytes")
