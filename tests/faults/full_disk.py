"""A host whose disk fills up and then has room again: `python -m tests.faults.full_disk ...`.

It is a program of its own since it limits its process, or needs a mount of its own.
"""

import contextlib
import itertools
import resource
import sys
from pathlib import Path

import pytest

from perdure import ActorSystem, StorageError
from tests.faults import bank
from tests.support import eventually


class SizeLimit:
    """No write goes past this far into any file, which needs no privilege."""

    def fill(self):
        self._limit(100_000)

    def free(self):
        self._limit(resource.getrlimit(resource.RLIMIT_FSIZE)[1])

    def _limit(self, size):
        hard = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, hard))


class SmallDisk:
    def __init__(self, folder):
        self._ballast = folder / "ballast"

    def fill(self):
        with self._ballast.open("ab", buffering=0) as file, contextlib.suppress(OSError):
            for _ in range(4096):  # bounded, should the folder not be on a small disk after all
                file.write(bytes(4096))

    def free(self):
        self._ballast.unlink()


def main(kind, folder):
    disk = SizeLimit() if kind == "limit" else SmallDisk(folder)
    trail = bank.Trail("trail")
    workflow = bank.transfers(trail)
    ids = (f"t{number}" for number in itertools.count())

    def open_system():
        return ActorSystem(folder / "state", [workflow], workers=2)

    def work_until_full(system):
        """Gives the transfer that was refused."""
        bank.finish(bank.begin(system, workflow, trail, next(ids)), trail)
        disk.fill()
        with pytest.raises(StorageError, match="free space"):
            for run_id in itertools.islice(ids, 2_000):
                bank.begin(system, workflow, trail, run_id)
        return run_id

    def check_while_full(system):
        for write in (system.compact, lambda: system.gates.take("acme", "operator")):
            with pytest.raises(StorageError):
                write()
        assert bank.audit(system, trail) > 0

    def repeat(system, run_id):
        with contextlib.suppress(StorageError):
            return bank.begin(system, workflow, trail, run_id)

    with open_system() as system:
        refused = work_until_full(system)
        check_while_full(system)
        disk.free()
        eventually(lambda: repeat(system, refused))
        bank.finish_all(system, trail)
        # The other steps also run again when they conflict or wait.
        receipts = {n for (_, step), n in bank.executions(trail).items() if step == "receipt"}
        assert receipts == {1}, "a step ran again because its commit had failed"
        system.compact()  # which leaves no free page in the file
        refused = work_until_full(system)

    with open_system() as system:  # it closed on a full disk, and opens on one
        assert bank.audit(system, trail) > 0
        disk.free()
        eventually(lambda: repeat(system, refused))
        bank.finish_all(system, trail)
        assert bank.audit(system, trail) == int(refused[1:]) + 1
        print(int(refused[1:]) + 1)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
