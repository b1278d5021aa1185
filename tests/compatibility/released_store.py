"""Writes `released_store.zip`: `python -m tests.compatibility.released_store`, at commit 28c3fd9.

The store holds pickles of every public class, and steps that stopped half-way through their
journals. It is never written again, because every later release must open it as it is.
"""

import asyncio
import dataclasses
import enum
import json
import os
import pickle
import shutil
import tempfile
import time
import zipfile
from datetime import timedelta
from pathlib import Path

import msgspec

import perdure
import perdure.testing
from perdure import ActorSystem, Continue, Queue, Retry, RunFailed, WaitTimeout, Workflow
from perdure.actors.core.clock import SystemClock
from tests.fixtures.format_1 import DAY, WRITTEN_AT
from tests.support import DEADLINE, eventually

ARCHIVE = Path(__file__).with_suffix(".zip")
ONCE = Retry(attempts=1)
CENTURY = 36_500 * DAY
PROTOCOLS = (0, 2, 5)
EXECUTORS = ("threads", "processes")


def public_names():
    modules = (perdure, perdure.testing)
    return {name: getattr(module, name) for module in modules for name in module.__all__}


def describe(value):
    """A value as JSON data, in public names only, so that two releases can be compared."""
    names = {id(thing): name for name, thing in public_names().items() if callable(thing)}

    def data(value):
        if id(value) in names:
            return {"is": names[id(value)]}
        if isinstance(value, enum.Enum):
            return {"class": names.get(id(type(value))), "value": value.value}
        if value is None or isinstance(value, str | int | float):
            return value
        if isinstance(value, list | tuple):
            return {type(value).__name__: [data(item) for item in value]}
        if isinstance(value, dict):
            return {"dict": [[data(key), data(item)] for key, item in value.items()]}
        if callable(value):
            return {"callable": True}
        if not type(value).__module__.startswith("perdure"):
            return repr(value)
        classes = [c for c in type(value).__mro__ if id(c) in names or c.__module__ == "builtins"]
        return {
            "class": names.get(id(type(value))),
            "instance of": {names.get(id(c), c.__name__): True for c in classes},
            "fields": {name: data(getattr(value, name)) for name in _field_names(value)},
        }

    return data(value)


def _field_names(value):
    if isinstance(value, msgspec.Struct):
        return value.__struct_fields__
    if dataclasses.is_dataclass(value):
        return [field.name for field in dataclasses.fields(value)]
    names = [name for name in vars(value) if not name.startswith("_")]
    if isinstance(value, BaseException):
        names += ["args", *(["__notes__"] if hasattr(value, "__notes__") else [])]
    return names


# Steps that pickled workflows and workers import by name.


def numbers(ctx):
    return [1, 2, 3]


def double(ctx, item):
    return 2 * item


def total(ctx):
    return sum(ctx.result(double))


def do_nothing(ctx):
    pass


def produce(ctx):
    ctx.emit(ctx.input)
    ctx.once("memo", lambda: ctx.input)
    return ctx.input


def hold(ctx):
    """Keeps the values as its state, a memo and an input. Told to go on, it describes them."""
    if ctx.round == 0:
        return Continue(ctx.input)
    found = {
        "input": ctx.input,
        "result": ctx.result("produce"),
        "state": ctx.state,
        "memo": ctx.once("memo", lambda: ctx.input),
        "sent": ctx.wait("values"),
    }
    ctx.wait("go")
    found["unread input"] = ctx.wait("unread")
    found["own pickle"] = pickle.loads(ctx.kv.get("pickle/5"))
    return os.getpid(), {place: describe(values) for place, values in found.items()}


def holding(executor):
    workflow = Workflow(f"holds on {executor}")
    workflow.step(produce, executor=executor, retry=ONCE)
    workflow.step(hold, after=produce, executor=executor, retry=ONCE)
    return workflow


def summing():
    workflow = Workflow("sums", max_concurrent=2, timeout=DAY, on_finish=do_nothing)
    workflow.step(numbers, undo=do_nothing, queue=Queue("sums", concurrency=1), retry=ONCE)
    workflow.map(double, over=numbers, executor="threads")
    workflow.step(total, after=double, executor="threads")
    return workflow


def single(name, step, **options):
    workflow = Workflow(name)
    workflow.step(step, name="only", **{"executor": "threads", "retry": ONCE} | options)
    return workflow


