"""Workflows whose steps follow a script, and the generator of random ones.

A run's input is a secret that shows up in all that the run stores, so a purge can be checked by
searching the disk for it. Every value also names the dispatch that made it.
"""

import contextlib
from typing import NamedTuple

from perdure import (
    ActivityFailed,
    Cancel,
    Continue,
    Fail,
    NonRetryable,
    Queue,
    Retry,
    RetryAfter,
    RunCancelled,
    RunFailed,
    Skip,
    Succeed,
    WaitTimeout,
    Workflow,
    activity,
    current,
)
from tests.simulation.workers import CODE_MISSING, WORKER_DIED, pause, running_job

COUNTER = b"count"  # the one key that steps compete for
INPUT_NAMES = "go", "stop"
QUEUES = (
    Queue("narrow", concurrency=1),
    Queue("slow", rate=2, per=3),
    Queue("each", concurrency=1, rate=1, per=2, by="account"),
)
LARGE = "x" * 1500  # too much to be stored inline


class Script(NamedTuple):
    actions: str = ""  # names of `Actions`, in order
    ending: str = "value"
    raises: int = 0  # the attempts that fail first
    rounds: int = 1
    child: str = "leaf"
    reads: tuple = ()

    def __call__(self, ctx, item=None):
        return self._perform(ctx, item)

    async def _perform(self, ctx, item):
        actions = Actions(ctx, self)
        for action in self.actions.split():
            await getattr(actions, action)()
        await pause()
        if ctx.attempt <= self.raises or item == "bad":
            raise ValueError(actions.stamp)
        if ctx.round + 1 < self.rounds:
            return Continue(actions.stamp, delay=ctx.round % 2)
        return ENDINGS[self.ending](actions.stamp)


def _give_up(stamp):
    raise NonRetryable(stamp)


ENDINGS = {
    "value": lambda stamp: stamp,
    "large": lambda stamp: stamp + LARGE,
    "items": lambda stamp: [stamp, "second"],
    "bad items": lambda stamp: [stamp, "bad", "third"],
    "no items": lambda stamp: [],
    "skip": Skip,
    "succeed": Succeed,
    "fail": Fail,
    "cancel": Cancel,
    "give up": _give_up,
}


async def _forget(result, secret):
    await pause()


@activity(retry=Retry(2, delay=0.5), undo=_forget)
async def reserve(secret):
    """Its first attempt fails."""
    await pause()
    stamp = f"{secret} by {running_job.get().token}"
    if current().attempt == 1:
        raise ValueError(stamp)
    return stamp, current().idempotency_key


class Actions:
    def __init__(self, ctx, script):
        self._ctx, self._script, self._job = ctx, script, running_job.get()
        self._job.acted = True
        self._job.saw.append(ctx.idempotency_key)
        self.stamp = f"{ctx.input} by {self._job.token}"

    async def write(self):
        self._ctx.effects.put(f"mark/{self._job.token}", self.stamp)

    async def count(self):
        await self.write()
        self._ctx.effects.put(COUNTER, str(int(await self._ctx.aio.kv.get(COUNTER) or 0) + 1))

    async def tidy(self):
        await self.write()
        async for key, _ in self._ctx.aio.kv.scan("mark/"):
            self._ctx.effects.delete(key)
            break

    async def read(self):
        for step in self._script.reads:
            await self._ctx.aio.result(step, None)

    async def once(self):
        self._job.saw.append(await self._ctx.aio.once("memo", lambda: self.stamp))

    async def reserve(self):
        with contextlib.suppress(ActivityFailed):  # it was lost too often
            self._job.saw.append(await reserve(self._ctx.input))

    async def sleep(self):
        await self._ctx.aio.sleep(2)

    async def wait(self, name="go", timeout=None):
        try:
            self._job.saw.append(await self._ctx.aio.wait(name, timeout))
        except WaitTimeout:
            self._job.saw.append("timed out")

    async def wait_a_while(self):
        await self.wait("stop", 5)

    async def poll(self):
        await self.wait("go", 0)

    async def call(self):
        with contextlib.suppress(RunFailed, RunCancelled):
            self._job.saw.append(await self._ctx.aio.call(self._script.child, self._ctx.input))

    async def spawn(self):
        await self.write()
        self._job.saw.append(self._ctx.spawn(self._script.child, self._ctx.input))

    async def spawn_many(self):
        await self.write()
        for _ in range(3):
            self._job.saw.append(self._ctx.spawn(self._script.child, self._ctx.input))

    async def tag(self):
        await self.write()
        await self._ctx.aio.tag(by=self.stamp)

    async def emit(self):
        self._ctx.emit(self.stamp)

    async def progress(self):
        for done in (1, 2):
            self._ctx.progress(done, 2, self.stamp)
            await pause()

    async def defer(self):
        if self._job.is_first:
            raise RetryAfter(1)

    # These befall only a step's first dispatch.

    async def hang(self):
        self._job.hangs = self._job.is_first
        await pause()

    async def die(self, outcome=WORKER_DIED):
        self._job.fate = outcome if self._job.is_first else None
        await pause()

    async def lack_code(self):
        await self.die(CODE_MISSING)


