from collections import defaultdict

import pytest

from perdure import (
    Cancel,
    Fail,
    RunConflict,
    RunNotClosed,
    Skip,
    Succeed,
    Workflow,
)
from tests.end_to_end.durable.support import NEVER, closed, failure_of, reaches, result_of


class Job:
    """A workflow on threads. Each step or item returns its name, unless `endings` has another."""

    def __init__(self, **options):
        self.wf = Workflow("job", **options)
        self.endings = {}
        self.keys = defaultdict(list)

    def step(self, name, *after, **options):
        self.wf.step(self.run, name=name, after=after, retry=NEVER, executor="threads", **options)

    def map(self, name, over, items, **options):
        self.endings[over] = items
        self.wf.map(self.run, name=name, over=over, retry=NEVER, executor="threads", **options)

    def run(self, ctx, item=None):
        name = item or ctx.step
        self.keys[name].append(ctx.idempotency_key)
        return self.endings.get(name, name)

    def undo(self, ctx, item=None):
        self.keys[f"undo {item or ctx.step}"].append(ctx.idempotency_key)

    def pattern(self):
        """For each name, a letter for each time that it ran; the same letter for the same key."""
        return {
            name: "".join("abcd"[list(dict.fromkeys(keys)).index(key)] for key in keys)
            for name, keys in self.keys.items()
        }


@pytest.fixture
def job():
    return Job()


def chain(job, *names, **options):
    for before, name in zip((None, *names), names, strict=False):
        job.step(name, *filter(None, [before]), **options)


def test_a_retry_reruns_what_did_not_complete_under_the_same_keys(open_system, job):
    job.step("aside")
    job.step("skipped")
    chain(job, "fetch", "parse", "store")
    job.endings = {"parse": Fail("bad"), "skipped": Skip("no need")}
    with open_system() as system:
        failure_of(system.start(job.wf, id="first", account="acme"))

    job.endings.clear()
    system = open_system(job.wf)
    first = system.run("first")
    second = first.retry()
    assert result_of(second) == "store"
    assert job.pattern() == {
        "aside": "a",
        "skipped": "a",
        "fetch": "a",
        "parse": "aa",
        "store": "a",
    }
    assert (second.result("fetch"), second.info().account) == ("fetch", "acme")
    assert (first.status, len(first.failures()), second.failures()) == ("failed", 1, [])


def test_a_retry_has_the_same_input_and_todays_code_but_a_fresh_journal(system):
    def version(divisor):
        wf = Workflow("job")

        @wf.step(retry=NEVER, executor="threads")
        def step(ctx):
            return ctx.input / ctx.once("divisor", lambda: divisor)

        return wf

    first = system.start(version(0), 42)
    failure_of(first)
    system.register(version(2))
    assert result_of(first.retry()) == 21


def test_from_step_reruns_all_from_there_on_under_new_keys(system, job):
    job.step("aside")
    chain(job, "fetch", "parse", "store")
    first = closed(system.start(job.wf))
    result_of(first.retry("parse"))
    result_of(first.retry("parse"))
    assert job.pattern() == {"aside": "a", "fetch": "a", "parse": "abc", "store": "abc"}


def test_the_new_key_of_a_rewound_step_carries_over_to_the_next_retry(system, job):
    chain(job, "fetch", "store")
    first = closed(system.start(job.wf))
    job.endings["store"] = Fail("full")
    second = closed(first.retry("fetch"))
    third = closed(second.retry())
    job.endings.clear()
    result_of(third.retry())
    assert job.pattern() == {"fetch": "ab", "store": "abbb"}


def test_undone_steps_and_what_depends_on_them_run_again(system, job):
    job.step("quote")
    job.step("charge", "quote", undo=job.undo)
    job.step("receipt", "charge")
    job.step("ship", "receipt")
    job.endings["ship"] = Fail("no courier")
    second = closed(closed(system.start(job.wf)).retry())
    job.endings.clear()
    result_of(second.retry())
    assert job.pattern() == {
        "quote": "a",
        "charge": "abc",
        "undo charge": "ab",
        "receipt": "abc",
        "ship": "aaa",
    }


@pytest.mark.parametrize("is_map", [False, True])
def test_work_that_a_retry_kept_is_undone_if_the_retry_fails(system, job, is_map):
    job.step("list")
    if is_map:
        job.map("book", "list", ["seat"], undo=job.undo)
    else:
        job.step("seat", undo=job.undo)
    job.step("confirm", "book" if is_map else "seat")
    first = closed(system.start(job.wf))
    job.endings["confirm"] = Fail("sold out")
    failure_of(first.retry("confirm"))
    assert job.pattern() == {"list": "a", "seat": "a", "confirm": "ab", "undo seat": "a"}


def test_the_items_of_a_map_in_a_checkpoint_are_undone_if_the_new_run_fails(system, job):
    job.step("list")
    job.map("book", "list", ["seat", "x" * 2**16], undo=job.undo)
    job.wf.step(lambda ctx: ctx.wait("go"), name="confirm", after="book", executor="threads")
    first = reaches(system.start(job.wf), "waiting")
    second = reaches(system.start(job.wf, checkpoint=first.checkpoint()), "waiting")
    second.cancel()
    closed(second)
    assert [len(job.keys[name]) for name in ("seat", "undo seat", "undo " + "x" * 2**16)] == [1] * 3


