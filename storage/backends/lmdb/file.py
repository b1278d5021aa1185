"""One open LMDB file: its memory map, its descriptors, and its recovery from a failed commit."""

import contextlib
import fcntl
import mmap
import os
from collections.abc import Callable
from pathlib import Path
from typing import TypeAlias

import lmdb

from perdure.storage import descriptors
from perdure.storage.backends.lmdb.directory import Directory, is_same_file, permission_advice
from perdure.storage.backends.lmdb.syncs import sync_data
from perdure.storage.errors import StorageError

# The map is only a little larger than the file, so that it fits under `ulimit -v`.
LEAST_HEADROOM, HEADROOM_SHARE = 32 * 2**20, 8
LEFT_FOR_THE_HOST = 128 * 2**20  # address space that growing the map never takes
MOST_DESCRIPTORS = 2**20

Transaction: TypeAlias = "lmdb.Transaction[bytes]"


class LmdbFile:
    """An LMDB environment in one file, whose map grows as it is needed.

    Before a `write`, call `settle` and end every reader: the file may be mapped anew.
    """

    def __init__(self, directory: Directory, path: Path) -> None:
        self._directory, self.path = directory, path
        self._env: lmdb.Environment | None = None
        self._identity: os.stat_result | None = None
        self._descriptors: dict[int, int] = {}  # LMDB's two, by their access mode
        self._map_size = 0
        self._is_closed = False
        self.in_doubt = False  # the disk may hold other headers than those we read
        try:
            self._map(_with_headroom(path.stat().st_size if path.exists() else 0))
        except StorageError:  # there may be address space for the file alone
            self._map(1)  # which LMDB rounds up to what is in use

    @property
    def env(self) -> lmdb.Environment:
        return self._env or self._map(self._map_size)

    def is_in_place(self) -> bool:
        """Once the file is deleted or moved, what is at its path may be another store's."""
        return self._identity is not None and is_same_file(self.path, self._identity)

    def write(self, change: Callable[[Transaction], None]) -> None:
        """Commit one transaction. `change` is called again if the map has to grow."""
        while True:
            try:
                with self.env.begin(write=True) as transaction:
                    change(transaction)
                return
            except lmdb.MapFullError:
                self._grow()
            except lmdb.MemoryError as error:
                raise _out_of_address_space(self.path) from error
            except lmdb.Error as error:
                self.in_doubt = True
                if self.is_in_place():  # after failing in its last write, LMDB refuses even to read
                    self.unmap()
                raise StorageError(
                    f"cannot commit to {self._directory.path} ({error}); "
                    "check the disk's free space"
                ) from error

    def settle(self) -> None:
        """Write the headers again, if they are in doubt, so that the disk has what we read.

        LMDB takes a header whose write failed back in memory only. If it did reach the disk, it
        names pages that the next commit overwrites, and a power cut would then leave it in force.
        """
        if self.in_doubt:
            size = 2 * self.env.stat()["psize"]
            descriptor = self._descriptors[os.O_RDWR]
            if os.pwrite(descriptor, os.pread(descriptor, size, 0), 0) != size:
                raise OSError("its headers were not written whole")
            sync_data(descriptor)
            self.in_doubt = False

    def replace_with(self, renamed: "LmdbFile") -> None:
        """Go on with a file that was renamed to this one's path. Neither may be mapped."""
        self._identity, self._map_size = renamed._identity, renamed._map_size
        self.in_doubt = renamed.in_doubt

    def close(self) -> None:
        self._is_closed = True
        self.unmap()

    def unmap(self) -> None:
        """Let go of the file. The next use of `env` maps it again."""
        while self._descriptors:
            descriptors.forget(self._descriptors.popitem()[1])
        if self._env is not None:
            self._env.close()
            self._env = None

    def _grow(self) -> None:
        """Enlarge the map, once a trial mapping has shown that there is address space for it."""
        size = _with_headroom(self._map_size)
        try:
            mmap.mmap(-1, size - self._map_size + LEFT_FOR_THE_HOST, mmap.MAP_PRIVATE, 0).close()
        except OSError as error:
            raise _out_of_address_space(self.path) from error
        self.unmap()
        self._map(size)

    def _map(self, size: int) -> lmdb.Environment:
        if self._is_closed:
            raise StorageError(f"{self.path} is closed")
        if self._identity is not None and not self.is_in_place():
            raise self._directory.displaced()
        try:
            descriptors.occupy_standard_streams()
            os.close(lowest_free := os.open(os.devnull, os.O_RDONLY))
            self._env = lmdb.open(
                str(self.path),
                map_size=size,
                subdir=False,
                lock=False,
                mode=0o700,
                lib_version=0,  # lmdb bundles two file formats that cannot read each other
            )
            self._identity = self._identity or self.path.stat()
            self._hold_descriptors(self._identity, lowest_free)
        except (lmdb.InvalidError, lmdb.CorruptedError, lmdb.VersionMismatchError) as error:
            raise self._directory.damaged(str(error)) from error
        except lmdb.MemoryError as error:
            raise _out_of_address_space(self.path) from error
        except (lmdb.Error, OSError) as error:
            self.unmap()
            advice = f"; {permission_advice()}" if isinstance(error, lmdb.ReadonlyError) else ""
            raise StorageError(f"cannot open {self.path}: {error}{advice}") from error
        self._map_size = self._env.info()["map_size"]
        return self._env

    def _hold_descriptors(self, identity: os.stat_result, likeliest: int) -> None:
        """LMDB leaves one of its two descriptors open across exec, and lmdb tells of neither."""
        for number in range(MOST_DESCRIPTORS):
            for descriptor in (likeliest + number, number):
                with contextlib.suppress(OSError):
                    if os.path.samestat(os.fstat(descriptor), identity):
                        mode = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE
                        if mode != os.O_RDONLY and mode not in self._descriptors:
                            self._descriptors[mode] = descriptors.hold(descriptor)
                if len(self._descriptors) == 2:
                    return
        raise OSError("it was replaced while it was being opened")


def _with_headroom(size: int) -> int:
    size += max(LEAST_HEADROOM, size // HEADROOM_SHARE)
    return size + -size % 2**20


def _out_of_address_space(path: Path) -> StorageError:
    return StorageError(
        f"this process has no address space left for {path}, which is mapped whole; raise its "
        "limit (`ulimit -v`, or LimitAS in systemd)"
    )
