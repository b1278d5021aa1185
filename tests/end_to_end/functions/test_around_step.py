"""`around_step` with activities, and with async context managers."""

import contextlib

import pytest

from perdure import Retry, RunFailed, Workflow, activity, current, workflow
from perdure.testing import SimulatedSystem
from tests.support import DEADLINE


class Either:
    """Logs which of the two protocols it was entered by."""

    def __init__(self, signals, ctx):
        self.signals, self.name = signals, f"{ctx.step}/{ctx.attempt}"

    def __enter__(self):
        self.signals.set("log", f"with {self.name}")

    def __exit__(self, kind, *_):
        self.signals.set("log", f"left {self.name}" + (f" by {kind.__name__}" if kind else ""))
        return True

    async def __aenter__(self):
        self.signals.set("log", f"async with {self.name}")

    async def __aexit__(self, *error):
        return self.__exit__(*error)


@pytest.fixture(params=["processes", "threads", "simulated"])
def run_with(request, open_system):
    def run_with(around, fn):
        if request.param != "simulated":
            wf = workflow(fn, name="main", executor=request.param)
            return open_system(around_step=around).start(wf).result(timeout=DEADLINE)
        with SimulatedSystem(around_step=around) as system:
            return system.start(workflow(fn, name="main")).result()

    return run_with


@activity(retry=Retry(delay=0))
def flaky():
    return 1 / (current().attempt - 1)


@activity(retry=Retry(delay=0))
async def aflaky():
    return 1 / (current().attempt - 1)


def test_it_wraps_each_attempt_of_an_activity_and_cannot_swallow_its_error(run_with, signals):
    assert run_with(lambda ctx: Either(signals, ctx), lambda: flaky()) == 1
    assert signals.values("log") == [
        "with main/1",
        *("with flaky/1", "left flaky/1 by ZeroDivisionError", "with flaky/2", "left flaky/2"),
        "left main/1",
    ]


def test_async_functions_enter_it_with_async_with_and_plain_ones_do_not(run_with, signals):
    async def main():
        return await aflaky() + flaky()

    assert run_with(lambda ctx: Either(signals, ctx), main) == 2
    assert [line for line in signals.values("log") if "with" in line] == [
        *("async with main/1", "async with aflaky/1", "async with aflaky/2"),
        *("with flaky/1", "with flaky/2"),
    ]


def test_the_async_undo_of_a_call_enters_it_with_async_with(run_with, signals):
    def main():
        reserve()
        raise KeyError

    with pytest.raises(RunFailed):
        run_with(lambda ctx: Either(signals, ctx), main)
    assert signals.values("log")[-2].startswith("async with")


async def release(result):
    pass


@activity(undo=release)
def reserve():
    pass


def test_one_that_is_only_async_fails_a_plain_step_and_says_why(open_system):
    @contextlib.asynccontextmanager
    async def around(ctx):
        yield

    with pytest.raises(RunFailed, match="async context manager for a plain function"):
        plain = Workflow.sequence("plain", [print])
        open_system(around_step=around).start(plain).result(timeout=DEADLINE)
