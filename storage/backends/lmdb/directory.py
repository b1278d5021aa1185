"""A store's directory: the names of its files, and durable changes to its entries."""

import contextlib
import errno
import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path

from perdure.storage.backends.lmdb.reserve import Reserve
from perdure.storage.backends.lmdb.syncs import sync, sync_parents
from perdure.storage.descriptors import occupy_standard_streams, open_file
from perdure.storage.errors import CorruptStore, StorageError

FILES = (
    *("format", "format.new", "data.mdb", "journal", "seal", "reserve", "draft.mdb", "blank.mdb"),
    *("owner.lock", "owner.sock"),
)
COARSEST_TIMESTAMP = 2 * 10**9  # of any file system, in nanoseconds
LONGEST_TICK = 5 * 10**7  # of the kernel's clock, where times have fractions of a millisecond


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn an `OSError` into a `StorageError` that says what to do about it."""
    try:
        yield
    except OSError as error:
        problem = f"cannot write to {path}: {error.strerror or error}"
        if isinstance(error, PermissionError):
            problem += f"; {permission_advice()}"
        elif error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            problem += "; check the disk's free space"
        elif error.errno == errno.EROFS:
            problem += "; mount the volume for writing, which even reading a store needs"
        raise StorageError(problem) from error


def permission_advice() -> str:
    user = os.geteuid()
    return (
        f"give user {user} the directory and its files (`chown -R {user}`, or `fsGroup` in "
        "Kubernetes), or open it as the user who has them"
    )


def is_same_file(path: Path, identity: os.stat_result) -> bool:
    """Whether `path` still leads to the file whose status was `identity`."""
    try:
        return os.path.samestat(path.stat(), identity)
    except OSError:
        return False


class Directory:
    """The paths of a store's files. Making one of these touches nothing on the disk."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not os.fspath(path):  # as from a variable that is not set
            raise ValueError("the path must not be empty; name the store's directory")
        # Absolute, because the host may change its working directory.
        self.path = Path(os.path.expanduser(path)).absolute()
        self._plain_path = os.fsencode(self.path)  # for the stat in every commit
        self.data = self.path / "data.mdb"
        self.wal = self.path / "journal"  # the write-ahead log
        self.draft = self.path / "draft.mdb"  # a copy that is not yet complete
        self.blank = self.path / "blank.mdb"  # a new store that is not yet complete
        self.reserve = Reserve(self.path / "reserve", (self.data, self.wal))
        self.format = self.path / "format"
        self.new_format = self.path / "format.new"  # the next one, until it is complete
        self.seal = self.path / "seal"
        self.in_doubt = False  # the disk may hold other entries than those we see
        self._last_change: tuple[int, int, int] | None = None

    def create(self) -> None:
        """Make the directory if need be, and see that a power cut cannot undo that."""
        with writing(self.path):
            occupy_standard_streams()
            if self.holds_store():
                return
            upwards = (self.path, *self.path.parents)
            missing = list(itertools.takewhile(lambda path: not path.exists(), upwards))
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not any(self.path.iterdir()):
                with contextlib.suppress(PermissionError):  # a volume that root made
                    self.path.chmod(0o700)
            try:
                sync_parents(self.path)
            except OSError:
                with contextlib.suppress(OSError):  # so that the next try writes them again
                    for path in missing:
                        path.rmdir()
                raise

    def names(self) -> set[str]:
        """What is in the directory, apart from what even an empty one may come with."""
        return set(os.listdir(self.path)) - {"lost+found", ".gitignore"}

    def may_have_changed(self) -> bool:
        """False if no entry was added, removed or renamed since the last call. Costs one stat."""
        before, self._last_change = self._last_change, None
        now = time.time_ns()
        try:
            status = os.stat(self._plain_path)
        except OSError:
            return True
        change = status.st_dev, status.st_ino, status.st_ctime_ns
        resolution = LONGEST_TICK if status.st_ctime_ns % 10**6 else COARSEST_TIMESTAMP
        if now - status.st_ctime_ns > resolution:  # else the next could get the same time
            self._last_change = change
        return change != before

    def hide_from_packers(self) -> None:
        """Write a .gitignore, if there is none. It names our files, so it hides no others."""
        ignore = self.path / ".gitignore"
        with contextlib.suppress(OSError):
            if not os.path.lexists(ignore):
                names = [*FILES, ignore.name] if self.names() <= set(FILES) else FILES
                try:
                    lines = ["# The files of a Perdure store.", *(f"/{name}" for name in names)]
                    write_private(ignore, "\n".join(lines) + "\n")
                    sync(ignore)
                except OSError:
                    ignore.unlink()  # an empty one would never be mended

    def sync(self) -> None:
        """Make the directory's entries durable."""
        if self.in_doubt:  # a sync writes only what has changed since the last one, failed or not
            with contextlib.suppress(OSError):  # a full disk may refuse even an empty file
                write_private(self.seal, "")
                self.seal.unlink()
        self.in_doubt = True
        sync(self.path)
        self.in_doubt = False

    def settle(self) -> None:
        """Sync the entries if an earlier sync failed, or its process may not have got to it."""
        if self.in_doubt:
            self.sync()

    def holds_store(self) -> bool:
        """Whether there is a store, sound or damaged. An unfinished backup is not one."""
        return self.data.exists() or (self.format.exists() and not self.draft.exists())

    def discard_backup(self) -> None:
        """Delete what a backup that was cut short has left here, so that it can begin again."""
        self.format.unlink(missing_ok=True)
        self.new_format.unlink(missing_ok=True)
        self.draft.unlink()

    def damaged(self, problem: str) -> CorruptStore:
        """The error for a store whose files are not as they were written."""
        return CorruptStore(f"the store in {self.path} is damaged: {problem}; restore a backup")

    def displaced(self) -> StorageError:
        """The error for a store whose files are no longer at their paths."""
        return StorageError(
            f"{self.path} or a file in it was deleted or moved while the store was open, so "
            "nothing more is written; close this system, put the directory back or restore a "
            "backup, and open it again"
        )

    def install(self, source: Path, target: Path) -> None:
        """Rename durably. A kill or power cut leaves the old `target` or all of the new."""
        sync(source)
        self.settle()
        source.replace(target)
        self.sync()


def write_private(path: Path, text: str) -> None:
    """Write a file that only this user can read. It is not synced."""
    with open(open_file(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), "w") as file:
        file.write(text)
