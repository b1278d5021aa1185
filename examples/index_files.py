"""Index a folder's words, get killed halfway, and carry on.

python examples/index_files.py [FOLDER]     # by default, Python's standard library
"""

import argparse
import re
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import Counter
from pathlib import Path

from perdure import ActorSystem, Client, Context, Run, RunStatus, StepStatus, Workflow, connect

ACCOUNT, RUN_ID = "acme", "index-1"
MOST_FILES = 2_000
WORD = re.compile(r"[^\W\d_]{4,}")

index = Workflow("index")


@index.step
def find_files(ctx: Context) -> list[str]:
    folder = Path(ctx.input["folder"])
    found = (path for path in folder.rglob("*") if path.suffix in (".py", ".md", ".rst", ".txt"))
    wanted = (path for path in found if "site-packages" not in path.relative_to(folder).parts)
    return sorted(str(path) for path in wanted if path.is_file())[:MOST_FILES]


@index.map(over=find_files)
def index_file(ctx: Context, path: str) -> dict[str, int]:
    with open(ctx.input["diary"], "a") as diary:  # outside Perdure, so that every execution shows
        print(ascii(path), file=diary)
    words = Counter(WORD.findall(Path(path).read_text("utf-8", "replace").lower()))
    commonest = dict(words.most_common(20))
    ctx.effects.put(f"words/{ctx.idempotency_key}", f"{path!a}\n{' '.join(commonest)}")
    return commonest


@index.step(after=[index_file])
def publish(ctx: Context) -> list[tuple[str, int]]:
    approver = ctx.wait("approval")
    ctx.effects.put("published-by", approver)
    return sum(map(Counter, ctx.result(index_file)), Counter()).most_common(5)


def show_progress(run: Run) -> tuple[int, int]:
    items = run.info().steps["index_file"].items or {}
    done, total = items.get(StepStatus.COMPLETED, 0), sum(items.values())
    bar = "#" * (30 * done // max(total, 1))
    print(f"\r  [{bar:30}] {done}/{total} files", end="", flush=True)
    return done, total


def host_until_killed(scratch: Path, folder: Path) -> None:
    with ActorSystem(scratch / "state", [index]) as system:
        job = {"folder": str(folder), "diary": str(scratch / "diary")}
        run = system.start(index, job, id=RUN_ID, account=ACCOUNT)
        while run.status is RunStatus.RUNNING:
            done, total = show_progress(run)
            if total and 2 * done >= total:
                break
            time.sleep(0.05)
        signal.raise_signal(signal.SIGKILL)


def indexed_files(system: Client) -> set[str]:
    return {value.decode().split("\n")[0] for _, value in system.kv.scan("words/", account=ACCOUNT)}


def files_mention(directory: Path, text: str) -> bool:
    return any(text.encode() in path.read_bytes() for path in directory.iterdir() if path.is_file())


def expect(holds: bool, claim: str) -> None:
    print(f"  {'ok' if holds else 'NOT SO'}: {claim}")
    if not holds:
        sys.exit(1)


def finish(system: ActorSystem, settled: set[str], diary: Path, executed_before: int) -> None:
    run = system.run(RUN_ID)
    while run.status is RunStatus.RUNNING:
        show_progress(run)
        time.sleep(0.05)
    _, total = show_progress(run)

    print(f"\n3. The run waits for {run.wait().steps['publish'].waiting_for!r}. Sending it.")
    run.send("approval", "the demo")
    print("  commonest words:", ", ".join(f"{word} ({count})" for word, count in run.result()))

    executed = diary.read_text().splitlines()
    again = settled.intersection(executed[executed_before:])
    expect(len(indexed_files(system)) == total, f"each of {total} files has one index entry")
    expect(not again, f"of {len(settled)} steps settled before the kill, {len(again)} ran again")
    print(f"  {len(executed) - total} step(s) caught in flight ran twice, and settled once")


def purge(system: ActorSystem, state: Path) -> None:
    print(f"4. Purging account {ACCOUNT!r}.")
    expect(files_mention(state, RUN_ID), "before, the store's files hold the run")
    report = system.purge(ACCOUNT, reason="the demo is over", compact=True).result()
    expect(not indexed_files(system), f"{report.runs_erased} run and its keys are erased")
    expect(not files_mention(state, RUN_ID), "no file holds the run any more")


def main(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        (scratch / "diary").touch()
        print(f"1. Indexing {str(folder)!r}; the host will SIGKILL itself halfway.", flush=True)
        host = subprocess.run([sys.executable, __file__, folder, "--host-in", scratch])
        print()
        expect(host.returncode == -signal.SIGKILL, "the host was killed")

        print("2. Opening the directory again.")
        with connect(scratch / "state") as client:  # which runs no step, so nothing moves
            settled = indexed_files(client)
        executed_before = len((scratch / "diary").read_text().splitlines())
        with ActorSystem(scratch / "state", [index]) as system:
            finish(system, settled, scratch / "diary", executed_before)
            purge(system, scratch / "state")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Index a folder's words, through a SIGKILL.")
    parser.add_argument("folder", nargs="?", type=Path, default=sysconfig.get_path("stdlib"))
    parser.add_argument("--host-in", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if not arguments.folder.is_dir():
        parser.error(f"{str(arguments.folder)!r} is not a folder")
    if arguments.host_in:
        host_until_killed(arguments.host_in, arguments.folder)
    else:
        main(arguments.folder.resolve())
