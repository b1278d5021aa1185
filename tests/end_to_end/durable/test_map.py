import threading
import time

import pytest

from perdure import Continue, ErrorInfo, Retry, Skip, Workflow
from tests.end_to_end.durable.support import NEVER, QUICKLY, failure_of, result_of


def mapping(function, workflow_options=None, **options):
    """A workflow that maps `function` over its input."""
    wf = Workflow("map", **workflow_options or {})
    wf.step(lambda ctx: ctx.input, name="source", executor="threads")
    wf.map(function, name="each", over="source", **{"executor": "threads"} | options)
    return wf


def test_the_results_come_in_the_order_of_the_items(system, signals, form):
    wf = Workflow("squares")

    @wf.step
    def numbers(ctx):
        return [0, 1, 2]

    @wf.map(over=numbers)
    @form
    async def squares(ctx, n):
        if n < 2:
            await ctx.aio.wait(f"go {n}")
        signals.set("done", n)
        return n * n

    wf.step(lambda ctx: ctx.result(squares), name="join", after=squares)
    run = system.start(wf)
    for done, n in enumerate((1, 0), 1):
        signals.wait("done", done)
        run.send(f"go {n}")
    assert result_of(run) == [0, 1, 4]
    assert signals.values("done") == ["2", "1", "0"]


@pytest.mark.parametrize(
    "items", [[], (1, 2), [None, None], [b"x" * 2**20, "small"], list(range(2000))], ids=len
)
def test_any_list_or_tuple_can_be_mapped(system, items):
    assert result_of(system.start(mapping(lambda ctx, item: item), items)) == list(items)


class Watched:
    def __init__(self, signals, n):
        self.signals, self.n = signals, n

    def __setstate__(self, state):
        vars(self).update(state)
        self.signals.set("unpickled", self.n)


def test_an_item_goes_only_to_its_own_execution(system, signals):
    wf = Workflow("watched")
    wf.step(lambda ctx: [Watched(signals, n) for n in range(20)], name="source")
    wf.map(lambda ctx, item: item.n, name="each", over="source")
    assert result_of(system.start(wf)) == list(range(20))
    # Once to split the list, and once for its own execution.
    assert sorted(map(int, signals.values("unpickled"))) == sorted(2 * list(range(20)))


def test_each_item_retries_on_its_own_under_a_key_of_its_own(system):
    keys = []

    def flaky(ctx, failures):
        keys.append((failures, ctx.idempotency_key))
        if ctx.attempt <= failures:
            raise OSError("try again")
        return ctx.attempt

    assert result_of(system.start(mapping(flaky, retry=QUICKLY), [0, 2, 1])) == [1, 3, 2]
    assert len(keys) == 6
    assert len(set(keys)) == len({key for _, key in keys}) == 3


def test_an_item_that_times_out_is_killed_alone(system):
    wf = mapping(
        lambda ctx, seconds: time.sleep(seconds),
        executor="processes",
        timeout=1,
        retry=NEVER,
        on_error="collect",
    )
    slow, *others = result_of(system.start(wf, [600, 0, 0]))
    assert (slow.type, others) == ("StepTimeout", [None, None])


def invert(ctx, n):
    ctx.effects.put(str(n), "seen")
    return 1 / n


def test_a_failed_item_fails_the_run_but_the_others_settle(system):
    wf = mapping(invert, retry=NEVER)
    wf.step(lambda ctx: None, name="below", after="each", executor="threads")
    run = system.start(wf, [1, 0, 2])
    failure = failure_of(run)
    assert (failure.step, failure.error.type) == ("each", "ZeroDivisionError")
    assert [(f.step, f.item) for f in run.failures()] == [("each", 1)]
    assert [key for key, _ in system.kv.scan()] == [b"1", b"2"]
    info = run.info()
    assert info.steps["each"].items == {"completed": 2, "failed": 1}
    assert info.steps["below"].status == "skipped"
    assert "item 1 of step 'each'" in info.reason