def raised_by(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except BaseException as error:
        return error
    raise AssertionError(f"{call} raised nothing")


class Unloadable:
    def __reduce__(self):
        return getattr, ("", "a missing name")


def private_errors():
    """The errors of private classes that public calls raise."""
    caught = []
    asks = single("asks", lambda ctx: caught.append(raised_by(ctx.wait, "never")))
    with perdure.testing.SimulatedSystem() as system:
        asking = system.start(asks)
        unloadable = system.start(single("unloadable", lambda ctx: Unloadable()))
        return {
            "endless wait": raised_by(asking.result),
            "unknown step": raised_by(asking.result, "no such step"),
            "missing class": raised_by(unloadable.result),
            "suspension": caught[0],
        }


def handles(system):
    """The objects of private classes that public attributes and calls give, by how to get each."""
    run, ctx = system.start(single("idle", do_nothing)), perdure.testing.context()
    run.result(timeout=DEADLINE)
    return {
        "system.kv": system.kv,
        "system.gates": system.gates,
        "system.aio": system.aio,
        "system.aio.kv": system.aio.kv,
        "system.aio.gates": system.aio.gates,
        "system.aio.fences": system.aio.fences,
        "system.aio.purges": system.aio.purges,
        "run.aio": run.aio,
        "job.aio": system.purge("nobody").aio,
        "context()": ctx,
        "ctx.kv": ctx.kv,
        "ctx.aio": ctx.aio,
        "ctx.aio.kv": ctx.aio.kv,
    }


def specimens(system):
    """Every public class and function, and an instance of each class that can be pickled."""
    outcomes = []

    def decline(ctx):
        ctx.progress(1, 2, "halfway")
        ctx.emit("a line")
        raise ValueError("declined")

    # A stored traceback would otherwise hold this file's absolute path.
    decline.__code__ = decline.__code__.replace(co_filename="steps.py")
    fails = Workflow("fails")
    fails.step(numbers, executor="threads", undo=lambda ctx: outcomes.append(ctx.outcome))
    fails.map(double, over=numbers, executor="threads")
    fails.step(decline, after=double, executor="threads", retry=ONCE)
    failed = system.start(fails, id="failed")
    info = failed.wait(DEADLINE)
    system.schedule("yearly", fails, "0 0 1 6 *", tz="Europe/Paris")
    [schedule] = system.schedules()
    system.unschedule("yearly")
    error, stats = perdure.ErrorInfo("ValueError", "declined", "a traceback"), system.stats()
    with_arguments = {
        "RetryAfter": perdure.RetryAfter(1.5),
        "RunFailed": raised_by(failed.result),
        "RunCancelled": perdure.RunCancelled("a run", "changed my mind"),
        "PurgeFailed": perdure.PurgeFailed(7, error),
    }
    errors = {
        name: with_arguments.get(name) or kind("a message")
        for name, kind in public_names().items()
        if isinstance(kind, type) and issubclass(kind, Exception)
    }
    used = summing()
    system.start(used).result(timeout=DEADLINE)  # which leaves its built graph in it
    instances = [
        *(info, info.steps["decline"], info.steps["decline"].progress, *failed.failures()),
        *(error, stats, schedule, perdure.WorkerInfo("threads", "a worker", 1), *outcomes),
        system.purge("gone", reason="asked", details={"ticket": 7}).result(DEADLINE),
        perdure.PurgeOrder("gone", 7, principal="support", details=[1], compact=True),
        *failed.stream(),
        next(event for event in failed.history() if event.kind == "step_failed"),
        *(Retry(), Retry(5, timedelta(minutes=2), 3, 600, 0.5, 2), Queue("mail", 2, 10, 60)),
        *(Continue({"page": 2}, 5), perdure.Succeed(1), perdure.Skip("not needed")),
        *(perdure.Fail("no"), perdure.Cancel("stop")),
        *perdure.RunStatus,
        *perdure.StepStatus,
        *perdure.PurgeState,
    ]
    return {
        "names": public_names(),
        "methods": [Workflow.step, perdure.Stats.prometheus, stats.prometheus],
        "errors": errors,
        "private errors": private_errors(),
        "private classes": {way: type(handle) for way, handle in handles(system).items()},
        "instances": instances,
        "workflows": [summing(), used],
        "executors": [perdure.ThreadExecutor(1), perdure.ProcessExecutor(1)],
    }


# Where the runs of "journals" stop. Each is a run's id and its input.
STOPS = ("memo", "sleep", "named sleep", "wait", "timed wait", "call", "named call")


def journals(era, calls):
    """Memos and children give back their `era`, "old" or "new". `calls` lists the memos run."""

    def child(ctx):
        return ctx.input[0], era, ctx.run_id, ctx.wait("go") if ctx.input[1] else None

    def refuse(ctx):
        return perdure.Fail(era)

    def memo(ctx, name):
        return ctx.once(name, lambda: calls.append((ctx.run_id, name)) or era)

    def flaky(ctx):
        calls.append((ctx.run_id, "flaky"))
        raise ConnectionError(era)

    def every_call(ctx):
        stop = ctx.input
        seen = {"old key": ctx.once("key", lambda: ctx.idempotency_key), "first": memo(ctx, "a")}
        seen["caught"] = str(raised_by(ctx.once, "flaky", flaky, ctx))
        if stop == "memo":
            ctx.wait("go")
        ctx.sleep(0.001)
        ctx.sleep(DAY if stop == "sleep" else 0.001)
        ctx.sleep(DAY if stop == "named sleep" else 0.001, name="nap")
        seen["inputs"] = [ctx.wait("early"), ctx.wait("early", timeout=CENTURY)]
        try:
            ctx.wait("late", timeout=0.001)
        except WaitTimeout:
            seen["timed out"] = True
        if stop in ("wait", "timed wait"):
            ctx.wait("go", timeout=CENTURY if stop == "timed wait" else None)
        try:
            ctx.call("refuses")
        except RunFailed as failure:
            seen["refused"] = failure.error.message
        seen["children"] = [
            ctx.call("child", (0, False)),
            ctx.call("child", (1, stop == "call")),
            ctx.call("child", (2, stop == "named call"), name="last"),
        ]
        return seen | {"last": memo(ctx, "z"), "key": ctx.idempotency_key}

    async def gather(ctx):
        key = await ctx.aio.once("key", lambda: ctx.idempotency_key)
        children = await asyncio.gather(
            ctx.aio.call("child", (0, False)),
            ctx.aio.call("child", (1, True)),
            ctx.aio.call("child", (2, False), name="last"),
        )
        return {"old key": key, "key": ctx.idempotency_key, "children": children}

    steps = {"child": child, "refuses": refuse, "journals": every_call, "gathers": gather}
    return [single(name, step) for name, step in steps.items()]


def keys(seen):
    """Waits for "go", notes each kind of idempotency key and child id in `seen`, and fails."""

    def note(ctx, item=None):
        place = ctx.step if ctx.outcome is None else f"clean-up of {ctx.step}"
        seen[f"{ctx.run_id}, {place}, item {item}, round {ctx.round}"] = ctx.idempotency_key

    def rounds(ctx):
        note(ctx)
        return Continue() if ctx.round == 0 else ["a", "b"]

    def parent(ctx):
        seen[f"{ctx.run_id}, called"] = ctx.call("own id")
        seen[f"{ctx.run_id}, called again"] = ctx.call("own id")
        seen[f"{ctx.run_id}, called by name"] = ctx.call("own id", name="named")
        seen[f"{ctx.run_id}, spawned"] = ctx.spawn("own id")
        note(ctx)
        return perdure.Fail("so that it is undone")

    workflow = Workflow("keys", on_finish=note)
    workflow.step(lambda ctx: ctx.wait("go"), name="ask", executor="threads")
    workflow.step(rounds, after="ask", undo=note, executor="threads")
    workflow.map(note, name="each", over=rounds, undo=note, executor="threads")
    workflow.step(parent, after="each", executor="threads")
    return [workflow, single("own id", lambda ctx: ctx.run_id)]


def unpack(directory):
    shutil.unpack_archive(ARCHIVE, directory)
    return directory


def waits_for(run, name):
    return any(step.waiting_for == name for step in run.info().steps.values())


def fill(directory):
    offset = WRITTEN_AT.timestamp() - time.time()
    SystemClock.now = staticmethod(lambda: time.time() + offset)
    workflows = [*map(holding, EXECUTORS), *journals("old", []), *keys({})]
    system = ActorSystem(directory, workflows)

    def put(key, value):
        system.start(single("puts", lambda ctx: ctx.effects.put(key, value))).result()

    values = specimens(system)
    put("description", json.dumps(describe(values)))
    for protocol in PROTOCOLS:
        put(f"pickle/{protocol}", pickle.dumps(values, protocol))
    for executor in EXECUTORS:
        run = system.start(f"holds on {executor}", values, id=executor)
        run.send("values", values)
        run.send("unread", values)
        eventually(lambda run=run: waits_for(run, "go"))
    put("checkpoint", system.run("threads").checkpoint())

    for stop in STOPS:
        run = system.start("journals", stop, id=stop)
        run.send("early", 1)
        run.send("early", 2)
    system.start("gathers", id="gathers")
    system.start("keys", id="keys")

    def has_stopped(run):
        step = next(iter(run.info().steps.values()))
        if step.child is not None:
            return waits_for(system.run(step.child), "go")
        if run.id.endswith("sleep"):
            return step.wake_at is not None and step.wake_at > WRITTEN_AT + timedelta(hours=1)
        return step.waiting_for == "go"

    for run_id in (*STOPS, "gathers", "keys"):
        eventually(lambda run_id=run_id: has_stopped(system.run(run_id)))
    eventually(lambda: not list(system.runs(status="running")))
    system.compact()
    system.close()


def write(archive):
    with tempfile.TemporaryDirectory() as directory:
        fill(directory)
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as packed:
            for name in ("format", "data.mdb"):
                packed.write(Path(directory, name), name)


if __name__ == "__main__":
    from tests.compatibility import released_store  # so that no pickle names `__main__`

    released_store.write(ARCHIVE)
    print(f"wrote {ARCHIVE.name}, {ARCHIVE.stat().st_size:,} bytes")
