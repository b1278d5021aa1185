"""Changes one byte of a store, place after place: `python -m tests.faults.damage CHANGES [SEED]`.

It is a program of its own since the fault that it looks for may be a signal.
"""

import faulthandler
import logging
import random
import shutil
import sys
from collections import Counter
from pathlib import Path

import perdure
from perdure.actors.core.clock import SystemClock
from tests.faults.scratch import scratch_folder
from tests.fixtures import format_1

BLOCK = 4096  # of the write-ahead log, and of LMDB in this store
LMDB_HEADER = 152  # at the start of each of the first two blocks


def contents(client):
    """All that callers can read."""
    client.gates.release("held", "operator")
    runs = [run for run in client.runs() if run.id != "doomed"]  # whose account is locked
    return (
        [(run.info(), [describe(event) for event in run.history()]) for run in runs],
        [list(client.kv.scan(account=account)) for account in (None, "acme", "held")],
        [job.info() for job in client.purges.jobs()],
        client.schedules(),
        client.gates.held(),
    )


def describe(event):
    return event.kind, event.at, event.step, event.details, event.value and event.value.load()


def read_write_and_read(directory):
    """The second opening shows whether writing to a damaged store made matters worse."""
    with perdure.connect(directory) as client:
        before = contents(client)
        client.run("failed").delete()
        client.run("waiting").pause()
    with perdure.connect(directory) as client:
        return before, contents(client)


def choose_place(chance, files):
    """Headers and bytes in use are favoured, since most of a store is empty room."""
    name = chance.choices(list(files), [len(content) ** 0.25 for content in files.values()])[0]
    content = files[name]
    while True:
        block = chance.randrange(0, len(content), BLOCK)
        places = [block + chance.randrange(BLOCK) for _ in range(4)]
        places += [
            block + chance.randrange(24),
            chance.choice([0, BLOCK]) + chance.randrange(LMDB_HEADER),
        ]
        place = chance.choice(places)
        if any(content[place : place + 8]):
            return name, place


def sweep(folder, changes, seed):
    chance, tally = random.Random(seed), Counter()
    killed, closed = format_1.unpack(folder / "killed"), format_1.unpack(folder / "closed")
    perdure.connect(closed).close()
    for name in ("reserve", ".gitignore"):  # they hold no data
        (closed / name).unlink()
    stores = [{file.name: file.read_bytes() for file in it.iterdir()} for it in (killed, closed)]
    expected = read_write_and_read(killed)
    for _ in range(changes):
        files = {name: content for name, content in chance.choice(stores).items() if content}
        name, place = choose_place(chance, files)
        damaged = bytearray(files[name])
        damaged[place] ^= chance.choice([1 << chance.randrange(8), chance.randrange(1, 256)])
        change = f"byte {place} of {name} is {damaged[place]}, beside {sorted(files)}"
        print(change, file=sys.stderr, flush=True)
        (directory := folder / "damaged").mkdir()
        for each, content in (files | {name: damaged}).items():
            (directory / each).write_bytes(content)
        try:
            assert read_write_and_read(directory) == expected, f"wrong data when {change}"
            tally["harmless"] += 1
        except perdure.CorruptStore:
            tally["refused"] += 1
        shutil.rmtree(directory)
    return tally


def main(changes, seed=0):
    faulthandler.enable()
    logging.disable()
    SystemClock.now = format_1.WRITTEN_AT.timestamp  # so that no timer changes what is read
    with scratch_folder("perdure-damage-") as folder:
        tally = sweep(Path(folder), changes, seed)
    print(f"{tally['refused']} refused, {tally['harmless']} harmless")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
