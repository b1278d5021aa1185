"""The sweep's scenario. Each scene uses some features, and must end the same wherever it crashes.

A scene has an account and workflows of its own, so all of them can also play at once.
"""

import contextlib
from typing import ClassVar

from perdure import PurgeFailed, Queue, Retry, Workflow
from tests.simulation import probe
from tests.simulation.scripts import COUNTER, Script
from tests.simulation.violation import require

RETRY = Retry(2, delay=0.5, crashes=10)
LONG = 300  # for which a scene waits for an outcome


def workflow(name, *scripts, **options):
    """Steps `s0`, `s1` and so on. Each is a script, or a script with its options."""
    built = Workflow(name, **options)
    for position, script in enumerate(scripts):
        script, more = (script, {}) if isinstance(script, Script) else script
        add = built.map if "over" in more else built.step
        add(script, name=f"s{position}", **{"retry": RETRY} | more)
    return built


class Scene:
    workflows = ()
    retention = None

    def __init__(self, world, callers):
        self.world, self.callers = world, callers
        self.name = self.account = type(self).__name__

    def start(self, workflow, suffix="", **options):
        return self.callers.start(workflow, workflow + suffix, self.account, **options)

    def expect(self, found, expected):
        require(found == expected, "scene", "{} got {}, not {}", self.name, found, expected)

    async def ends(self, trail, status):
        self.expect(await self.callers.result(trail, LONG), status)

    async def counted(self, count):
        self.expect(int((await self.callers.read_keys(self.account)).get(COUNTER, 0)), count)


class Graph(Scene):
    """Fan-out and fan-in over a contested key, with a backoff, rounds and a skip."""

    workflows = (
        workflow(
            "graph",
            Script("count progress", "large"),
            (Script("count read", raises=1, reads=("s0",)), {"after": ["s0"]}),
            (Script("count", rounds=3), {"after": ["s0"]}),
            (Script("count", "skip"), {"after": ["s0"]}),
            (Script("count tidy", "succeed"), {"after": ["s1", "s2", "s3"]}),
            (Script("count"), {"after": ["s4"]}),
            max_concurrent=2,
        ),
    )

    async def play(self):
        await self.ends(await self.start("graph"), "completed")
        await self.counted(7)


class Journal(Scene):
    """Memos, sleep, input, a wait that runs out, and a stream."""

    workflows = (workflow("journal", Script("once sleep wait wait_a_while count emit")),)

    async def play(self):
        run = await self.start("journal")
        self.expect(await self.callers.wait(run, LONG), "waiting")
        await self.callers.send(run, "go")
        self.expect(bool(await self.callers.follow(run)), True)
        await self.ends(run, "completed")
        await self.counted(1)


class Children(Scene):
    workflows = (
        workflow("child", Script("count")),
        workflow("parent", Script("call spawn sleep count", child="child")),
    )

    async def play(self):
        await self.ends(await self.start("parent"), "completed")
        family = [t for t in self.world.audit.trails.values() if t.record.account == self.account]
        for member in family:
            await self.ends(member, "completed")
        await self.counted(3)


class ManyChildren(Scene):
    """A parent is cancelled, and cancels its children one commit after another."""

    workflows = (
        workflow("called", Script("count"), (Script("wait"), {"after": ["s0"]})),
        workflow("caller", *[Script("call", child="called")] * 3),
    )

    async def play(self):
        run = await self.start("caller")
        self.expect(await self.callers.result(run, 30), None)
        await self.callers.cancel(run)
        family = [t for t in self.world.audit.trails.values() if t.record.account == self.account]
        for member in family:
            await self.ends(member, "cancelled")
        await self.counted(3)


class ManySpawns(Scene):
    workflows = (
        workflow("spawned", Script("count")),
        workflow("spawner", Script("spawn_many", child="spawned"), Script("count")),
    )

    async def play(self):
        await self.ends(await self.start("spawner"), "completed")
        family = [t for t in self.world.audit.trails.values() if t.record.account == self.account]
        for member in family:
            await self.ends(member, "completed")
        await self.counted(4)


