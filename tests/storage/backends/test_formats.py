"""Raising the format of a store in a directory. The contract has what every backend does."""

import contextlib
import signal

import pytest

from perdure import CorruptStore, StorageError, connect
from perdure.storage.backends.lmdb import formats
from perdure.storage.backends.lmdb.backend import DirectoryBackend
from perdure.storage.backends.lmdb.directory import Directory
from tests.support import DEADLINE

DIE_AT_RENAME = """
    import os, sys
    from perdure.storage.backends.lmdb.backend import DirectoryBackend
    from perdure.storage.backends.lmdb.directory import Directory
    from perdure.storage.copy import LiveCopy

    def die_at_rename(event, arguments):
        if event == "os.rename" and str(arguments[1]).endswith(sys.argv[1]):
            os.kill(os.getpid(), 9)

    backend = DirectoryBackend.open(Directory("state"))
    sys.addaudithook(die_at_rename)
    backend.upgrade_format(2)
    LiveCopy(backend, backend.begin_backup(Directory("backup"))).advance()
"""


def opened(path):
    Directory(path).create()
    return contextlib.closing(DirectoryBackend.open(Directory(path)))


def declared(path):
    return int((path / "format").read_text())


@pytest.mark.parametrize("version", [1, 2])
def test_a_store_and_its_copies_keep_their_format_without_the_file(directory, tmp_path, version):
    with opened(directory) as backend:
        backend.upgrade_format(version)
    with connect(directory) as client:
        client.backup(tmp_path / "backup")
        (directory / "format").unlink()
        client.compact()
    for path in (directory, tmp_path / "backup"):
        assert declared(path) == version
        (path / "format").unlink()
        with opened(path) as backend:
            assert backend.format_version == declared(path) == version


def test_a_newer_store_is_refused_without_its_file_too(directory):
    with opened(directory) as backend:
        backend.commit(formats.as_record(3))
    (directory / "format").unlink()
    with pytest.raises(CorruptStore, match=r"has format 3.*upgrade perdure"):
        connect(directory)
    assert not (directory / "format").exists()


def test_an_upgrade_whose_file_cannot_be_written_can_be_tried_again(directory):
    with opened(directory) as backend:
        (directory / "format.new").mkdir()
        with pytest.raises(StorageError):
            backend.upgrade_format(2)
        assert backend.format_version == declared(directory) == 1
        (directory / "format.new").rmdir()
        backend.upgrade_format(2)
        assert backend.format_version == declared(directory) == 2


def test_an_upgrade_that_a_kill_cut_short_is_finished_by_the_next(hosts, directory):
    with opened(directory) as backend:
        backend.commit({b"key": b"value"})
    assert hosts.start(DIE_AT_RENAME, "state/format").wait(DEADLINE) == -signal.SIGKILL
    with opened(directory) as backend:
        assert (declared(directory), backend.get(b"key")) == (1, b"value")
        backend.upgrade_format(2)
        assert declared(directory) == 2


def test_a_backup_declares_its_format_before_it_is_a_store(hosts, directory, tmp_path):
    """Earlier releases would take its data, if they found that alone, for format 1."""
    directory.mkdir()
    assert hosts.start(DIE_AT_RENAME, "backup/data.mdb").wait(DEADLINE) == -signal.SIGKILL
    backup = Directory(tmp_path / "backup")
    assert declared(backup.path) == 2 and not backup.holds_store()
    with pytest.raises(CorruptStore, match="backup that was never finished"):
        DirectoryBackend.open(backup)
    backup.discard_backup()
    assert not backup.names()
