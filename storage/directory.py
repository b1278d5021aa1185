"""The files of a store's directory, and the checks that come before LMDB may read them."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from perdure.storage.errors import CorruptStore, StorageError
from perdure.storage.reserve import Reserve

FORMAT_VERSION = 1


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot write to {path}: {error.strerror or error}") from error


class Directory:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not os.fspath(path):  # as from a variable that is not set
            raise ValueError("the path must not be empty; name the store's directory")
        # Absolute, because the host may change its working directory.
        self.path = Path(os.path.expanduser(path)).absolute()
        self.data = self.path / "data.mdb"
        self.journal = self.path / "journal"
        self.draft = self.path / "draft.mdb"  # a copy that is not yet complete
        self.blank = self.path / "blank.mdb"  # a new store that is not yet complete
        self.reserve = Reserve(self.path / "reserve")
        self._format = self.path / "format"
        self._seal = self.path / "seal"

    def create(self) -> None:
        with writing(self.path):
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not any(self.path.iterdir()):
                self.path.chmod(0o700)

    def holds_store(self) -> bool:
        return self._format.exists() or self.data.exists()

    def damaged(self, problem: str) -> CorruptStore:
        return CorruptStore(f"the store in {self.path} is damaged: {problem}; restore a backup")

    def check_format(self) -> None:
        """Refuse a store of another format, and one whose data is gone."""
        if not self._format.exists():
            return  # its creation was cut short between two renames
        found = self._format.read_bytes().strip()
        if not found.isdigit():
            raise self.damaged("its format file does not hold a version")
        if int(found) != FORMAT_VERSION:
            raise CorruptStore(
                f"the store in {self.path} has format {int(found)} and this release reads format "
                f"{FORMAT_VERSION}; upgrade perdure"
            )
        # LMDB would take either for a new store.
        if not self.data.exists() or self.data.stat().st_size == 0:
            raise self.damaged(f"{self.data.name} is missing or empty")

    def adopt(self, file: Path) -> None:
        """Make `file` the data file. A kill at any point leaves the old one or the new."""
        self._install(file, self.data)
        self.write_format()

    def write_format(self) -> None:
        if not self._format.exists():
            unfinished = self._format.with_suffix(".new")
            _write_private(unfinished, f"{FORMAT_VERSION}\n")
            self._install(unfinished, self._format)

    def seal(self, last_commit: int) -> None:
        """Record the data file's state at a clean close, so that a later change shows."""
        with contextlib.suppress(OSError):  # without a seal the next open merely checks more
            _write_private(self._seal, f"{last_commit} {self._fingerprint()}")

    def read_seal(self) -> tuple[int, bool] | None:
        """The last commit before a clean close, and whether the file is untouched since."""
        try:
            last_commit, fingerprint = self._seal.read_text().split()
            return int(last_commit), fingerprint == self._fingerprint()
        except (FileNotFoundError, ValueError):
            return None

    def break_seal(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._seal.unlink()
            sync(self.path)  # one that came back after a power cut would condemn a sound store

    def _fingerprint(self) -> str:
        stat = self.data.stat()
        return f"{stat.st_ino}:{stat.st_size}:{stat.st_ctime_ns}"

    def _install(self, source: Path, target: Path) -> None:
        sync(source)
        source.replace(target)
        sync(self.path)


def _write_private(path: Path, text: str) -> None:
    path.touch(mode=0o600)
    path.write_text(text)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
