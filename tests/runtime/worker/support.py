"""One-step workflows, and the ways in which a step can go wrong."""

import ctypes
import os
import resource

import pytest

from perdure import Retry, RunFailed, Workflow
from tests.support import DEADLINE, eventually, is_alive

ONCE = Retry(attempts=1, crashes=1)
TWICE = Retry(attempts=2, delay=0, crashes=2)


def only(function, **options):
    workflow = Workflow(function.__name__)
    workflow.step(function, **options)
    return workflow


def result(system, function, input=None, **options):
    return system.start(only(function, **options), input).result(timeout=DEADLINE)


def results(runs):
    return [run.result(timeout=DEADLINE) for run in runs]


def error_of(run):
    with pytest.raises(RunFailed) as failure:
        run.result(timeout=DEADLINE)
    return failure.value.error


def cost(run):
    """The attempt that a run's one step is on, and the losses counted against it."""
    [step] = run.info().steps.values()
    return step.attempt, step.losses


def wait_until_dead(*pids):
    eventually(lambda: not any(is_alive(int(pid)) for pid in pids))


def own_pid(ctx):
    return os.getpid()


def segfault():
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    ctypes.string_at(0)


def hang_in_c():
    """Never let go of the interpreter's lock, so that no other thread can run either."""
    while True:
        ctypes.PyDLL(None).sleep(600)
