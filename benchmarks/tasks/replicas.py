"""Perdure on PostgreSQL with several replicas: their calls, their steps, a takeover, and rest."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import psutil

from benchmarks import database, usage
from benchmarks.engines import POSTGRES_URL_VARIABLE
from benchmarks.engines.on_postgres import store_for
from benchmarks.tasks import throughput
from benchmarks.tasks.population import BATCH, populate
from benchmarks.tasks.strain import run_all
from benchmarks.trial import Metrics, Trial, check, timed
from benchmarks.workflows import FIXED
from perdure import ActorSystem

WORKERS = 4
NAP = 0.05
TAKEOVERS = 3
SETTLING = 2.0  # seconds after the last work, before a replica counts as idle
RETENTION = 10.0
SAMPLES = 20


def open_system(trial: Trial, **options: Any) -> ActorSystem:
    return ActorSystem(store_for(str(trial.directory)), FIXED.values(), **options)


def serve(trial: Trial) -> None:
    """Be a replica until the input is closed."""
    with open_system(trial, workers=WORKERS):
        print("open", flush=True)
        sys.stdin.read()


@contextmanager
def replica(trial: Trial, url: str | None = None) -> Iterator[subprocess.Popen[bytes]]:
    """Another process that has opened the store. The first is the owner."""
    env = os.environ | {POSTGRES_URL_VARIABLE: url or database.url()}
    command, pipe = trial.command("replicas.serve"), subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env) as process:
        check(process.stdout and process.stdout.readline(), b"open\n", "a replica's answer")
        yield process


def check_owner(trial: Trial, pid: int) -> None:
    holder = database.execute(f"select holder from {database.schema_for(trial.directory)}.store")
    check(int(holder.split(":")[-2]), pid, "the owner's process")


def follower_latency(trial: Trial) -> Metrics:
    with replica(trial) as owner:
        metrics = throughput.latency(trial)
        check_owner(trial, owner.pid)
    return metrics


def naps(count: int, trial: Trial) -> Metrics:
    """`trial.size` sleeping steps for each of `count` replicas, of which this is the owner."""
    with open_system(trial, workers=WORKERS) as system, ExitStack() as others:
        for _ in range(count - 1):
            others.enter_context(replica(trial))
        while len(system.stats().workers) < count * WORKERS:
            run_all(system, "nap", [NAP] * 4 * count * WORKERS)
        inputs = [NAP] * count * trial.size
        seconds, results = timed(partial(run_all, system, "nap", inputs))
        check(results, inputs)
    return {"rate": len(inputs) / seconds}


one_replica = partial(naps, 1)
three_replicas = partial(naps, 3)


def takeover(trial: Trial) -> Metrics:
    """From the owner's SIGKILL to the result of a waiting run that is sent its input just then."""
    with open_system(trial) as system:
        populate(system, "waiting", range(trial.size))
        check(system.count(status="waiting"), trial.size, "the number of waiting runs")
    times = []
    for number in range(TAKEOVERS):
        with replica(trial) as owner, open_system(trial) as system:
            check(run_all(system, "single", [0]), [1])
            run = system.run(f"run-{number}")
            check_owner(trial, owner.pid)
            await_renewal(trial)
            began = time.perf_counter()
            owner.send_signal(signal.SIGKILL)
            run.send("go", 1)
            check(run.result(), number + 1)
            times.append(time.perf_counter() - began)
    return {"s": max(times)}


def await_renewal(trial: Trial) -> None:
    """An owner that dies just after it has renewed its lease is the longest to wait for."""
    query = f"select expires_at from {database.schema_for(trial.directory)}.store"
    expiry = database.execute(query)
    while database.execute(query) == expiry:
        time.sleep(0.005)


def idle(trial: Trial) -> Metrics:
    """An owner and a follower that have worked, watched for `trial.size` seconds."""
    with ExitStack() as stack:
        watched = {}
        for role in "owner", "follower":
            proxy, url = stack.enter_context(database.behind_proxy())
            watched[role] = proxy, stack.enter_context(replica(trial, url)).pid
        with open_system(trial, workers=1) as system:
            check(run_all(system, "nap", [NAP] * 50), [NAP] * 50)
        time.sleep(SETTLING)

        def counters() -> Metrics:
            found = {}
            for role, (proxy, pid) in watched.items():
                found[f"{role} cpu"] = 100 * usage.of_host_and_workers(str(pid)).cpu
                found[f"{role} queries"] = proxy.requests
            return found

        before = counters()
        seconds, _ = timed(partial(time.sleep, trial.size))
        metrics = {name: (value - before[name]) / seconds for name, value in counters().items()}
        for role, (_, pid) in watched.items():
            family = [host := psutil.Process(pid), *host.children(recursive=True)]
            metrics[f"{role} connections"] = sum(len(each.net_connections()) for each in family)
        check_owner(trial, watched["owner"][1])
    return metrics


def retention(trial: Trial) -> Metrics:
    """The tables' size at its peak in each half of `trial.size` runs that soon expire."""
    schema, sizes = database.schema_for(trial.directory), []
    batch = min(BATCH, trial.size // SAMPLES)
    began = time.perf_counter()
    with open_system(trial, retention=RETENTION) as system:
        for done in range(batch, trial.size + 1, batch):
            check(run_all(system, "single", list(range(batch))), list(range(1, batch + 1)))
            sizes.append(database.size_of(schema) / 1e6)
            if done % (trial.size // SAMPLES) < batch:
                seconds, kept = time.perf_counter() - began, system.count()
                print(f"{done:,} runs, {seconds:.0f} s: {kept:,} kept, {sizes[-1]:.1f} MB")
    first, second = max(sizes[: len(sizes) // 2]), max(sizes[len(sizes) // 2 :])
    return {
        "mb": max(sizes),
        "growth": second / first,
        "rate": trial.size / (time.perf_counter() - began),
    }
