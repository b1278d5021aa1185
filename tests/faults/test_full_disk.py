"""A disk that fills up loses nothing, and work goes on once there is room."""

import fcntl
import os
import shutil
import subprocess
import sys

import psutil
import pytest

from perdure import StorageError
from perdure.storage.backends.lmdb import wal_file
from tests.end_to_end.core.tools import echo, result, single
from tests.support import DEADLINE, eventually

PROGRAM = [sys.executable, "-m", "tests.faults.full_disk"]
MOUNT = 'mount -t tmpfs -o size=8m tmpfs disk && exec "$@"'
ON_A_SMALL_DISK = ["unshare", "--map-root-user", "--mount", "sh", "-c", MOUNT, "sh"]


def transfers_made(host):
    output, _ = host.communicate(timeout=3 * DEADLINE)
    assert host.returncode == 0
    return int(output)


def test_work_goes_on_after_files_could_not_grow(hosts):
    assert transfers_made(hosts.launch(*PROGRAM, "limit", ".")) >= 4


@pytest.fixture
def small_disk(tmp_path):
    (tmp_path / "disk").mkdir()
    if not shutil.which("unshare") or subprocess.call([*ON_A_SMALL_DISK, "true"], cwd=tmp_path):
        pytest.skip("it needs a mount namespace, for a small tmpfs")


def test_work_goes_on_after_a_real_disk_was_full(hosts, small_disk):
    assert transfers_made(hosts.launch(*ON_A_SMALL_DISK, *PROGRAM, "disk", "disk")) >= 4


@pytest.mark.parametrize("case", ["small", "huge", "closed"])
def test_backup_cancel_delete_and_purge_work_on_a_full_disk(hosts, small_disk, case):
    """The write that failed was small, or can never fit, or its host has closed since."""
    program = [sys.executable, "-m", "tests.faults.way_out", "disk", case]
    output, _ = hosts.launch(*ON_A_SMALL_DISK, *program).communicate(timeout=3 * DEADLINE)
    assert output == "out\n"


@pytest.mark.skipif(sys.platform != "linux", reason="it needs /dev/full")
def test_work_goes_on_after_the_very_last_write_of_a_commit_failed(system, directory):
    """A file system that copies on write can refuse even to overwrite LMDB's header."""
    workflow, large = single(echo), bytes(wal_file.SIZE)
    earlier = system.start(workflow, large)
    result(earlier)
    [for_the_header] = [
        file.fd
        for file in psutil.Process().open_files()
        if file.path == str(directory / "data.mdb")
        and fcntl.fcntl(file.fd, fcntl.F_GETFL) & os.O_DSYNC
    ]
    with open("/dev/full", "wb") as full:
        os.dup2(full.fileno(), for_the_header, inheritable=False)

    with pytest.raises(StorageError, match="No space left"):
        system.start(workflow, large, id="refused")
    assert result(earlier) == large
    eventually(lambda: "refused" in [run.id for run in system.runs()])
    assert result(system.run("refused")) == large
