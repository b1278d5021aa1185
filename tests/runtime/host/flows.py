"""Workflows that a test and its host processes share. It imports little, as workers import it."""

import os

from perdure import Retry, Workflow

double = Workflow("double")
ask = Workflow("ask")
count = Workflow("count")
whose = Workflow("whose")
ALL = [double, ask, count, whose]


@double.step
def twice(ctx):
    return ctx.input * 2


@ask.step
def answer(ctx):
    return ctx.wait("answer")


@count.step(retry=Retry(crashes=100))
def add(ctx):
    """Counts the runs, and gives each the first two inputs that it was sent."""
    inputs = [ctx.wait("word"), ctx.wait("word")]
    ctx.effects.put("count", str(int(ctx.kv.get("count") or 0) + 1))
    return inputs


@whose.step
def host_pid(ctx):
    return os.getppid()
