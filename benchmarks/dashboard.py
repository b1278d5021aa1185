"""How soon the dashboard's pages are whole in a large store: `python -m benchmarks.dashboard`.

Every page is asked for from a cold cache, and again for as long as it says that it is unfinished,
as a browser does. Meanwhile another process keeps asking the engine a small query.
"""

import argparse
import contextlib
import html
import logging
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from http.client import HTTPConnection
from pathlib import Path
from statistics import median
from typing import NamedTuple
from urllib.parse import urlsplit

import perdure
from benchmarks import usage
from perdure import ActorSystem, Context, Retry, Workflow
from perdure._ui.serve import serve

BATCH, WORKFLOWS, ACCOUNTS = 250, 5, 10
TOKEN = "benchmark"
UNFINISHED = 'data-refresh="0"'
FURTHER = re.compile(r'href="([^"]*below=[^"]*)"')  # the link on a list whose search was cut short

# Only the first page of the map reads its log, so the order matters.
PAGES = {
    "All runs": "/",
    "Runs by workflow and status": "/?workflow=w1&status=failed",
    "Runs by a tag that all have": "/?tag=all%3Dy",
    "Runs by a tag that 10,000 have": "/?tag=batch%3D0",
    "Runs by two common tags that none has together": "/?tag=half%3D0&tag=other%3D1",
    "Runs by tag, workflow, account and time": "/?tag=all%3Dy&workflow=w1&account=a1&since=30d",
    "The overview of 15 minutes": "/overview?span=15m",
    "The overview of 7 days": "/overview?span=7d",
    "The map's run, at the first look": "/run?id=big",
    "Then its items": "/run?id=big&step=each",
    "Then their history": "/run?id=big&step=each&view=history&page=2",
}


class Timing(NamedTuple):
    seconds: float
    cpu: float  # of the host and the dashboard together
    longest_wait: float  # of a query to the engine


def divide(ctx: Context[int]) -> float:
    return 1 / ctx.input


def fill(store: Path, runs: int, items: int) -> None:
    """One run in 50 fails, and one item in 1,000. Each batch has its workflow, account and tags."""
    once = Retry(attempts=1)
    big = Workflow[int, object]("big")
    big.step(lambda ctx: list(range(ctx.input)), name="items")
    big.map(
        lambda ctx, n: 1 / (n % 1000), name="each", over="items", on_error="collect", retry=once
    )
    small = [Workflow.sequence(f"w{n}", [divide], retry=once) for n in range(WORKFLOWS)]
    with ActorSystem(store, [big, *small]) as system:
        system.start(big, items, id="big").wait()
        for number, first in enumerate(range(0, runs, BATCH)):
            half = str(number % 2)
            tags = {"all": "y", "batch": str(first // 10_000), "half": half, "other": half}
            inputs = [n % 50 for n in range(first, min(first + BATCH, runs))]
            workflow, account = small[number % WORKFLOWS], f"a{number % ACCOUNTS}"
            system.start_many(workflow, inputs, tags=tags, account=account)[-1].wait()
        for straggler in system.runs(status="running"):
            straggler.wait()


def host(store: str, has_dashboard: bool) -> None:
    """The owner's process. Like `perdure ui`, it prints a line when it is ready."""
    with ActorSystem(store) as system:
        if has_dashboard:
            serve(system, port=0, token=TOKEN)
        else:
            print(flush=True)
            threading.Event().wait()


@contextlib.contextmanager
def process(*arguments: str) -> Iterator[tuple[int, str]]:
    """A Python process's id, and the first line that it prints."""
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.PIPE, text=True) as child:
        try:
            assert child.stdout is not None
            yield child.pid, child.stdout.readline()
        finally:
            child.terminate()


def load(server: HTTPConnection, path: str) -> None:
    while True:
        server.request("GET", path, headers={"Authorization": f"Bearer {TOKEN}"})
        page = (response := server.getresponse()).read().decode()
        if response.status != 200:
            raise RuntimeError(f"{path} answered {response.status}")
        if further := FURTHER.search(page):
            path = "/" + html.unescape(further[1]).removeprefix("./")
        elif UNFINISHED not in page:
            return


@contextlib.contextmanager
def probing(client: perdure.Client) -> Iterator[list[float]]:
    """Gathers how long the engine takes to answer, for the length of the block."""
    waits, done = list[float](), threading.Event()

    def probe() -> None:
        while not (waits and done.wait(0.005)):
            began = time.perf_counter()
            client.kv.get("absent")
            waits.append(time.perf_counter() - began)

    (thread := threading.Thread(target=probe)).start()
    try:
        yield waits
    finally:
        done.set()
        thread.join()


def measure(store: Path, *, is_inside: bool) -> Iterator[tuple[str, Timing]]:
    with contextlib.ExitStack() as stack:
        script = f"from benchmarks.dashboard import host; host({str(store)!r}, {is_inside})"
        started = [stack.enter_context(process("-c", script))]
        if not is_inside:
            command = "-m", "perdure", "ui", "--dir", str(store), "--port", "0", "--token", TOKEN
            started.append(stack.enter_context(process(*command)))
        client = stack.enter_context(perdure.connect(store))
        server = HTTPConnection(urlsplit(started[-1][1].split()[-1]).netloc)
        stack.callback(server.close)

        def cpu() -> float:
            return sum(usage.of_process(str(pid)).cpu for pid, _ in started)

        load(server, "/system")  # answers once the server has started
        for title, path in PAGES.items():
            with probing(client) as waits:
                began, used = time.perf_counter(), cpu()
                load(server, path)
                seconds, used = time.perf_counter() - began, cpu() - used
            yield title, Timing(seconds, used, max(waits))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dir", type=Path, default=Path("build"), help="keeps the store")
    parser.add_argument("--runs", type=int, default=1_000_000)
    parser.add_argument("--items", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    logging.disable(logging.ERROR)  # the failures are meant
    folder = options.dir / f"dashboard-{options.runs}-{options.items}"
    if not (folder / "filled").exists():
        shutil.rmtree(folder, ignore_errors=True)
        fill(folder / "store", options.runs, options.items)
        (folder / "filled").touch()
    timings = defaultdict[str, tuple[list[Timing], list[Timing]]](lambda: ([], []))
    for _ in range(options.rounds):
        for is_inside in (False, True):
            for title, timing in measure(folder / "store", is_inside=is_inside):
                timings[title][is_inside].append(timing)
    print(f"{os.cpu_count()} cores; milliseconds; medians of {options.rounds} rounds\n")
    print(
        "| Page | `perdure ui`: whole | CPU | Longest wait | Mounted: whole | CPU | Longest wait |"
    )
    print("|---|" + "--:|" * 6)
    for title, places in timings.items():
        columns = (column for rounds in places for column in zip(*rounds, strict=True))
        print(f"| {title} |", " | ".join(f"{1000 * median(each):,.0f}" for each in columns), "|")


if __name__ == "__main__":
    main()
