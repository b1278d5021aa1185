"""Cuts the power under a store: `python -m tests.faults.power_loss LIVES [SEED [FAULT]]`.

A life is a series of commits, compactions, backups, upgrades, closes and kills on a new store, in
which some syncs fail. At every sync and acknowledgement, a model of the disk gives files that a
power cut could leave. They must open, and hold what was acknowledged. A FAULT breaks the store on
purpose.

It is a program of its own since it runs with `intercept.c` preloaded. It needs Linux and `cc`.
"""

import contextlib
import ctypes
import errno
import faulthandler
import fcntl
import os
import random
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

from perdure import CorruptStore, StorageError
from perdure.storage.backends.lmdb.backend import DirectoryBackend
from perdure.storage.backends.lmdb.directory import Directory
from perdure.storage.copy import LiveCopy
from tests.faults.disk_model import Disk
from tests.faults.scratch import scratch_folder

STORE, ACTIONS_PER_LIFE = "new/parents/state", 25
LIBRARY = "PERDURE_TEST_INTERCEPT"
FAULTS = {  # each of these is made to do nothing
    "log_not_synced": "perdure.storage.backends.lmdb.wal_file.sync_data",
    "parents_not_synced": "perdure.storage.backends.lmdb.directory.sync_parents",
    "directory_not_synced": "perdure.storage.backends.lmdb.directory.sync",
    "failed_header_trusted": "perdure.storage.backends.lmdb.file.LmdbFile.settle",
}
WriteHook = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_long, ctypes.c_long)
SyncHook = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)


def open_store(path):
    Directory(path).create()
    return DirectoryBackend.open(Directory(path))


def contents(backend):
    return dict(backend.scan(b"\x00", b"\xff"))


class Life:
    """Uses a store, and collects in `cuts` each tree that could be left, with what it may hold."""

    def __init__(self, root, seed, tally):
        self._root, self._chance, self._tally = root, random.Random(seed), tally
        self._failure_rate = self._chance.choice([0, 0.15, 0.3])
        self.disk, self.cuts = Disk(root), []
        self._allowed = [{}]  # what was last acknowledged, then what was tried since
        self._staged = {}
        self._format = 1  # the last that was acknowledged
        self._backend = None

    def live(self):
        self._open()
        actions = [
            self._commit,
            self._compact,
            self._back_up,
            self._close,
            self._kill,
            self._upgrade,
        ]
        for action in self._chance.choices(actions, [16, 2, 1, 1, 2, 1], k=ACTIONS_PER_LIFE):
            with contextlib.suppress(StorageError):
                action()
            self._cut()
        self._backend.disown()

    def on_write(self, descriptor, offset, size):
        if (file := self.disk.node_of(descriptor)) is None:
            return 0
        file.write(offset, size)
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DSYNC:
            return self._sync(file, file.sync_last_write)
        return 0

    def on_sync(self, descriptor):
        node = self.disk.node_of(descriptor)
        return 0 if node is None else self._sync(node, node.sync)

    def _sync(self, node, succeed):
        self._cut()
        if self._chance.random() < self._failure_rate:
            self._tally["failed syncs"] += 1
            node.fail_to_sync(self._chance)
            return errno.EIO
        succeed()
        return 0

    def _cut(self, path=STORE, allowed=None):
        self.disk.observe()
        tree = self.disk.after_power_cut(self._chance)
        for name in path.split("/"):
            tree = tree.get(name, {})
        self.cuts.append((tree, list(allowed or self._allowed), self._format))

    def _open(self):
        self._backend, self._staged = None, {}
        while self._backend is None:
            with contextlib.suppress(StorageError):
                self._backend = open_store(self._root / STORE)
        self._state = contents(self._backend)
        assert self._state in self._allowed, "an acknowledged commit was lost with the power on"

    def _commit(self):
        """As in the engine, what fails to commit goes along with the next batch."""
        for size in self._chance.choices([0, 30, 700, 5_000], k=self._chance.randint(1, 3)):
            key = bytes([self._chance.randint(1, 12)])
            self._staged[key] = self._chance.randbytes(size) or None
        state = {key: value for key, value in (self._state | self._staged).items() if value}
        self._allowed.append(state)
        self._backend.commit(dict(self._staged))
        self._state, self._allowed, self._staged = state, [state], {}
        self._tally["commits"] += 1

    def _copy(self, draft):
        copy = LiveCopy(self._backend, draft)
        try:
            while not copy.advance():
                pass
        except StorageError:
            copy.abandon()
            raise

    def _compact(self):
        self._copy(self._backend.begin_rewrite())

    def _back_up(self):
        path = f"backups {len(self.cuts)}/monday"
        self._copy(self._backend.begin_backup(Directory(self._root / path)))
        self._cut(path, [contents(self._backend)])

    def _upgrade(self):
        self._backend.upgrade_format(2)
        self._format = 2

    def _close(self):
        self._backend.close()
        self._cut()
        self._open()

    def _kill(self):
        self._backend.disown()
        self._open()