SIMPLE = ["write", "count", "count", "emit", "progress", "once", "sleep", "tidy", "read", "defer"]
SIMPLE += ["tag"]
WAITS = ["wait", "wait_a_while", "poll"]
RANDOM_ENDINGS = ["value"] * 14 + ["large", "large", "skip", "succeed", "fail", "cancel", "give up"]


def random_workflows(chance):
    """A small one, and one or two that may start it as a child."""
    leaf = _random_workflow(chance, "leaf", chance.randint(1, 2), SIMPLE + WAITS)
    actions = SIMPLE + WAITS + ["call", "spawn", "spawn_many", "reserve"]
    names = ["first", "second"][: chance.randint(1, 2)]
    return [leaf, *(_random_workflow(chance, n, chance.randint(1, 4), actions) for n in names)]


def _random_workflow(chance, name, size, actions):
    def sometimes(share, value):
        return value if chance.random() < share else None

    workflow = Workflow(
        name,
        max_concurrent=sometimes(0.2, chance.randint(1, 2)),
        timeout=sometimes(0.2, chance.choice([3, 20])),
        fail_fast=chance.random() < 0.25,
        on_finish=sometimes(0.25, _random_cleanup(chance)),
    )
    steps = []
    for position in range(size):
        step = f"s{position}"
        options = {
            "name": step,
            "after": [earlier for earlier in steps if chance.random() < 0.5],
            "retry": Retry(
                chance.randint(1, 3),
                delay=0.5,
                crashes=chance.choice([2, 5]),
                exhausted=chance.choice(["fail"] * 5 + ["block"]),
            ),
            "timeout": sometimes(0.2, 4),
            "lease": sometimes(0.15, 3),
            "undo": sometimes(0.3, _random_cleanup(chance)),
            "queue": sometimes(0.3, chance.choice(QUEUES)),
        }
        hangs = ["hang"] * 3 if options["timeout"] or options["lease"] else []
        script = _random_script(chance, actions + hangs, RANDOM_ENDINGS)
        script = script._replace(reads=tuple(options["after"]))
        if chance.random() < 0.15:
            source = Script(ending=chance.choice(["items", "items", "bad items", "no items"]))
            workflow.step(source, name=f"{step} items")
            on_error = chance.choice(["fail", "collect"])
            workflow.map(script, over=f"{step} items", on_error=on_error, **options)
        else:
            workflow.step(script, **options)
        steps.append(step)
    return workflow


def _random_cleanup(chance):
    return _random_script(chance, SIMPLE, ["value", "value", "value", "fail", "cancel", "succeed"])


def _random_script(chance, actions, endings):
    return Script(
        " ".join(dict.fromkeys(chance.choices(actions, k=chance.randint(0, 3)))),
        chance.choice(endings),
        raises=chance.choice([0] * 8 + [1, 2]),
        rounds=chance.choice([1] * 12 + [2, 3]),
    )