@pytest.mark.parametrize("on_error", ["fail", "collect"])
def test_only_the_failed_items_of_a_map_run_again(system, job, on_error):
    job.step("list")
    job.map("each", "list", ["good", "skipped", "bad", "worse"], on_error=on_error)
    job.endings |= {"skipped": Skip("empty"), "bad": Fail("no"), "worse": Fail("no")}
    first = closed(system.start(job.wf))
    del job.endings["bad"]
    second = closed(first.retry())
    assert [failure.item for failure in second.failures()] == [3]
    del job.endings["worse"]
    assert result_of(second.retry()) == ["good", None, "bad", "worse"]
    assert job.pattern() == {"list": "a", "good": "a", "skipped": "a", "bad": "aa", "worse": "aaa"}


def test_a_step_that_completed_on_collected_errors_runs_again_under_a_new_key(system, job):
    job.step("list")
    job.map("each", "list", ["bad"], on_error="collect")
    job.step("report", "each")
    job.endings["bad"] = Fail("no")
    closed(closed(system.start(job.wf)).retry())
    assert job.pattern() == {"list": "a", "bad": "aa", "report": "ab"}


def test_a_map_whose_list_is_made_again_reuses_no_result_and_no_key(system, job):
    job.step("list", undo=job.undo)
    job.map("each", "list", ["old", "bad"])
    job.endings["bad"] = Fail("no")
    first = closed(system.start(job.wf))
    job.endings["list"] = ["new", "newer"]
    assert result_of(first.retry()) == ["new", "newer"]
    assert len({job.keys[item][0] for item in ("old", "bad", "new", "newer")}) == 4


def test_a_retry_that_is_cancelled_before_it_begins_loses_no_item(system, job):
    job.step("list")
    job.map("each", "list", ["good", "bad"])
    job.endings["bad"] = Fail("no")
    first = closed(system.start(job.wf, serial_key="key"))
    ahead = system.start(job.wf, serial_key="key", delay=600)
    second = first.retry()
    assert second.status == "queued"
    second.cancel()
    ahead.cancel()
    del job.endings["bad"]
    assert result_of(closed(second).retry()) == ["good", "bad"]
    assert job.pattern() == {"list": "a", "good": "a", "bad": "aa"}


@pytest.mark.parametrize("is_item", [False, True])
@pytest.mark.parametrize(
    ("ending", "status"), [(Cancel("fraud"), "cancelled"), (Succeed("paid"), "completed")]
)
def test_a_step_that_ended_its_run_early_decides_again(system, job, ending, status, is_item):
    job.step("load")
    if is_item:
        job.map("checks", "load", ["screen"])
    else:
        job.step("screen", "load")
    job.step("ship", "checks" if is_item else "screen")
    job.endings["screen"] = ending
    first = closed(system.start(job.wf))
    assert closed(first.retry()).status == status
    assert closed(system.start(job.wf, checkpoint=first.checkpoint())).status == status
    assert job.pattern() == {"load": "a", "screen": "aab"}

    del job.endings["screen"]
    assert result_of(first.retry()) == "ship"


def test_a_retry_has_an_on_finish_of_its_own(system):
    job = Job(on_finish=lambda ctx: ctx.effects.put(ctx.idempotency_key, ctx.run_id))
    job.step("work")
    first = closed(system.start(job.wf, id="first"))
    assert result_of(first.retry(id="second")) == "work"
    assert job.pattern() == {"work": "a"}
    assert sorted(run_id for _, run_id in system.kv.scan()) == [b"first", b"second"]


def test_a_retry_outlives_the_run_that_it_came_from(system, job):
    chain(job, "large", "last")
    job.endings = {"large": b"x" * 2**20, "last": Fail("no")}
    first = closed(system.start(job.wf))
    second = closed(first.retry())
    first.delete()
    assert second.result("large") == b"x" * 2**20


def test_the_same_id_gives_the_same_retry_and_never_another_run(system, job):
    job.step("work")
    job.endings["work"] = Fail("no")
    first, other = (closed(system.start(job.wf, id=id)) for id in ("first", "other"))
    assert closed(first.retry(id="again")) == first.retry(id="again")
    assert len(job.keys["work"]) == 3
    for taken in (first, other):
        with pytest.raises(RunConflict):
            first.retry(id=taken.id)


def test_the_id_of_an_earlier_try_is_not_taken_for_a_retry(system, job):
    job.step("work")
    job.endings["work"] = Fail("no")
    second = closed(closed(system.start(job.wf, id="first")).retry(id="second"))
    with pytest.raises(RunConflict):
        second.retry(id="first")


def test_a_retry_under_the_id_of_a_deleted_try_calls_a_child_of_its_own(open_system, job):
    job.step("work")
    job.endings["work"] = Fail("no")
    parent = Workflow("parent")
    parent.step(lambda ctx: ctx.call("job"), name="call", executor="threads")
    system = open_system(job.wf)
    first = closed(system.start(parent, id="order"))
    second = closed(first.retry())
    first.delete()
    del job.endings["work"]
    assert result_of(second.retry(id="order")) == "work"


def test_a_bad_retry_is_refused_and_starts_nothing(system):
    wf = Workflow("job")
    wf.step(lambda ctx: ctx.wait("go"), name="step", executor="threads")
    run = reaches(system.start(wf), "waiting")
    with pytest.raises(RunNotClosed):
        run.retry()
    run.cancel()
    with pytest.raises(ValueError, match="has no step 'other'"):
        closed(run).retry("other")
    assert list(system.runs()) == [run]
