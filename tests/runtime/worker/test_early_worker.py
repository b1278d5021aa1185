"""The worker that starts while a system opens: used if it still fits, and otherwise soon gone."""

import os

import psutil
import pytest

from perdure import CorruptStore
from tests.end_to_end.core.tools import result, single
from tests.support import DEADLINE, eventually, is_alive


def surroundings(ctx):
    return os.getpid(), os.environ.get("SHOP"), os.getcwd()


FLOW = single(surroundings, executor="processes")


def workers():
    return [child.pid for child in psutil.Process().children() if is_alive(child.pid)]


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr("perdure._executors.processes.EARLY_WORKER_WAITS", DEADLINE)


def test_the_first_step_runs_in_it(open_system, patient):
    system = open_system(FLOW)
    [early] = workers()
    assert system.stats().workers == []
    assert result(system.start(FLOW))[0] == early
    assert [worker.name for worker in system.stats().workers] == [f"pid {early}"]


def test_it_stays_once_it_has_had_a_step(open_system, monkeypatch):
    monkeypatch.setattr("perdure._executors.processes.EARLY_WORKER_WAITS", 0.2)
    system = open_system(FLOW)
    first, *_ = result(system.start(FLOW))
    assert result(system.start(FLOW, delay=0.4))[0] == first


@pytest.mark.parametrize("change", ["variable", "directory"])
def test_it_is_replaced_if_the_host_has_changed(
    open_system, patient, monkeypatch, tmp_path, change
):
    system = open_system(FLOW, workers=1)
    [early] = workers()
    if change == "variable":
        monkeypatch.setenv("SHOP", "open")
    else:
        monkeypatch.chdir(tmp_path)
    pid, *inherited = result(system.start(FLOW))
    assert pid != early and inherited == [os.environ.get("SHOP"), os.getcwd()]


def test_it_goes_if_no_step_needs_it(open_system, caplog):
    system = open_system(FLOW)
    eventually(lambda: not workers())
    assert result(system.start(FLOW)) and not caplog.records


def test_none_starts_for_steps_on_threads_nor_in_a_follower(open_system, patient):
    open_system(single(surroundings, executor="threads"))
    open_system(FLOW)
    assert not workers()


def test_a_store_that_fails_to_open_leaves_no_worker_and_no_lock(open_system, directory, patient):
    open_system().close()
    sound = (directory / "data.mdb").read_bytes()
    (directory / "data.mdb").write_bytes(bytes(len(sound)))
    before = psutil.Process().num_fds()
    with pytest.raises(CorruptStore):
        open_system(FLOW)
    assert not workers() and psutil.Process().num_fds() <= before
    (directory / "data.mdb").write_bytes(sound)
    assert result(open_system(FLOW).start(FLOW))
