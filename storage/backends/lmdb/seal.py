"""The seal: a note of the data file's state at a clean close, so that a later change shows."""

import contextlib

from perdure.storage.backends.lmdb.directory import Directory, write_private


def write(directory: Directory, last_commit: int) -> None:
    with contextlib.suppress(OSError):  # without a seal the next open merely checks more
        write_private(directory.seal, f"{last_commit} {_fingerprint(directory)}")


def read(directory: Directory) -> tuple[int, bool] | None:
    """The last commit before a clean close, and whether the file is untouched since."""
    try:
        last_commit, fingerprint = directory.seal.read_text().split()
        return int(last_commit), fingerprint == _fingerprint(directory)
    except (FileNotFoundError, ValueError):
        return None


def remove(directory: Directory) -> None:
    with contextlib.suppress(FileNotFoundError):
        directory.seal.unlink()
        directory.sync()  # one that came back after a power cut would condemn a sound store


def _fingerprint(directory: Directory) -> str:
    stat = directory.data.stat()
    return f"{stat.st_ino}:{stat.st_size}:{stat.st_ctime_ns}"
