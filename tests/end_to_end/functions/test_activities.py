"""Recorded calls: their results, attempts, errors, timeouts, queues and effects."""

import asyncio
import itertools
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from datetime import timedelta

import pytest

from perdure import (
    ActivityFailed,
    NonRetryable,
    Queue,
    Retry,
    RetryAfter,
    StepMisuse,
    Workflow,
    activity,
    current,
    workflow,
)
from perdure.testing import SimulatedSystem
from tests.end_to_end.durable.support import NEVER, QUICKLY, failure_of, reaches, result_of
from tests.support import eventually, is_alive


class Declined(Exception):
    def __init__(self, code):
        super().__init__(code)
        self.code = code


class NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} {second}")


@pytest.fixture(params=["function", "async function", "step", "async step"])
def caller(request):
    """Makes each kind of caller from `async def body(call, sleep)`."""

    async def call(fn, *args):
        result = fn(*args)
        return await result if asyncio.iscoroutine(result) else result

    async def blocking_sleep(seconds):
        current().sleep(seconds)

    def make(body, **options):
        def plain(*ctx):
            try:
                body(call, blocking_sleep).send(None)
            except StopIteration as stop:
                return stop.value

        async def on_a_loop(*ctx):
            return await body(call, current().aio.sleep)

        function = on_a_loop if "async" in request.param else plain
        if "function" in request.param:
            return workflow(name="caller", **options)(function)
        graph = Workflow("caller")
        graph.step(function, name="caller", **options)
        return graph

    return make


def test_a_call_that_has_returned_is_never_repeated(system, signals, caller):
    @activity
    def draw(label):
        signals.set("drawn", current().idempotency_key)
        return f"{label} {os.urandom(4).hex()}"

    async def body(call, sleep):
        drawn = [await call(draw, "a"), await call(draw, "a")]
        signals.set("seen", drawn)
        await sleep(0)
        if current().attempt == 1:
            raise OSError("try again")
        return drawn

    run = system.start(caller(body, retry=QUICKLY))
    drawn = result_of(run)
    assert set(signals.values("seen")) == {str(drawn)} and signals.count("seen") >= 2
    assert len(set(signals.values("drawn"))) == signals.count("drawn") == 2


def test_a_call_has_attempts_of_its_own_under_one_key(system, signals, caller):
    @activity(name="flaky", retry=Retry(attempts=3, delay=0.01))
    def flaky():
        signals.set("keys", current().idempotency_key)
        if current().attempt < 3:
            raise OSError("not yet")
        return current().step

    async def body(call, sleep):
        return await call(flaky), await call(flaky), current().attempt

    run = system.start(caller(body, retry=NEVER))
    assert result_of(run) == ("flaky", "flaky#2", 1)
    keys = signals.values("keys")
    assert keys == 3 * keys[:1] + 3 * keys[-1:] and keys[0] != keys[-1]
    steps = run.info().steps
    assert list(steps) == ["caller", "flaky", "flaky#2"]
    assert (steps["flaky#2"].status, steps["flaky#2"].attempt) == ("completed", 3)
    kinds = [event.kind for event in run.history() if event.step == "flaky"]
    assert kinds == 2 * ["step_started", "step_retrying"] + ["step_started", "step_completed"]


def test_a_long_backoff_holds_no_worker(open_system, clock):
    @activity(name="flaky", retry=Retry(attempts=2, delay=3600, jitter=0))
    def flaky():
        return 1 / (current().attempt - 1)

    @workflow
    def patient():
        return flaky()

    system = open_system(workers=1)
    run = reaches(system.start(patient), "waiting")
    assert run.info().steps["flaky"].status == "retrying"
    assert result_of(system.start(activity(name="other")(lambda: "free"))) == "free"
    clock.advance(3600)
    assert result_of(run) == 1


def test_the_final_error_is_the_same_on_every_replay(system, signals, caller):
    @activity(retry=NEVER)
    def charge():
        signals.set("charged")
        raise Declined(51)

    async def body(call, sleep):
        try:
            await call(charge)
        except Declined as error:
            signals.set("caught", error.code)
        await sleep(0)

    result_of(system.start(caller(body)))
    assert signals.count("charged") == 1 and signals.values("caught") == ["51", "51"]


