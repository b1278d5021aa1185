"""Add up a folder of sales files every night, and rerun only the files that failed.

    python examples/nightly_files.py [FOLDER]           # now; finishes a run that was killed
    python examples/nightly_files.py [FOLDER] --retry   # once you have fixed the bad files
    python examples/nightly_files.py [FOLDER] --serve   # every night, until Ctrl-C

Each file is JSON: [{"product": "tea", "cents": 450}, ...]. With no FOLDER, it makes a sample.
"""

import argparse
import json
import sys
import threading
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import TypedDict

import msgspec

from perdure import ActorSystem, Context, NonRetryable, Queue, Run, Workflow


class Sale(TypedDict):
    product: str
    cents: int


nightly = Workflow[str, dict[str, int]]("nightly")


@nightly.step
def find_files(ctx: Context[str]) -> list[str]:
    visible = (path for path in Path(ctx.input).iterdir() if not path.name.startswith("."))
    return sorted(path.name for path in visible if path.suffix.lower() == ".json")


@nightly.map(over=find_files, on_error="collect", queue=Queue("disk", concurrency=4), timeout=60)
def read_file(ctx: Context[str], name: str) -> Counter[str]:
    try:
        sales = msgspec.convert(json.loads(Path(ctx.input, name).read_bytes()), list[Sale])
    except ValueError as error:  # unlike an OSError, this will not pass by itself
        raise NonRetryable(str(error)) from error
    totals: Counter[str] = Counter()
    for sale in sales:
        totals[sale["product"]] += sale["cents"]
    return totals


@nightly.step(after=[read_file])
def add_up(ctx: Context[str]) -> dict[str, int]:
    totals: Counter[str] = Counter()
    for result in ctx.result(read_file):
        if isinstance(result, Counter):  # a failed file's place holds its error
            totals.update(result)
    return dict(sorted(totals.items()))


def report(run: Run[dict[str, int]]) -> bool:
    """Print the totals, and say whether every file is in them."""
    totals, names, failures = run.result(), run.result("find_files"), run.failures()
    print(f"{len(names) - len(failures)} of {len(names)} files: {totals}")
    for failure in failures:
        print(f"{names[failure.item]!r}: {failure.error.message}; fix it and use --retry")
    return not failures


def serve(folder: Path) -> None:
    with suppress(KeyboardInterrupt), ActorSystem(folder / ".perdure", [nightly]) as system:
        system.schedule("nightly", nightly, "30 2 * * *", tz="Europe/Paris", input=str(folder))
        print("next run:", system.schedules()[0].next_at, flush=True)
        threading.Event().wait()


def run_now(folder: Path, retry: bool) -> bool:
    with ActorSystem(folder / ".perdure", [nightly]) as system:
        last = next(system.runs(), None)
        if last and last.info().closed_at is None:
            return report(last)
        return report(last.retry() if last and retry else system.start(nightly, str(folder)))


def sample_folder() -> Path:
    folder = Path("example-state/sales")
    if not folder.exists():
        folder.mkdir(parents=True)
        for shop in range(100):
            sales = [{"product": "tea", "cents": 450}, {"product": "cake", "cents": shop}]
            (folder / f"shop-{shop}.json").write_text(json.dumps(sales))
        (folder / "shop-7.json").write_text('[{"product": "tea", "cents": "4,50"}]')
    return folder


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Add up a folder of sales files.")
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--retry", action="store_true", help="read only the files that failed")
    parser.add_argument("--serve", action="store_true", help="stay, and run at 02:30 each night")
    arguments = parser.parse_args()
    folder = arguments.folder or sample_folder()
    if not folder.is_dir():
        parser.error(f"{str(folder)!r} is not a folder")
    if arguments.serve:
        serve(folder.resolve())
    elif not run_now(folder.resolve(), arguments.retry):
        sys.exit(1)
