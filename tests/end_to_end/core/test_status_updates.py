"""Starts and progress are buffered, since they need no commit of their own."""

import pytest

from tests.end_to_end.core.tools import HOUR, hold, single
from tests.stores import worker_of
from tests.support import eventually


@pytest.fixture
def reporting(open_system, signals):
    """Opens a system in which one step has begun and has reported its progress twice."""

    def report(ctx):
        ctx.progress(1)
        ctx.progress(2)
        hold(ctx, signals)

    def reporting(**options):
        system = open_system(**{"flush_interval": HOUR} | options)
        return system, system.start(single(report), id="r")

    return reporting


def done(run):
    progress = run.info().steps["only"].progress
    return progress and progress.done


def test_updates_are_counted_and_not_shown_until_they_are_flushed(reporting, directory):
    system, run = reporting()
    eventually(lambda: system.buffered_update_count == 3)
    assert done(run) is None
    commits = system.stats().commits
    system.flush()
    assert (system.buffered_update_count, done(run)) == (0, 2)
    step = run.info().steps["only"]
    assert (step.status, worker_of(step, directory)) == ("running", "host")
    system.flush()
    assert system.stats().commits == commits + 1


def test_updates_ride_along_with_the_next_commit(reporting):
    system, run = reporting()
    eventually(lambda: system.buffered_update_count == 3)
    system.gates.take("unrelated", "operator")
    assert (system.buffered_update_count, done(run)) == (0, 2)


@pytest.mark.parametrize("option", [{"flush_threshold": 3}, {"flush_interval": 0.02}])
def test_updates_are_written_at_the_threshold_or_after_the_interval(reporting, option):
    system, run = reporting(**option)
    eventually(lambda: done(run) == 2)
    assert system.buffered_update_count == 0


def test_updates_are_written_on_close(reporting, open_system):
    system, _ = reporting()
    eventually(lambda: system.buffered_update_count == 3)
    system.close(0)
    history = open_system().run("r").history()
    assert [e.details["done"] for e in history if e.kind == "step_progressed"][-1] == 2
