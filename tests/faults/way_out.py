"""An operator's way out of a full disk: `python -m tests.faults.way_out SMALL_DISK CASE`."""

import contextlib
import itertools
import os
import sys
from pathlib import Path

import pytest

from perdure import ActorSystem, RunNotFound, StorageError, Workflow, connect
from tests.faults.full_disk import SmallDisk
from tests.support import DEADLINE, eventually

echo, asks = Workflow("echo"), Workflow("asks")
echo.step(lambda ctx: ctx.input, name="echo", executor="threads")
asks.step(lambda ctx: ctx.wait("answer"), name="ask", executor="threads")


def prepare(system):
    for run in system.start_many(echo, [os.urandom(50_000) for _ in range(20)], account="large"):
        run.result(timeout=DEADLINE)
    system.start(echo, "kept", id="kept").result(timeout=DEADLINE)
    system.start(echo, id="done").result(timeout=DEADLINE)
    for run_id in ("unwanted", "wanted"):
        system.start(asks, id=run_id).wait(DEADLINE)


def fill(system, disk, size):
    """Leave a start of `size` bytes that cannot commit."""
    disk.fill()
    with pytest.raises(StorageError):
        for _ in itertools.repeat(None, 2_000):
            system.start(asks, os.urandom(size))


def find_the_way_out(open_client):
    with open_client() as client:
        client.backup("backup")
    with connect("backup") as backup:
        assert backup.run("kept").result() == "kept"
    with open_client() as client:
        assert client.run("unwanted").cancel()
    with open_client() as client:
        client.run("done").delete()
    with open_client() as client:
        assert client.purge("large").result(DEADLINE).runs_erased == 20


def check_that_work_goes_on(system):
    def answer():
        with contextlib.suppress(StorageError):
            system.run("wanted").send("answer", 42, id="once")
            return True

    eventually(answer)
    assert system.run("wanted").result(timeout=DEADLINE) == 42
    assert system.run("unwanted").status == "cancelled"
    assert list(system.runs(account="large")) == []
    with pytest.raises(RunNotFound):
        system.run("done")


def main(folder, case):
    disk, path = SmallDisk(folder), folder / "state"
    with ActorSystem(path, [echo, asks]) as system:
        prepare(system)
        fill(system, disk, 20_000_000 if case == "huge" else 1_000)
        if case != "closed":
            find_the_way_out(lambda: contextlib.nullcontext(system))
            disk.free()
            check_that_work_goes_on(system)
    if case == "closed":
        find_the_way_out(lambda: connect(path))
        disk.free()
    with ActorSystem(path, [echo, asks]) as system:
        check_that_work_goes_on(system)
    print("out")


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