class Saga(Scene):
    """A map and an activity that are undone, though the undo of the bad item fails too."""

    workflows = (
        workflow(
            "saga",
            Script("count reserve", "bad items"),
            (Script("count"), {"over": "s0", "undo": Script("count")}),
            on_finish=Script("count"),
        ),
    )

    async def play(self):
        run = await self.start("saga")
        await self.ends(run, "failed")
        await self.counted(1 + 2 + 2 + 1)


class Restore(Scene):
    """A map that collects errors, a run from its checkpoint, and a retry of its bad item."""

    workflows = (
        workflow(
            "collect",
            Script("count", "bad items"),
            (Script("count"), {"over": "s0", "on_error": "collect"}),
            (Script("count", "fail"), {"after": ["s1"]}),
        ),
    )

    async def play(self):
        run = await self.start("collect")
        await self.ends(run, "failed")
        await self.ends(await self.callers.restore(run, "collect again"), "failed")
        await self.ends(await self.callers.retry(run, "collect once more"), "failed")
        await self.counted(1 + 2 + 3)  # only the last step counts in all three runs


class Repairs(Scene):
    """A step that a person resumes and then settles, and a retry that goes on from its round."""

    workflows = (
        workflow(
            "repairs",
            (Script("count", "give up"), {"retry": Retry(2, crashes=10, exhausted="block")}),
            (Script("count", "fail", rounds=2), {"after": ["s0"]}),
        ),
    )

    async def play(self):
        callers, run = self.callers, await self.start("repairs")
        self.expect(await callers.wait(run, LONG), "blocked")
        await callers.resume(run)
        await callers.retry_now(run)
        await callers.complete_step(run, "s0")
        await self.ends(run, "failed")
        await self.ends(await callers.retry(run, "repairs again"), "failed")
        await self.counted(2 + 1)


class Lines(Scene):
    """A queue with a rate, a serial key and a delay."""

    queue = Queue("lines", concurrency=1, rate=1, per=2)
    workflows = (workflow("lines", (Script("count"), {"queue": queue})),)

    async def play(self):
        first = await self.start("lines", " 1", serial_key="line", delay=1)
        second = await self.start("lines", " 2", serial_key="line", priority=1)
        batch = await self.callers.start_many("lines", ["lines 3", "lines 4"], self.account)
        for run in (first, second, *batch):
            await self.ends(run, "completed")
        await self.counted(4)


class Schedule(Scene):
    workflows = (workflow("tick", Script("count")),)

    async def play(self):
        await self.callers.schedule("minutely", "tick", self.account, missed="all")
        await self.ends(await self.start("tick", delay=130), "completed")
        await self.world.system.unschedule("minutely")
        await self.counted(2 + 1)


class Losses(Scene):
    """A timeout, a lease, a dead worker and missing code."""

    workflows = (
        workflow(
            "losses",
            (Script("count hang"), {"timeout": 4}),
            (Script("count hang"), {"lease": 3}),
            Script("count die"),
            (Script("count lack_code"), {"after": ["s0", "s1", "s2"]}),
        ),
    )

    async def play(self):
        run = await self.start("losses")
        await self.callers.wait(run, LONG)
        await self.callers.resume(run)
        await self.ends(run, "completed")
        await self.counted(4)


class Control(Scene):
    """A pause and a gate, which both stop a deadline; then a cancel, and a deadline that passes."""

    workflows = (
        workflow("held", (Script("wait"), {"undo": Script("count")}), timeout=5),
        workflow("late", Script("wait"), timeout=2),
    )

    async def play(self):
        callers, run = self.callers, await self.start("held")
        self.expect(await callers.wait(run), "waiting")
        await callers.pause(run)
        self.expect(await callers.result(run, 10), None)
        await callers.resume(run)
        await callers.take_gate(self.account)
        for suffix in "123":
            await self.ends(await callers.start("late", f"late {suffix}"), "failed")
        await callers.release_gate(self.account)
        await callers.cancel(run, kill=True)
        await self.ends(run, "cancelled")
        await self.counted(1)


