"""The reserve holds real room back, and a store opens and is backed up without any."""

import contextlib
import os
import shutil
import subprocess
import sys
import textwrap

import pytest

from perdure.storage.backends.lmdb.backend import DirectoryBackend
from perdure.storage.backends.lmdb.directory import Directory
from tests.end_to_end.core.tools import ask, single
from tests.support import DEADLINE

MOUNT = 'mount -t tmpfs -o size=8m,nr_inodes=64 tmpfs disk && exec "$@"'
ON_A_SMALL_DISK = ["unshare", "--map-root-user", "--mount", "sh", "-c", MOUNT, "sh"]
PRELUDE = """
import contextlib, os, shutil
from pathlib import Path
import perdure, pytest
from perdure.storage.copy import LiveCopy
from perdure.storage.backends.lmdb.directory import Directory
from perdure.storage.backends.lmdb.backend import DirectoryBackend

MIB = 2**20

def open_backend(path="disk/state"):
    Directory(path).create()
    return DirectoryBackend.open(Directory(path))

def free():
    return shutil.disk_usage("disk").free

def held():
    return os.stat("disk/state/reserve").st_blocks * 512

def fill(but=0):
    with open("disk/ballast", "ab") as file:
        file.write(bytes(free() - but))
"""


@pytest.fixture
def on_a_small_disk(hosts, tmp_path):
    (tmp_path / "disk").mkdir()
    if not shutil.which("unshare") or subprocess.call([*ON_A_SMALL_DISK, "true"], cwd=tmp_path):
        pytest.skip("it needs a mount namespace, for a small tmpfs")

    def run(source):
        program = PRELUDE + textwrap.dedent(source)
        assert hosts.launch(*ON_A_SMALL_DISK, sys.executable, "-c", program).wait(DEADLINE) == 0

    return run


def held(directory):
    return (directory / "reserve").stat().st_blocks * 512


@pytest.mark.parametrize("has_fallocate", [True, False])
def test_the_reserve_grows_with_the_store_outlasts_a_close_and_is_not_backed_up(
    open_system, directory, tmp_path, monkeypatch, has_fallocate
):
    if not has_fallocate:
        monkeypatch.delattr(os, "posix_fallocate", raising=False)
    with open_system() as system:
        assert held(directory) < 2**21
        system.start(single(ask), bytes(2**23))
        system.backup(tmp_path / "backup")
    assert held(directory) >= 2**24
    assert not (tmp_path / "backup/reserve").exists()


def test_a_file_of_the_users_with_that_name_is_left_alone(directory):
    directory.mkdir()
    (directory / "reserve").write_text("a table for two")
    with contextlib.closing(DirectoryBackend.open(Directory(directory))) as backend:
        backend.spend_reserve()
        assert backend.has_room()
    assert (directory / "reserve").read_text() == "a table for two"


def test_a_spent_reserve_comes_back_only_whole_or_when_the_file_has_room(on_a_small_disk):
    on_a_small_disk("""
        backend = open_backend()
        backend.commit({b"large": bytes(2 * MIB)})
        fill()
        assert held() == MIB
        backend.spend_reserve()
        backend.spend_reserve()
        assert free() == MIB
        fill(but=MIB // 2)
        assert not backend.has_room() and free() == MIB // 2
        backend.commit({b"large": None})
        assert backend.has_room()
        backend.spend_reserve()
        os.unlink("disk/ballast")
        assert backend.has_room() and held() == MIB
    """)


def test_a_new_store_comes_before_its_reserve_which_is_topped_up_later(on_a_small_disk):
    on_a_small_disk("""
        fill(but=64 * 1024)
        open_backend().close()
        assert held() < 64 * 1024
        os.unlink("disk/ballast")
        open_backend().close()
        assert held() > 64 * 1024
    """)


@pytest.mark.parametrize("ending", ["backend.close()", "backend.disown()"], ids=["close", "crash"])
def test_a_store_opens_and_is_copied_to_another_disk_with_no_room_at_all(on_a_small_disk, ending):
    on_a_small_disk(f"""
        backend = open_backend()
        backend.commit({{b"first": b"in LMDB"}})
        backend.commit({{b"second": b"in the log"}})
        backend.spend_reserve()
        fill()
        {ending}
        fill()
        backend = open_backend()
        fill()
        assert LiveCopy(backend, backend.begin_backup(Directory("backup"))).advance()
        assert open_backend("backup").get(b"second") == b"in the log"
    """)


def test_an_upgrade_on_a_full_disk_fails_and_can_be_tried_again(on_a_small_disk):
    on_a_small_disk("""
        backend = open_backend()
        backend.commit({b"key": b"value"})
        fill()
        with pytest.raises(perdure.StorageError, match="free space"):
            backend.upgrade_format(2)
        assert Path("disk/state/format").read_text() == "1\\n"
        os.unlink("disk/ballast")
        backend.upgrade_format(2)
        assert Path("disk/state/format").read_text() == "2\\n"
    """)