def test_a_recorded_error_that_leaves_its_caller_is_not_retried(system, signals, caller):
    @activity(retry=NEVER)
    def charge():
        raise Declined(51)

    async def body(call, sleep):
        signals.set("called")
        await call(charge)

    failure = failure_of(system.start(caller(body, retry=QUICKLY)))
    assert signals.count("called") == 1
    assert isinstance(failure.__cause__, Declined) and failure.__cause__.code == 51
    assert "raise Declined(51)" in failure.error.traceback


def test_an_error_that_does_not_survive_a_pickle_is_activity_failed():
    @activity(retry=NEVER)
    def odd():
        raise NeedsTwo("no", "copy")

    @workflow
    def catcher():
        try:
            odd()
        except ActivityFailed as failed:
            assert "super().__init__" in failed.__notes__[0]
            return isinstance(failed, NonRetryable), failed.error.type, failed.error.message

    with SimulatedSystem() as system:
        is_final, kind, message = system.start(catcher).result()
    assert is_final and kind.endswith("NeedsTwo") and message == "no copy"


@pytest.mark.parametrize("where", ["activity", "step"])
def test_give_up_on_counts_as_non_retryable(where):
    tries, retry = [], Retry(attempts=5, give_up_on=(LookupError,))

    def fetch(*ctx):
        tries.append(current().attempt)
        raise OSError if len(tries) == 1 else KeyError("gone")

    graph = Workflow("graph")
    graph.step(fetch, retry=retry)
    function = workflow(name="function")(lambda: activity(retry=retry)(fetch)())
    with SimulatedSystem() as system:
        failure = failure_of(system.start(graph if where == "step" else function))
    assert tries == [1, 2] and isinstance(failure.__cause__, KeyError)


def test_retry_after_spends_no_attempt():
    times = []

    @activity(retry=NEVER)
    def limited():
        times.append(system.now)
        if len(times) < 3:
            raise RetryAfter(60)

    with SimulatedSystem() as system:
        system.start(workflow(name="caller")(lambda: limited())).result()
    assert times[2] - times[0] == timedelta(seconds=120)


def test_a_timeout_kills_the_call_and_costs_its_caller_nothing(system, signals, caller):
    @activity
    def before():
        signals.set("before")

    @activity(timeout=0.2, retry=Retry(attempts=2, delay=0))
    def stuck():
        signals.set("stuck", os.getpid())
        time.sleep(60)

    async def body(call, sleep):
        await call(before)
        try:
            await call(stuck)
        except ActivityFailed as failed:
            return failed.error.type, current().attempt

    run = system.start(caller(body, retry=Retry(attempts=1, crashes=1)))
    assert result_of(run) == ("StepTimeout", 1)
    assert signals.count("before") == 1 and signals.count("stuck") == 2
    eventually(lambda: not any(is_alive(int(pid)) for pid in signals.values("stuck")))


def test_a_lease_is_renewed_by_progress_and_ends_a_silent_call(system, signals):
    @activity(name="beat", lease=0.5, retry=Retry(crashes=1))
    def beat(is_silent):
        for done in range(1000 if is_silent else 15):
            time.sleep(0.05)
            if not is_silent:
                current().progress(done, 14)

    @workflow
    def caller():
        beat(False)
        try:
            beat(True)
        except ActivityFailed as failed:
            return failed.error.type

    run = system.start(caller)
    assert result_of(run) == "StepLost"
    assert run.info().steps["beat"].progress.done == 14


def test_the_death_of_a_worker_is_the_loss_of_the_call_that_was_running(system, signals, caller):
    @activity(retry=Retry(crashes=2))
    def dies_once(name):
        signals.set(name, current().idempotency_key)
        if signals.count(name) == 1:
            os.kill(os.getpid(), signal.SIGKILL)

    @activity(retry=Retry(crashes=2))
    def always_dies():
        os.kill(os.getpid(), signal.SIGKILL)

    async def body(call, sleep):
        await call(dies_once, "a")
        await call(dies_once, "b")
        try:
            await call(always_dies)
        except ActivityFailed as failed:
            return failed.error.type

    assert result_of(system.start(caller(body, retry=Retry(crashes=1)))) == "StepLost"
    for name in "ab":
        first, second = signals.values(name)
        assert first == second


