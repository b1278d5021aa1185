"""Steps written once and run in both forms, a wall clock to set, and hosts to kill."""

import functools
import itertools
import signal
import textwrap
from datetime import datetime

import pytest

from perdure import Retry, RunFailed, Workflow
from tests.support import DEADLINE, eventually

QUICKLY = Retry(attempts=3, delay=0)
NEVER = Retry(attempts=1)


def as_plain(body):
    """Make a plain step of an async one: each `await ctx.aio.x()` becomes `ctx.x()`."""

    @functools.wraps(body)
    def step(ctx, *item):
        try:
            body(_PlainContext(ctx), *item).send(None)
        except StopIteration as stop:
            return stop.value
        raise AssertionError("the body awaited something other than ctx.aio")

    return step


def as_async(body):
    return body


class _PlainContext:
    def __init__(self, ctx):
        self._ctx = ctx
        self.aio = _BlockingCalls(ctx)

    def __getattr__(self, name):
        return getattr(self._ctx, name)


class _BlockingCalls:
    def __init__(self, ctx):
        self._ctx = ctx

    def __getattr__(self, name):
        async def call(*args, **kwargs):
            return getattr(self._ctx, name)(*args, **kwargs)

        return call


class WallClock:
    """All but stands still until it is moved: each reading is ten microseconds after the last."""

    def __init__(self):
        self.set("2031-01-01T00:00Z")

    def now(self):
        return self._base + next(self._readings) * 1e-5

    def set(self, when):
        self._readings = itertools.count(1)
        self._base = at(when).timestamp()

    def advance(self, seconds):
        self._base += seconds


def at(when):
    return datetime.fromisoformat(when)


def workflow_of(function, **options):
    """A workflow of one step, which runs on a thread unless told otherwise."""
    wf = Workflow(function.__name__)
    wf.step(function, **{"executor": "threads", "retry": NEVER} | options)
    return wf


def result_of(run):
    return run.result(timeout=DEADLINE)


def failure_of(run):
    with pytest.raises(RunFailed) as caught:
        result_of(run)
    return caught.value


def closed(run):
    eventually(lambda: run.info(steps=False).closed_at)
    return run


def reaches(run, status):
    eventually(lambda: run.status == status)
    return run


class CrashingHost:
    """Runs `source`, which defines `workflows` and `begin(system)`, as a host that can be killed.

    `begin` runs at every start and gives a run. In `source`, `hang_once(name)` signals `name` and,
    the first time only, never returns.
    """

    HEAD = """
        import sys, time
        from perdure import *
        from tests.support import Signals

        signals = Signals(sys.argv[2])

        def hang_once(name):
            first = not signals.count(name)
            signals.set(name)
            while first:
                time.sleep(1)
    """
    TAIL = """
        with ActorSystem(sys.argv[1], workflows, workers=2) as system:
            try:
                print(begin(system).result())
            except (RunFailed, RunCancelled) as error:
                print(error)
    """

    def __init__(self, hosts, directory, signals, source):
        self._hosts, self._signals = hosts, signals
        script = "\n".join(map(textwrap.dedent, (self.HEAD, source, self.TAIL)))
        self._command = script, directory, signals.folder

    def start(self):
        return self._hosts.start(*self._command)

    def kill_at(self, name, count=1):
        process = self.start()
        self._signals.wait(name, count)
        kill(process)

    def finish(self):
        return self._hosts.run(*self._command).strip()


def kill(process):
    process.kill()
    assert process.wait() == -signal.SIGKILL
