"""What steps use to show a test that they run, wherever their process ids may mean something."""

import contextlib
import fcntl
import re
import threading
import time

import psutil

from perdure import Workflow
from tests.support import ROOT, eventually

PATIENCE = 90  # starting a remote worker on a loaded machine takes long
RAY_EXAMPLE, COMMAND_EXAMPLE = re.findall(
    r"^```python\n(.*?)^```", (ROOT / "docs/executors.md").read_text(), re.M | re.S
)


def names_in(source):
    names = {"__name__": "example"}
    exec(source, names)
    return names


def flow(*steps, **options):
    """Steps in sequence, on the executor that is under test."""
    workflow = Workflow(steps[-1].__qualname__.replace(".<locals>", "")[-128:])
    for before, step in zip((None, *steps), steps, strict=False):
        workflow.step(step, after=[before] if before else [], executor="tested", **options)
    return workflow


def result(run):
    return run.result(timeout=PATIENCE)


@contextlib.contextmanager
def present(signals):
    """Hold a lock that the kernel frees when the process dies."""
    with open(signals.folder / "presence", "a") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        signals.set("present")
        yield


def is_present(signals):
    with open(signals.folder / "presence", "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def hang(signals, ctx=None):
    """For ever; or, given `ctx`, until the step is cancelled."""
    with present(signals):
        while not (ctx and ctx.cancelled):
            time.sleep(0.02)


def step_of(run):
    [step] = run.info().steps.values()
    return step


@contextlib.contextmanager
def leaks_forbidden():
    """Of threads and children. A cluster's machines, and what Ray keeps in them, do not count."""

    def alive():
        found = set(threading.enumerate())
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.NoSuchProcess):
                if child.name() != "unshare":
                    found.add(child)
        return found

    before = alive()
    yield
    eventually(lambda: alive() <= before)
