"""Files that are deleted, moved or replaced under an owner: no second owner, and no false word."""

import contextlib
import fcntl
import shutil

import pytest

from perdure import StorageError
from perdure._host import lock
from perdure.storage.backends.lmdb.backend import DirectoryBackend
from perdure.storage.backends.lmdb.directory import Directory
from tests.support import eventually


def replace_by_a_copy(path):
    path.rename(old := path.with_name("old"))
    if old.is_dir():
        shutil.copytree(old, path, ignore=shutil.ignore_patterns("owner.sock", "reserve"))
    else:
        shutil.copy(old, path)


MISHAPS = {
    "deleted": shutil.rmtree,
    "moved": lambda directory: directory.rename(directory.with_name("moved")),
    "replaced": replace_by_a_copy,
    "data deleted": lambda directory: (directory / "data.mdb").unlink(),
    "data replaced": lambda directory: replace_by_a_copy(directory / "data.mdb"),
}


def take(system, account):
    with contextlib.suppress(StorageError):
        system.gates.take(account, "operator")
        return True


def lock_as_the_first_release_does(file):
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True


@pytest.mark.parametrize("mishap", MISHAPS)
@pytest.mark.parametrize("before", ["a write", "a quiet time", "a compaction"])
def test_the_very_next_write_is_refused(system, directory, monkeypatch, mishap, before):
    if before == "a quiet time":  # after which only the directory itself is looked at
        monkeypatch.setattr("perdure.storage.backends.lmdb.directory.LONGEST_TICK", 20_000_000)
        monkeypatch.setattr(
            "perdure.storage.backends.lmdb.directory.COARSEST_TIMESTAMP", 20_000_000
        )
        watcher = Directory(directory)
        eventually(lambda: not watcher.may_have_changed())
    assert take(system, "before")
    if before == "a compaction":
        system.compact()
    MISHAPS[mishap](directory)
    with pytest.raises(StorageError, match=r"deleted or moved.*open it again"):
        system.gates.take("after", "operator")


def test_work_goes_on_when_the_directory_is_moved_back(open_system, directory, tmp_path):
    with open_system() as system:
        assert take(system, "before")
        directory.rename(tmp_path / "moved")
        assert not take(system, "after")
        (tmp_path / "moved").rename(directory)
        eventually(lambda: take(system, "after"))
    assert set(open_system().gates.held()) == {"before", "after"}


@pytest.mark.parametrize("mishap", [lambda file: file.unlink(), replace_by_a_copy])
def test_what_a_deleted_journal_held_is_saved_by_the_next_commit(directory, mishap):
    Directory(directory).create()
    backend = DirectoryBackend.open(Directory(directory))
    for key in (b"a", b"b", b"c", b"d", b"e"):
        if key == b"c":
            mishap(directory / "journal")
        backend.commit({key: b"acknowledged"})
    backend.disown()  # as in a crash
    with contextlib.closing(DirectoryBackend.open(Directory(directory))) as reopened:
        assert b"".join(key for key, _ in reopened.scan(b"\x00", b"\xff")) == b"abcde"


@pytest.mark.parametrize("names", [["owner.lock"], ["owner.sock"], ["owner.lock", "owner.sock"]])
def test_a_deleted_lock_file_or_socket_makes_no_second_owner(open_system, directory, names):
    first = open_system()
    for name in names:
        (directory / name).unlink()
    assert lock.try_to_take(Directory(directory)) is None
    second = open_system()
    assert take(second, "second") and take(first, "first")
    with (directory / "owner.lock").open() as file:
        assert not lock_as_the_first_release_does(file)
    second.close()
    first.close()
    assert set(open_system().gates.held()) == {"first", "second"}


def test_an_owner_of_the_first_release_keeps_the_directory(system, directory):
    system.close()
    with (directory / "owner.lock").open() as file:
        assert lock_as_the_first_release_does(file)
        assert lock.try_to_take(Directory(directory)) is None
    lock.release(lock.try_to_take(Directory(directory)))


def test_an_owner_stops_writing_once_another_has_locked_a_new_file(system, directory):
    with (directory / "new").open("w") as file:
        assert lock_as_the_first_release_does(file)
        (directory / "new").rename(directory / "owner.lock")
        assert not take(system, "acme")
        system.close()
    assert not (directory / "seal").exists()
