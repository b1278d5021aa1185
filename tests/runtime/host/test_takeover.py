import fcntl
import os
import select
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from perdure import ActorSystem, CompletionRejected, StorageError, Workflow
from perdure._host import lock, protocol
from perdure._host.connection import OwnerConnection
from perdure._host.pending import PendingCall
from perdure.actors.protocol import commands, queries
from perdure.storage.backends.lmdb.directory import Directory
from tests.runtime.host import flows
from tests.runtime.host.conftest import HOST
from tests.support import eventually


@pytest.mark.parametrize("end", [lambda host: host.kill(), lambda host: host.stdin.close()])
def test_a_follower_takes_over_and_its_wait_goes_on(open_host, open_system, end):
    owner, follower = open_host(), open_system(*flows.ALL)
    assert follower.start(flows.whose).result() == owner.pid
    run = follower.start(flows.ask)
    with ThreadPoolExecutor() as pool:
        wait = pool.submit(run.result, timeout=30)
        run.wait()
        end(owner)
        owner.wait()
        run.send("answer", 42)
        assert wait.result() == 42
    assert follower.start(flows.whose).result() == os.getpid()


def test_a_follower_takes_over_without_being_called(open_host, open_system, signals):
    idle = Workflow("idle")
    idle.step(lambda ctx: signals.set("ran"), name="only", executor="threads")
    owner = open_host()
    open_system().start(idle).wait()
    owner.kill()
    signals.wait("ran")


def test_no_call_is_lost_or_applied_twice_while_owners_are_killed(open_hosts, connect):
    owners = {host.pid: host for host in open_hosts(4)}
    client, stop, runs = connect(), threading.Event(), []

    def load():
        while not stop.is_set():
            run = client.start("count")
            run.send("word", "one")
            run.send("word", "two")
            runs.append(run)
            doomed = client.start("ask")
            assert doomed.cancel()
            assert run.result() == ["one", "two"]

    with ThreadPoolExecutor() as pool:
        loads = [pool.submit(load) for _ in range(4)]
        try:
            while len(owners) > 1:
                pid, enough = client.start("whose").result(), len(runs) + 10
                eventually(lambda enough=enough: len(runs) >= enough)
                owners.pop(pid).kill()
        finally:
            stop.set()
        for each in loads:
            each.result()
    assert len(list(client.runs(workflow="count"))) == len(runs) >= 30
    assert len(list(client.runs(workflow="ask"))) == len(runs)
    assert int(client.kv.get("count")) == len(runs)


def test_nobody_takes_over_while_a_worker_of_the_dead_owner_lives(open_host, connect, directory):
    owner = open_host()
    survivor = Workflow("survivor")

    @survivor.step
    def outlive_the_host(ctx):
        """Undo the kernel's kill, and stop, as a process in a long system call would linger."""
        for descriptor in map(int, os.listdir("/dev/fd")):
            if os.path.exists(f"/dev/fd/{descriptor}"):
                flags = fcntl.fcntl(descriptor, fcntl.F_GETFL)
                fcntl.fcntl(descriptor, fcntl.F_SETFL, flags & ~os.O_ASYNC)
        os.kill(os.getpid(), signal.SIGSTOP)

    with ActorSystem(directory) as lender:
        lender.start(survivor)
        [worker] = eventually(psutil.Process(owner.pid).children)
        eventually(lambda: worker.status() == psutil.STATUS_STOPPED)
    try:
        owner.kill()
        owner.wait()
        assert lock.try_to_take(Directory(directory)) is None
    finally:
        worker.kill()
    assert len(list(connect().runs())) == 1


def test_a_frozen_owner_gives_a_clear_error_and_can_be_thawed(
    open_host, open_system, freeze, impatient, monkeypatch
):
    owner, follower = open_host(), open_system()
    freeze(owner)
    impatient()
    with pytest.raises(StorageError, match=f"nothing was heard from process {owner.pid}"):
        follower.start("double", 1, id="r")
    with pytest.raises(StorageError, match="frozen owner"):
        open_system()
    monkeypatch.undo()
    owner.send_signal(signal.SIGCONT)
    assert follower.start("double", 1, id="r").result() == 2


def test_a_follower_that_gave_up_on_a_frozen_owner_takes_over_when_that_is_killed(
    open_host, open_system, freeze, impatient, signals, monkeypatch
):
    monkeypatch.setattr("perdure._host.follower.BACKOFF_AFTER_FAILURE", 600)
    idle = Workflow("idle")
    idle.step(lambda ctx: signals.set("ran"), name="only", executor="threads")
    owner, follower = open_host(), open_system()
    follower.start(idle).wait()
    freeze(owner)
    impatient()
    with pytest.raises(StorageError, match="frozen owner"):
        follower.stats()
    owner.kill()
    signals.wait("ran")


