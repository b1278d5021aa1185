"""No power cut loses an acknowledged commit, even after syncs have failed."""

import re
import shutil
import subprocess
import sys

import pytest

from tests.faults.power_loss import FAULTS
from tests.support import DEADLINE

needs_the_shim = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="it preloads a library, built by cc"
)


def cut_the_power(hosts, *arguments):
    program = [sys.executable, "-m", "tests.faults.power_loss", *arguments]
    process = hosts.launch(*program, stderr=subprocess.STDOUT)
    return process.communicate(timeout=3 * DEADLINE)[0], process.returncode


@needs_the_shim
def test_every_acknowledged_commit_outlasts_a_power_cut(hosts):
    output, status = cut_the_power(hosts, 10, 30)
    assert status == 0, output
    commits, failed_syncs, power_cuts = map(int, re.findall(r"\d+", output.splitlines()[-1]))
    assert commits > 50 and failed_syncs > 30 and power_cuts > 300


@needs_the_shim
@pytest.mark.parametrize("fault", FAULTS)
def test_a_store_that_is_careless_with_a_sync_is_caught(hosts, fault):
    output, status = cut_the_power(hosts, 10, 0, fault)
    assert status == 1 and "AssertionError: a power cut" in output, output


def test_where_there_is_a_full_sync_no_lesser_one_is_used(hosts):
    """As on macOS. LMDB makes the same choice for its own commits, when it is compiled."""
    program = """
        import fcntl, os, stat

        synced, real = set(), fcntl.fcntl

        def record(descriptor, command, *rest):
            if command != fcntl.F_FULLFSYNC:
                return real(descriptor, command, *rest)
            synced.add(os.fstat(descriptor).st_ino)

        fcntl.F_FULLFSYNC, fcntl.fcntl = 51, record
        os.fsync = os.fdatasync = None
        import perdure

        with perdure.ActorSystem("state") as system:
            system.gates.take("acme", "operator")
            paths = [".", "state", "state/journal", "state/data.mdb", "state/format"]
            print([path for path in paths if os.stat(path).st_ino not in synced])
    """
    assert hosts.run(program) == "[]\n"