def test_effects_commit_with_the_result_and_only_with_it(system):
    @activity(retry=QUICKLY)
    def add(amount):
        ctx = current()
        ctx.effects.put("total", str(int(ctx.kv.get("total") or 0) + amount))
        ctx.emit(amount)
        if ctx.attempt == 1:
            raise OSError("after the write")

    @workflow
    def caller():
        add(1)
        add(10)
        current().wait("go")

    run = system.start(caller)
    eventually(lambda: system.kv.get("total") == b"11")
    run.send("go")
    result_of(run)
    assert system.kv.get("total") == b"11"
    label = add.__qualname__
    assert [(each.step, each.attempt, each.value) for each in run.stream()] == [
        (label, 1, 1),
        (label, 2, 1),
        (f"{label}#2", 1, 10),
        (f"{label}#2", 2, 10),
    ]


def test_calls_that_change_one_key_lose_no_update(system):
    @activity
    def increment():
        current().effects.put("count", str(int(current().kv.get("count") or 0) + 1))

    @workflow
    def caller(_):
        increment()
        increment()

    for run in system.start_many(caller, range(10)):
        result_of(run)
    assert system.kv.get("count") == b"20"


@pytest.mark.parametrize(
    "suspend",
    [
        lambda: current().wait("x"),
        lambda: current().sleep(1),
        lambda: current().once("x", int),
        lambda: current().call("other"),
    ],
)
def test_an_activity_cannot_suspend(suspend):
    job = activity(name="job")(lambda: suspend())
    with SimulatedSystem() as system:
        for wf in (job, workflow(name="caller")(lambda: job())):
            assert failure_of(system.start(wf)).error.type == "StepMisuse"


def test_an_activity_may_be_a_closure_over_live_objects(system):
    @workflow
    def caller():
        lock = threading.Lock()

        @activity
        def use(other):
            return lock is other

        return use(lock)

    assert result_of(system.start(caller)) is True


def test_inside_another_it_is_a_plain_call_with_a_derived_key():
    keys = []

    @activity
    def inner():
        keys.append(current().idempotency_key)

    @activity(name="outer", retry=QUICKLY)
    def outer():
        inner()
        inner()
        if current().attempt == 1:
            raise OSError
        return current().idempotency_key

    @workflow(name="caller")
    def caller():
        key = outer()
        current().once("memo", inner)
        return key

    with SimulatedSystem() as system:
        run = system.start(caller)
        assert len({run.result(), *keys}) == 4 and keys[:2] == keys[2:4]
        assert list(run.info().steps) == ["caller", "outer"]


def test_a_thread_with_no_context_is_refused_and_one_with_a_copy_is_recorded(system, signals):
    @activity
    def work(number):
        signals.set("worked", number)
        return number

    graph = Workflow("threads")

    @graph.step
    def step(ctx):
        with ThreadPoolExecutor(3) as pool:
            refusal = pool.submit(work, 0).exception()
            jobs = [pool.submit(copy_context().run, work, number) for number in (1, 2, 3)]
        ctx.sleep(0)
        return type(refusal), [job.result() for job in jobs]

    assert result_of(system.start(graph)) == (StepMisuse, [1, 2, 3])
    assert sorted(signals.values("worked")) == ["1", "2", "3"]


def test_a_queue_limits_calls_over_runs_and_its_waiters_hold_no_worker(open_system, signals):
    @activity(queue=Queue("bank", concurrency=1))
    def charge(number):
        signals.set("order", f"in {number}")
        signals.wait("go")
        signals.set("order", f"out {number}")

    @workflow
    def pay(number):
        signals.set("began")
        charge(number)

    system = open_system(workers=2)
    runs = system.start_many(pay, range(4))
    signals.wait("began", 4)
    assert result_of(system.start(activity(name="other")(lambda: "free"))) == "free"
    signals.set("go")
    for run in runs:
        result_of(run)
    order = [line.split() for line in signals.values("order")]
    assert [word for word, _ in order] == 4 * ["in", "out"]


def test_a_rate_limits_calls_also_in_branches():
    times = []

    @activity(queue=Queue("api", rate=2, per=60))
    async def fetch():
        times.append(system.now)

    @workflow
    async def crawl():
        await asyncio.gather(*(fetch() for _ in range(5)))

    with SimulatedSystem() as system:
        system.start(crawl).result()
    assert [round((time - times[0]).total_seconds()) for time in times] == [0, 0, 60, 60, 120]