def test_an_owners_last_answers_count_although_it_can_be_sent_nothing_more(
    system, connect, monkeypatch
):
    monkeypatch.setattr("perdure._host.server.Server._send_heartbeats", lambda server: None)
    client, send, threads = connect(), OwnerConnection.send, ThreadPoolExecutor()
    token = client.fences.issue("w", "a")

    def send_until_the_owner_has_gone(connection):
        send(connection)
        if any(
            type(each.call) is commands.AcceptToken
            for each in connection._pending.sent._waiters.values()
        ):
            monkeypatch.setattr(OwnerConnection, "send", send)
            assert select.select([connection._channel.descriptor], [], [], 30)[0]
            system.close()
            threads.submit(client.flush)
            eventually(lambda: connection._pending.queued)
            send(connection)

    monkeypatch.setattr(OwnerConnection, "send", send_until_the_owner_has_gone)
    with threads:
        client.fences.accept("w", "a", token)  # which the next owner would reject


def test_every_wait_that_is_sent_again_has_only_the_rest_of_its_timeout():
    waits = [kind for kind in protocol.plain_calls() if "timeout" in kind.__struct_fields__]
    assert queries.AwaitStep in waits
    for kind in waits:
        pending = PendingCall(
            kind(**dict.fromkeys(kind.__struct_fields__) | {"timeout": 20.0}), None
        )
        pending.began -= 15
        assert pending.remainder().timeout <= 5, kind


@pytest.mark.parametrize("end", [lambda host: host.kill(), lambda host: host.stdin.close()])
def test_a_step_runs_under_the_new_owner_only_once_its_old_process_is_gone(
    open_host, open_system, signals, end
):
    workflow, path = Workflow("alone"), signals.folder / "held"

    @workflow.step
    def hold(ctx):
        with open(path, "w") as file:
            signals.set("began")
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            signals.set("held it")
            if signals.count("began") == 1:
                signal.pause()
        return ctx.attempt

    owner = open_host(HOST.replace("sys.stdin.read()", "sys.stdin.read(); sys.exit()"))
    run = open_system().start(workflow)
    signals.wait("held it")
    end(owner)
    assert (run.result(timeout=30), signals.count("began")) == (1, 2)


def test_a_long_wait_does_not_count_as_a_frozen_owner(system, connect, impatient, monkeypatch):
    monkeypatch.setattr("perdure._host.protocol.HEARTBEAT_EVERY", 0.01)
    run = connect().start(flows.ask)
    run.wait()  # so that no commit can hold up the owner
    impatient(0.3)
    with pytest.raises(TimeoutError):
        run.result(timeout=0.5)


def test_a_token_from_the_last_owner_is_rejected_and_never_issued_again(open_system):
    owner, follower = open_system(), open_system()
    old = follower.fences.issue("w", "a")
    owner.close()
    with pytest.raises(CompletionRejected) as rejected:
        follower.fences.accept("w", "a", old)
    assert rejected.value.reason == "no_current_generation"
    assert follower.fences.issue("w", "a") > old


@pytest.mark.parametrize("left", ["draft.mdb", "data.mdb"])
def test_a_backup_is_finished_by_the_next_owner(system, connect, tmp_path, left):
    system.start(flows.ask, id="r")
    pending = PendingCall(commands.CopyStore(str(copy := tmp_path / "copy")), None)
    system._port.perform(pending.remainder())
    (copy / "format").unlink()  # what an owner leaves that dies before or after its last rename
    (copy / "data.mdb").rename(copy / left)
    system._port.perform(pending.remainder())
    assert [run.id for run in connect(copy).runs()] == ["r"]


@pytest.mark.parametrize("left", ["format", "format.new"])
def test_a_backup_that_had_declared_its_format_is_begun_again(system, connect, tmp_path, left):
    system.start(flows.ask, id="r")
    pending = PendingCall(commands.CopyStore(str(copy := tmp_path / "copy")), None)
    system._port.perform(pending.remainder())
    (copy / "format").rename(copy / left)  # a format after the first goes ahead of the data
    (copy / "data.mdb").rename(copy / "draft.mdb")
    system._port.perform(pending.remainder())
    assert [run.id for run in connect(copy).runs()] == ["r"]


def test_a_backup_that_is_sent_again_still_refuses_an_older_one(system, tmp_path):
    system.backup(tmp_path / "copy")
    pending = PendingCall(commands.CopyStore(str(tmp_path / "copy")), None)
    pending.remainder()
    with pytest.raises(ValueError, match="not empty"):
        system._port.perform(pending.remainder())
