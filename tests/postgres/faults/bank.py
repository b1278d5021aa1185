"""The load: transfers as graphs and as workflow functions, and the audit of what they left.

The terms and the trail are those of `tests.faults.bank`. Every execution returns a receipt of its
own, so that an outcome which was replaced by that of another execution shows.
"""

import asyncio
import contextlib
import os
import random
import secrets
import socket
import time
from collections import Counter, defaultdict

from perdure import Retry, RunEnded, Workflow, activity, current, workflow
from tests.faults.bank import Trail, add, memo, terms

TRAIL_VARIABLE = "BANK_TRAIL"
RETRY = Retry(attempts=1, crashes=1_000)
LONGEST_STEP = 0.05  # so that a fault finds steps under way


def begin_step(step):
    """Gives the execution's receipt, and how long it takes."""
    receipt = secrets.token_hex(4)
    Trail(os.environ[TRAIL_VARIABLE]).note(
        "ran", current().run_id, step, socket.gethostname(), receipt
    )
    return receipt, random.uniform(0, LONGEST_STEP)


def move(step):
    ctx = current()
    receipt, seconds = begin_step(step)
    time.sleep(seconds)
    for key, change in changes(ctx.run_id, step):
        add(ctx, key, change)
    return receipt


def changes(run_id, step):
    source, target, amount = terms(run_id)
    transit = f"transit/{run_id}"
    giver, taker = (source, transit) if step == "debit" else (transit, target)
    return [(giver, -amount), (taker, amount)]


graph = Workflow("graph")


@graph.step(name="debit", retry=RETRY)
def debit_step(ctx):
    return move("debit")


@graph.step(name="credit", after=["debit"], retry=RETRY)
async def credit_step(ctx):
    await ctx.aio.wait("approval")
    receipt, seconds = begin_step("credit")
    await asyncio.sleep(seconds)
    for key, change in changes(ctx.run_id, "credit"):
        ctx.effects.put(key, str(int(await ctx.aio.kv.get(key) or 0) + change))
    return receipt


@graph.step(after=["debit", "credit"], retry=RETRY)
def statement(ctx):
    return ctx.input, ctx.result("debit"), ctx.result("credit")


@activity(retry=RETRY)
def debit():
    return move("debit")


@activity(retry=RETRY)
def credit():
    return move("credit")


@workflow(retry=RETRY)
def function(text):
    debited = debit()
    current().wait("approval")
    return text, debited, credit()


WORKFLOWS = [graph, function]


def receipts(run, timeout):
    text, debited, credited = run.result(timeout=timeout)
    assert text == memo(run.id), f"{run.id} has another input"
    return {"debit": debited, "credit": credited}


def audit(system, trail, ordered, timeout):
    """Finish what dead replicas left, check the store against the trail, and count what was done.

    `ordered` has the ids in the table whose rows were written together with starts `within`.
    """
    approved = set(trail.subjects("approved"))
    runs = {run.id: run for run in system.runs()}
    for run in runs.values():
        if run.id not in approved:
            trail.note("approving", run.id)
            with contextlib.suppress(RunEnded):  # one that was never acknowledged has arrived
                run.send("approval")
    try:
        results = {id: receipts(run, timeout) for id, run in runs.items()}
    except TimeoutError as error:
        raise AssertionError(f"a transfer never finished: {error}") from None

    assert not (lost := set(trail.subjects("started")) - set(runs)), f"the starts {lost} are lost"
    joined = set(trail.subjects("ordering"))
    assert joined & set(runs) == ordered, "a start did not go the way of its transaction"
    _check_executions(trail, results)
    _check_balances(system, runs)
    sent, tally = Counter(trail.subjects("approving")), Counter()
    for id, run in runs.items():
        info = run.info()
        arrived = 1 + info.unread.get("approval", 0)
        assert arrived <= sent[id], f"{id} got {arrived} approvals of {sent[id]}"
        tally[f"transfers by {info.workflow}"] += 1
    tally["starts within a transaction"] = len(ordered)
    tally["calls repeated after an error"] = len(trail.subjects("repeating"))
    tally["compactions"] = len(trail.subjects("compacted"))
    tally["executions"] = len(trail.subjects("ran"))
    return tally


def _check_executions(trail, results):
    """Only a replica that was frozen may begin a step that has settled: it cannot know yet."""
    settled, frozen, ran = set(), set(), set()
    for verb, *words in trail.read():
        if verb == "settled":
            run_id, step, receipt = words
            assert results[run_id][step] == receipt, f"{step} of {run_id} got another outcome"
            settled.add((run_id, step))
        elif verb == "ran":
            run_id, step, replica, receipt = words
            is_late = (run_id, step) in settled and replica not in frozen
            assert not is_late, f"{step} of {run_id} ran on {replica} after it had settled"
            ran.add((run_id, step, receipt))
        elif verb == "frozen":
            frozen.add(words[0])
        elif verb == "steady":
            frozen.clear()
    recorded = {(id, step, receipt) for id, its in results.items() for step, receipt in its.items()}
    assert recorded <= ran, f"the outcomes {recorded - ran} are of no execution"


def _check_balances(system, run_ids):
    expected = defaultdict(int)
    for run_id in run_ids:
        for key, change in [*changes(run_id, "debit"), *changes(run_id, "credit")]:
            expected[key] += change
    found = {key.decode(): int(value) for key, value in system.kv.scan()}
    assert sum(found.values()) == 0, "money was made or lost"
    assert found == expected, "an effect is missing, or landed twice"