def check(files, allowed, least_format, folder):
    assert int(files.get("format", b"1")) >= least_format, "a power cut undid an upgrade"
    folder.mkdir()
    for name, content in files.items():
        (folder / name).write_bytes(content)
    try:
        backend = DirectoryBackend.open(Directory(folder))
    except CorruptStore as error:
        raise AssertionError(f"a power cut left a store that is refused: {error}") from None
    assert contents(backend) in allowed, "a power cut lost an acknowledged commit"
    backend.disown()
    shutil.rmtree(folder)


def sweep(folder, seeds):
    library, tally, life = ctypes.CDLL(os.environ[LIBRARY]), Counter(), None
    hooks = (
        WriteHook(lambda *write: life.on_write(*write) if life else 0),
        SyncHook(lambda descriptor: life.on_sync(descriptor) if life else 0),
    )
    changes = {"os.mkdir", "os.remove", "os.rename", "os.rmdir"}
    sys.addaudithook(lambda event, _: event in changes and life and life.disk.observe())
    sys.unraisablehook = lambda failure: (sys.__unraisablehook__(failure), os._exit(2))  # in a hook
    library.set_hooks(*hooks)
    try:
        for seed in seeds:
            print(f"seed {seed}", file=sys.stderr, flush=True)
            (root := folder / "disk").mkdir()
            life = Life(root, seed, tally)
            life.live()
            life.disk.close()
            cuts, life = life.cuts, None
            for number, cut in enumerate(cuts):
                if cut not in cuts[max(number - 1, 0) : number]:
                    check(*cut, folder / f"left by seed {seed}")
                    tally["power cuts"] += 1
            shutil.rmtree(root)
    finally:
        life = None
        library.set_hooks(None, None)
    return tally


def main(lives, seed="0", fault=None):
    if LIBRARY not in os.environ:
        with tempfile.TemporaryDirectory(prefix="perdure-power-") as folder:
            library, source = f"{folder}/intercept.so", Path(__file__).with_name("intercept.c")
            subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
            environment = os.environ | {LIBRARY: library, "LD_PRELOAD": library}
            sys.exit(subprocess.call([sys.executable, *sys.orig_argv[1:]], env=environment))
    with scratch_folder("perdure-power-") as folder:
        faulthandler.enable()
        mock.patch("perdure.storage.backends.lmdb.wal.MOST_RECENT_KEYS", 5).start()
        mock.patch("perdure.storage.backends.lmdb.reserve.LARGEST", 0).start()
        if fault is not None:
            mock.patch(FAULTS[fault], lambda _: None).start()
        tally = sweep(Path(folder), range(int(seed), int(seed) + int(lives)))
    print(", ".join(f"{count} {what}" for what, count in sorted(tally.items())))


if __name__ == "__main__":
    main(*sys.argv[1:])
