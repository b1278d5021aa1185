"""The load for real faults: transfers between KV balances, and the audit of what they left.

Steps and hosts append to one trail outside the store, which so gives the order of all they did.
"""

import asyncio
import os
import random
from collections import Counter, defaultdict
from pathlib import Path

from perdure import Retry, Workflow
from tests.support import DEADLINE

BALANCES = 12
STEPS = ("debit", "credit", "receipt")


class Trail:
    def __init__(self, path):
        self.path = Path(path)
        self.path.touch()

    def note(self, *words):
        with open(self.path, "ab", buffering=0) as file:  # one write, which no kill can split
            file.write(f"{' '.join(map(str, words))}\n".encode())

    def size(self):
        return self.path.stat().st_size

    def read(self):
        return [tuple(line.split()) for line in self.path.read_text().splitlines()]

    def subjects(self, verb):
        return [words[1] for words in self.read() if words[0] == verb]


def terms(run_id):
    """The balance that a transfer takes from, the one that it pays into, and the amount."""
    chance = random.Random(run_id)
    source, target = chance.sample(range(BALANCES), 2)
    return f"balance/{source}", f"balance/{target}", chance.randrange(1, 1000)


def add(ctx, key, amount):
    ctx.effects.put(key, str(int(ctx.kv.get(key) or 0) + amount))


def transfers(trail, **options):
    """Between its first two steps the money is in transit, so the total is zero at every commit."""

    def debit(ctx):
        trail.note("ran", ctx.run_id, "debit", os.getpid())
        source, _, amount = terms(ctx.run_id)
        add(ctx, source, -amount)
        add(ctx, f"transit/{ctx.run_id}", amount)

    async def credit(ctx):
        trail.note("ran", ctx.run_id, "credit", os.getpid())
        _, target, amount = terms(ctx.run_id)
        await ctx.aio.wait("approval")
        await asyncio.sleep(0)
        for key, change in [(target, amount), (f"transit/{ctx.run_id}", -amount)]:
            ctx.effects.put(key, str(int(await ctx.aio.kv.get(key) or 0) + change))

    def receipt(ctx):
        trail.note("ran", ctx.run_id, "receipt", os.getpid())
        return ctx.input

    retry = Retry(attempts=1, crashes=1_000)
    return Workflow.sequence("transfer", [debit, credit, receipt], retry=retry, **options)


def memo(run_id):
    """Some are stored inline, and some apart."""
    return run_id * random.Random(run_id).choice([1, 1, 1, 500])


def begin(system, workflow, trail, run_id):
    run = system.start(workflow, memo(run_id), id=run_id)
    trail.note("started", run_id)
    run.send("approval", id="approval")
    trail.note("approved", run_id)
    return run


def finish(run, trail):
    for step in STEPS:
        run.result(step, timeout=DEADLINE)
        trail.note("settled", run.id, step)
    assert run.result(timeout=DEADLINE) == memo(run.id)
    trail.note("completed", run.id)


def finish_all(system, trail):
    """Only an approval that was never acknowledged is sent again."""
    approved, completed = set(trail.subjects("approved")), set(trail.subjects("completed"))
    for run in system.runs():
        if run.id not in approved:
            run.send("approval", id="approval")
        if run.id not in completed:
            finish(run, trail)


def audit(system, trail):
    """Check a store at rest against the trail, and count its completed transfers."""
    steps = {run.id: run.info().steps for run in system.runs()}
    settled = set()
    for verb, *subject in trail.read():
        if verb == "started":
            assert subject[0] in steps, f"the acknowledged start of {subject[0]} is lost"
        elif verb == "settled":
            run_id, step = subject
            assert steps[run_id][step].status == "completed", f"{step} of {run_id} is undone"
            settled.add((run_id, step))
        elif verb == "ran":
            assert tuple(subject[:2]) not in settled, f"{subject} ran after it had settled"

    expected = defaultdict(int)
    for run_id, its in steps.items():
        source, target, amount = terms(run_id)
        transit = f"transit/{run_id}"
        for step, giver, taker in [("debit", source, transit), ("credit", transit, target)]:
            if its[step].status == "completed":
                expected[giver] -= amount
                expected[taker] += amount
    found = {key.decode(): int(value) for key, value in system.kv.scan()}
    assert sum(found.values()) == 0, "money was made or lost"
    assert found == expected, "an effect is missing, or landed twice"
    return sum(its["receipt"].status == "completed" for its in steps.values())


def executions(trail):
    return Counter(words[1:3] for words in trail.read() if words[0] == "ran")
