"""Short ways to define workflows and to look at runs."""

import pytest

from perdure import Retry, RunFailed, Workflow
from tests.support import DEADLINE, eventually

ONCE = Retry(attempts=1)
AT_ONCE = Retry(delay=0)
HOUR = 3600

on_each_executor = pytest.mark.parametrize("executor", ["threads", "processes"])


class Quick(Workflow):
    """Unless told otherwise, its steps run in the host and are tried once."""

    def __init__(self, name="flow", *, executor="threads", **options):
        super().__init__(name, **options)
        self.defaults = {"executor": executor, "retry": ONCE}

    def step(self, fn=None, **options):
        return super().step(fn, **self.defaults | options)


def single(fn, workflow="flow", **options):
    """A workflow whose one step is named `only`."""
    wf = Quick(workflow)
    wf.step(fn, name="only", **options)
    return wf


def echo(ctx):
    return ctx.input


def ask(ctx):
    return ctx.wait("answer")


def fail(ctx):
    raise RuntimeError("it broke")


def hold(ctx, signals, name="go"):
    """Signal `began`, then stay in flight until `name` is signalled or the step is told to stop."""
    signals.set("began", ctx.step)
    eventually(lambda: signals.count(name) or ctx.cancelled)


def result(run, step=None):
    return run.result(step, timeout=DEADLINE)


def settled(run):
    return run.wait(DEADLINE)


def failure(run):
    with pytest.raises(RunFailed) as caught:
        result(run)
    return caught.value


def statuses(run):
    return {name: step.status for name, step in run.info().steps.items()}


def reaches(run, step, status):
    eventually(lambda: run.info().steps[step].status == status)
    return run.info().steps[step]


def kinds(run):
    return [event.kind for event in run.history()]


def let_others_run(system):
    """Complete a new run, so that any step that was free to go before it has been dispatched."""
    assert result(system.start(single(echo, "bystander"), "through")) == "through"