class Purge(Scene):
    """A purge that is refused, then one that kills a step and compacts, beside another account."""

    workflows = (
        workflow("doomed", Script("count emit", "large"), (Script("hang wait"), {"after": ["s0"]})),
        workflow("spared", Script("count")),
    )

    async def play(self):
        callers = self.callers
        spared = await callers.start("spared", "spared", "neighbour")
        doomed = await self.start("doomed")
        await callers.step_result(doomed, "s0")
        await callers.schedule("doomed", "doomed", self.account)
        with contextlib.suppress(PurgeFailed):
            await (await callers.purge(self.account, expect_empty=True)).aio.result()
        await self.counted(1)
        try:
            await (await callers.purge(self.account, compact=True)).aio.result()
        except PurgeFailed as failure:  # a failed write ends a compaction, but the data is gone
            self.expect(failure.error.type, "StorageError")
        self.expect(doomed.gone, True)
        await self.counted(0)
        await self.ends(spared, "completed")
        self.expect((await callers.read_keys("neighbour"))[COUNTER], b"1")


class Crashes(Scene):
    """Each kind of actor crashes with a step in flight."""

    workflows = (workflow("crashes", Script("emit count hang")),)

    async def play(self):
        callers, run = self.callers, await self.start("crashes")
        await anext(probe.handle(self.world.transport, run.record).stream())
        await callers.crash_actor("run/crashes")
        await callers.crash_actor("fences")
        await self.ends(run, "completed")
        await self.counted(1)
        self.world.hook_fails = self._lose_the_hooks_report
        job = await callers.purge(self.account)
        for _ in range(3):
            await callers.crash_actor("purges")
        await job.aio.result()

    def _lose_the_hooks_report(self):
        self.world.crashes_due["fences"], self.world.hook_fails = 1, lambda: False


class CrashLoops(Scene):
    """A run is blocked as its last step ends, and another cannot be rebuilt for a while."""

    workflows = (workflow("loops", Script("emit count hang")),)

    async def play(self):
        cancelled, quarantined = await self.start("loops", " 1"), await self.start("loops", " 2")
        for run in (cancelled, quarantined):
            await anext(probe.handle(self.world.transport, run.record).stream())
        await self.callers.cancel(cancelled)
        for run, crashes in ((cancelled, 9), (quarantined, 11)):
            self.world.crashes_due[run.number] = crashes
            await self.callers.crash_actor(f"run/{run.record.id}")
            await self.callers.result(run, 1)
            await self.callers.resume(run)
        await self.ends(quarantined, "completed")


class Upkeep(Scene):
    """Deleting, compacting and expiry."""

    workflows = (workflow("upkeep", Script("count emit", "large")),)
    retention = 1000

    async def play(self):
        deleted, expiring = await self.start("upkeep", " 1"), await self.start("upkeep", " 2")
        await self.ends(deleted, "completed")
        await self.callers.delete(deleted)
        await self.world.system.compact()
        await self.ends(expiring, "completed")
        await self.counted(2)


class Finding(Scene):
    """Tags, a join and a replacement, with outcomes that are kept for different times."""

    workflows = (workflow("finding", Script("tag wait count")),)
    retention: ClassVar = {"cancelled": 1000, "completed": 2000}

    async def play(self):
        replaced = await self.start("finding", " 1", serial_key="k", delay=LONG)
        run = await self.start("finding", " 2", serial_key="k", busy="replace")
        self.expect(await self.start("finding", " 3", serial_key="k", busy="join"), run)
        await self.ends(replaced, "cancelled")
        await self.callers.send(run, "go")
        await self.ends(run, "completed")
        self.expect(sorted(run.tags), ["by", "input", "kind"])
        await self.callers.find(run, "tag")
        await self.counted(1)


SCENES = Scene.__subclasses__()
