"""A worker that cannot start says why, once, and costs the steps that wait for it nothing."""

import os
import resource
import sys
import tempfile

import pytest

from tests.runtime.executors.support import COMMAND_EXAMPLE, names_in, step_of
from tests.runtime.worker.support import ONCE, cost, only, own_pid, result
from tests.support import DEADLINE, eventually

CommandExecutor = names_in(COMMAND_EXAMPLE)["CommandExecutor"]


def await_reason(run, words):
    eventually(lambda: words in (step_of(run).reason or ""))
    assert step_of(run).status == "pending"


def goes_on_at_no_cost(run, caplog, words):
    assert run.result(timeout=DEADLINE)
    assert (cost(run), step_of(run).reason) == ((1, 0), None)
    assert "step_lost" not in [event.kind for event in run.history()]
    eventually(lambda: words in caplog.text)
    assert caplog.text.count("a worker cannot be started") == 1


def use_as_python(patch, folder, script):
    (folder / "python").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "python").chmod(0o755)
    patch.setattr(sys, "executable", str(folder / "python"))


def hang(patch, folder):
    patch.setattr("perdure._executors.local.worker.SLOW_START", 0.3)
    use_as_python(patch, folder, "echo waiting for a licence >&2; exec sleep 600")


def break_a_dependency(patch, folder):
    (folder / "msgspec.py").write_text("raise ImportError('built for another Python')")
    patch.syspath_prepend(folder)


def delete_the_working_directory(patch, folder):
    patch.setattr(sys, "path", [*sys.path, ""])
    (folder / "gone").mkdir()
    patch.chdir(folder / "gone")
    (folder / "gone").rmdir()


def take_away_temporary_files(patch, folder):
    patch.delattr(os, "memfd_create", raising=False)
    patch.setattr(tempfile, "tempdir", str(folder / "no-temp"))


FAULTS = {
    "/no/python": lambda patch, _: patch.setattr(sys, "executable", "/no/python"),
    "sys.executable is empty": lambda patch, _: patch.setattr(sys, "executable", None),
    "frozen application": lambda patch, _: patch.setattr(sys, "frozen", True, raising=False),
    "status 2 before it was ready; it wrote: no option -c": lambda *where: use_as_python(
        *where, "echo no option -c >&2; exit 2"
    ),
    "killed by SIGTERM before": lambda *where: use_as_python(*where, "kill $$"),
    "ImportError: built for another Python": break_a_dependency,
    "working directory": delete_the_working_directory,
    "no-temp": take_away_temporary_files,
    "waiting for a licence": hang,
}


@pytest.mark.parametrize("words", FAULTS)
def test_steps_wait_with_the_reason_until_a_worker_can_start(system, tmp_path, caplog, words):
    system.register(workflow := only(own_pid, retry=ONCE))
    with pytest.MonkeyPatch.context() as patch:
        FAULTS[words](patch, tmp_path)
        run = system.start(workflow.name)
        await_reason(run, words)
    goes_on_at_no_cost(run, caplog, words)


def test_a_lack_of_descriptors_is_shown_on_the_run(system, caplog):
    system.register(workflow := only(own_pid, retry=ONCE))
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, limits[1]))
    try:
        run = system.start(workflow)
        await_reason(run, "Too many open files")
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    goes_on_at_no_cost(run, caplog, "Too many open files")


def test_a_remote_worker_whose_process_cannot_start_says_why(open_system, tmp_path, caplog):
    python = tmp_path / "python"
    python.write_text(
        f'#!/bin/sh\n[ -e {tmp_path}/mended ] && exec {sys.executable} "$@"\necho no GPU >&2\n'
    )
    python.chmod(0o755)
    serve = f"import sys, perdure; sys.executable = '{python}'; perdure.RemoteExecutor.serve()"
    system = open_system(executors={"far": CommandExecutor(sys.executable, "-c", serve)})
    run = system.start(only(own_pid, retry=ONCE, executor="far"))
    await_reason(run, "it wrote: no GPU")
    (tmp_path / "mended").touch()
    goes_on_at_no_cost(run, caplog, "no GPU")


def test_a_remote_worker_that_never_answers_is_logged(open_system, caplog):
    executor = CommandExecutor("sh", "-c", "read -r nothing", silence_timeout=0.2)
    run = open_system(executors={"far": executor}).start(only(own_pid, executor="far"))
    await_reason(run, "no worker has answered in 0.2 s")
    eventually(lambda: "no worker has answered" in caplog.text)


def test_a_purge_goes_on_once_its_runner_can_start(open_system, caplog):
    system = open_system(purge_runner=lambda order: None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "executable", "/no/python")
        purge = system.purge("acme")
        eventually(lambda: "/no/python" in caplog.text)
    assert purge.result(DEADLINE).state == "done"


def test_what_a_worker_prints_while_it_starts_reaches_the_hosts_stderr(
    system, tmp_path, monkeypatch, capfd
):
    use_as_python(monkeypatch, tmp_path, f'echo early >&2; exec {sys.executable} "$@"')

    def write(ctx):
        os.write(2, b"late\n")

    result(system, write)
    heard = []
    eventually(lambda: heard.extend(capfd.readouterr().err.split()) or len(heard) > 1)
    assert sorted(heard) == ["early", "late"]


def test_a_worker_init_that_hangs_is_logged_and_shown(open_system, signals, caplog, monkeypatch):
    monkeypatch.setattr("perdure._executors.local.worker.SLOW_LOAD", 0.2)
    system = open_system(workers=1, worker_init=lambda: signals.wait("may end"))
    runs = system.start_many(only(own_pid, retry=ONCE), range(2))
    await_reason(runs[1], "has been in worker_init")
    eventually(lambda: "has been in worker_init" in caplog.text)
    signals.set("may end")
    assert all(run.result(timeout=DEADLINE) for run in runs)