def test_a_call_shares_the_place_that_its_caller_holds():
    queue, graph = Queue("one", concurrency=1), Workflow("graph")
    inner = activity(name="inner", queue=queue)(lambda: "no deadlock")
    graph.step(lambda ctx: inner(), name="step", queue=queue)
    with SimulatedSystem() as system:
        assert system.start(graph).result() == "no deadlock"


def test_with_an_executor_it_runs_there_as_a_child_run(system, caller):
    @activity(name="where", executor="threads", retry=NEVER)
    def where(fails):
        if fails:
            raise Declined(5)
        return os.getpid()

    async def body(call, sleep):
        try:
            await call(where, True)
        except Declined as error:
            return error.code, await call(where, False), os.getpid()

    run = system.start(caller(body))
    code, there, here = result_of(run)
    assert code == 5 and there == os.getpid() != here
    assert system.run(run.info().steps["where#2"].child).result() == there


@pytest.mark.parametrize("option", [{"executor": "threads"}, {"undo": lambda result, lock: None}])
def test_arguments_that_must_be_stored_and_cannot_are_refused_before_any_work(
    system, signals, option
):
    work = activity(name="work", **option)(lambda lock: signals.set("worked"))
    error = failure_of(system.start(workflow(name="w")(lambda: work(threading.Lock())))).error
    assert error.type == "StepMisuse" and "its arguments are stored" in error.message
    assert not signals.count("worked")


def test_an_activity_started_by_itself_is_a_background_job(system, signals):
    @activity(retry=QUICKLY)
    async def send(to, *, subject):
        signals.set("keys", current().idempotency_key)
        if current().attempt == 1:
            raise OSError
        return f"{subject} to {to}"

    assert result_of(system.start(send.bind("ada", subject="hello"))) == "hello to ada"
    assert len(set(signals.values("keys"))) == 1


def test_a_large_result_is_replayed_whole(system, caller):
    @activity
    def load():
        return os.urandom(300_000)

    async def body(call, sleep):
        data = await call(load)
        await sleep(0)
        return len(data)

    assert result_of(system.start(caller(body))) == 300_000


def test_a_pause_stops_a_function_between_two_calls(system, signals):
    @activity
    def work(number):
        signals.set("worked", number)
        signals.wait("go")

    @workflow
    def loop():
        for number in range(3):
            work(number)

    run = system.start(loop)
    signals.wait("worked")
    run.pause()
    signals.set("go")
    eventually(lambda: run.info().steps[loop.__qualname__].status != "running")
    assert signals.values("worked") == ["0"]
    run.resume()
    result_of(run)
    assert signals.values("worked") == ["0", "1", "2"]


def test_tiny_functions_in_bulk_take_turns_in_a_worker_and_repeat_no_call(system):
    @activity
    def count(key):
        seen = current().kv.get(key) or b""
        current().effects.put(key, seen + b"x")

    @activity
    def fresh():
        return os.urandom(4).hex()

    @workflow
    def tiny(number):
        return [fresh(), fresh(), count(f"run {number}") if number % 10 == 0 else None]

    def has_yielded(run):
        return any(event.kind == "step_woke" for event in run.history())

    numbers = itertools.count()

    def batch():
        inputs = list(itertools.islice(numbers, 100))
        runs = system.start_many(tiny, inputs)
        for number, run in zip(inputs, runs, strict=True):
            first, second, _ = result_of(run)
            steps = run.info().steps.values()
            assert first != second and {(step.attempt, step.losses) for step in steps} == {(1, 0)}
            assert system.kv.get(f"run {number}") == (None if number % 10 else b"x")
        return any(map(has_yielded, runs))

    eventually(batch, timeout=100)


def test_a_result_whose_effects_are_refused_is_an_error_the_first_time_too(system):
    @activity(name="hand over")
    def hand_over():
        current().spawn("not registered")
        return "done"

    @workflow(name="caller")
    def caller():
        try:
            return hand_over()
        except ActivityFailed as failure:
            return failure.error.type

    assert result_of(system.start(caller)) == "InvalidWorkflow"
