"""Stores on other people's volumes, inside projects, and under a limit on address space."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

NOBODY = 65534
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="it needs root, to become another user")
needs_git = pytest.mark.skipif(not shutil.which("git"), reason="it needs git")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="macOS ignores `ulimit -v`")

AS_NOBODY = f"""
    import os, sys
    from perdure import ActorSystem, StorageError, connect
    from tests.end_to_end.core.tools import echo, result, single

    def use(path, backup):
        with ActorSystem(path) as system, connect(path) as client:
            result(system.start(single(echo, executor="threads"), id="r"))
            system.compact()
            client.backup(backup)
        with connect(backup) as client:
            return client.run("r").status

    use("warm-up", "its backup")  # imports all it needs, as only root may be able to read Python
    os.setgroups([])
    os.setgid({NOBODY})
    os.setuid({NOBODY})
    try:
        print(use(*sys.argv[1:]))
    except StorageError as error:
        print(error)
"""


@pytest.fixture
def new_volume():
    def new_volume(name, mode, group=0, *, is_formatted=False):
        (volume := Path(folder, name)).mkdir()
        if is_formatted:
            (volume / "lost+found").mkdir(mode=0o700)
        os.chown(volume, 0, group)
        volume.chmod(mode)
        return volume

    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o711)
        yield new_volume


@needs_root
@pytest.mark.parametrize(
    ("mode", "group", "is_formatted"),
    [(0o777, 0, False), (0o1777, 0, True), (0o2770, NOBODY, True)],
)
def test_a_user_can_use_a_volume_that_root_made(hosts, new_volume, mode, group, is_formatted):
    volumes = [new_volume(name, mode, group, is_formatted=is_formatted) for name in "ab"]
    assert hosts.run(AS_NOBODY, *volumes) == "completed\n"
    files = [file for file in volumes[0].iterdir() if file.is_file()]
    assert files and not [file for file in files if file.stat().st_mode & 0o077]


@needs_root
@pytest.mark.parametrize(
    ("mode", "holds_roots_store"), [(0o755, False), (0o700, False), (0o777, True)]
)
def test_a_user_who_may_not_write_is_told_what_to_change(
    hosts, new_volume, open_system, mode, holds_roots_store
):
    volume = new_volume("a", mode, is_formatted=True)
    if holds_roots_store:
        open_system(path=volume).close()
    assert f"chown -R {NOBODY}" in hosts.run(AS_NOBODY, volume, "unused")


def seen_by_git(project):
    subprocess.run(["git", "init", "--quiet", project], check=True)
    command = ["git", "ls-files", "--others", "--exclude-per-directory=.gitignore"]
    return subprocess.check_output(command, cwd=project, text=True).split()


@needs_git
def test_a_store_and_its_backup_are_not_packed_with_the_project(system, tmp_path):
    (tmp_path / "app.py").touch()
    system.backup(tmp_path / "backup")
    assert seen_by_git(tmp_path) == ["app.py"]
    system.close()
    assert seen_by_git(tmp_path) == ["app.py"]


@needs_git
def test_a_store_among_the_users_files_hides_none_of_them(open_system, tmp_path):
    (tmp_path / "app.py").touch()
    open_system(path=tmp_path)
    (tmp_path / "docs").mkdir()
    (tmp_path / "docs/journal").touch()
    assert seen_by_git(tmp_path) == [".gitignore", "app.py", "docs/journal"]


def test_the_users_own_gitignore_is_left_alone(open_system, tmp_path):
    (tmp_path / ".gitignore").write_text("*.pyc\n")
    open_system(path=tmp_path)
    assert (tmp_path / ".gitignore").read_text() == "*.pyc\n"


@needs_linux
def test_a_store_and_its_workers_run_under_a_limit_on_address_space(hosts):
    program = """if True:
        from perdure import ActorSystem
        from tests.end_to_end.core.tools import echo, result, single

        workflow = single(echo, executor="processes")
        with ActorSystem("state", [workflow], workers=2) as system:
            for _ in range(6):  # more than the first map holds
                assert len(result(system.start(workflow, bytes(4 * 2**20)))) == 4 * 2**20
            system.compact()
            print(len(bytes(400 * 2**20)) // 2**20)
    """
    limited = ["sh", "-c", f'ulimit -v {2**20} && exec "$@"', "sh", sys.executable, "-c", program]
    assert hosts.launch(*limited).communicate(timeout=90)[0] == "400\n"


@needs_linux
def test_a_store_that_outgrows_the_limit_says_so_and_goes_on_once_it_is_raised(hosts):
    program = """
        import psutil, pytest, resource
        from perdure import StorageError
        from perdure.storage.backends.lmdb.directory import Directory
        from perdure.storage.backends.lmdb.backend import DirectoryBackend

        def allow(megabytes):
            limit = psutil.Process().memory_info().vms + megabytes * 2**20
            resource.setrlimit(resource.RLIMIT_AS, (limit, resource.RLIM_INFINITY))

        (directory := Directory("state")).create()
        backend, value = DirectoryBackend.open(directory), bytes(4 * 2**20)
        allow(64)
        with pytest.raises(StorageError, match="ulimit -v") as refusal:
            for number in range(1, 50):
                backend.commit({bytes([number]): value})
        assert "disk" not in str(refusal.value) and backend.get(bytes([number - 1])) == value
        allow(256)
        backend.commit({bytes([number]): value})
        backend.close()
        allow(16)
        with pytest.raises(StorageError, match="ulimit -v"):
            DirectoryBackend.open(directory)
        allow(56)  # for the file, but not for its headroom
        print(DirectoryBackend.open(directory).get(bytes([number])) == value)
    """
    assert hosts.run(program) == "True\n"