def test_with_fail_fast_a_failed_item_stops_the_others(system):
    wf = mapping(lambda ctx, n: 1 / n and ctx.wait("never"), {"fail_fast": True}, retry=NEVER)
    run = system.start(wf, [1, 0])
    assert failure_of(run).error.type == "ZeroDivisionError"
    assert run.info().steps["each"].items == {"cancelled": 1, "failed": 1}


@pytest.mark.parametrize("fail_fast", [False, True])
def test_with_collect_the_place_of_a_failed_item_holds_its_error(system, fail_fast):
    wf = mapping(invert, {"fail_fast": fail_fast}, retry=QUICKLY, on_error="collect")
    run = system.start(wf, [1, 0, 2])
    one, error, half = result_of(run)
    assert (one, half) == (1.0, 0.5)
    assert isinstance(error, ErrorInfo) and error.type == "ZeroDivisionError"
    assert "in invert" in error.traceback
    assert [(f.item, f.error) for f in run.failures()] == [(1, error)]


def test_an_item_may_loop_or_skip(system):
    def count_down(ctx, n):
        if n is None:
            return Skip("nothing to count")
        return ctx.round if ctx.round == n else Continue(None)

    assert result_of(system.start(mapping(count_down), [2, None, 0])) == [2, None, 0]


def test_a_map_can_map_a_map_and_read_other_steps(system):
    wf = mapping(lambda ctx, n: n + 1)
    wf.step(lambda ctx: 10, name="factor", executor="threads")

    @wf.map(over="each", after="factor", executor="threads")
    def scaled(ctx, n):
        return n * ctx.result("factor") + len(ctx.result("source"))

    assert result_of(system.start(wf, [1, 2])) == [22, 32]


def test_max_concurrent_bounds_the_items(system):
    pair, running, seen = threading.Barrier(2), set(), []

    def meet(ctx, n):
        running.add(n)
        pair.wait(30)
        seen.append(len(running))
        pair.wait(30)
        running.remove(n)

    result_of(system.start(mapping(meet, {"max_concurrent": 2}, retry=NEVER), list(range(10))))
    assert seen == [2] * 10


@pytest.mark.parametrize("on_error", ["fail", "collect"])
def test_a_map_over_what_is_not_a_list_fails_at_once(system, on_error):
    wf = mapping(lambda ctx, item: item, retry=Retry(attempts=9, delay=600), on_error=on_error)
    for value in (None, "text", b"bytes", {"a": 1}, {1}, 7):
        run = system.start(wf, value)
        error = failure_of(run).error
        assert error.message == (
            f"a map needs a list, but step 'source' returned {type(value).__name__}"
        )
        assert [(f.step, f.item, f.error) for f in run.failures()] == [("each", None, error)]


def test_one_item_too_many_is_refused_with_the_size_and_the_limit(system):
    wf = mapping(lambda ctx, item: item, retry=Retry(attempts=9, delay=600))
    message = failure_of(system.start(wf, [0] * 100_001)).error.message
    assert "100001 items and the limit is 100000" in message


def test_a_bad_definition_is_refused_before_anything_runs(system):
    with pytest.raises(ValueError, match="on_error must be one of fail, collect"):
        mapping(print, on_error="ignore")
    with pytest.raises(TypeError, match="over takes steps"):
        Workflow("map").map(print, over=[1, 2, 3])
    wf = Workflow("map")
    wf.map(print, over="nowhere")
    with pytest.raises(ValueError, match="nowhere"):
        system.start(wf)


def test_settled_items_do_not_run_again_after_a_kill(crashing_host, signals):
    host = crashing_host("""
        wf = Workflow("map", max_concurrent=1)
        workflows, begin = [wf], lambda system: system.start(wf, id="run")

        @wf.step
        def numbers(ctx):
            return list(range(6))

        @wf.map(over=numbers)
        def squares(ctx, n):
            signals.set("ran", n)
            if n == 3:
                ctx.once("commit", int)  # so the items before it have committed too
                hang_once("halfway")
            return n * n
    """)
    host.kill_at("halfway")
    assert host.finish() == "[0, 1, 4, 9, 16, 25]"
    assert sorted(signals.values("ran")) == list("0123345")
