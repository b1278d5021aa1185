"""What a process can do while another owns the directory."""

import contextlib
import os
import threading

import pytest

import perdure
from perdure import Continue, RunStatus, Workflow
from perdure._host import connection, protocol
from perdure.actors.protocol import commands
from tests.runtime.host import flows
from tests.support import eventually


def busy_workflow():
    workflow = Workflow("busy")

    @workflow.step
    def items(ctx):
        ctx.progress(1, 2.5, "half")
        ctx.emit({"a": 1})
        ctx.effects.put("key", "value")
        return [1, 0] if ctx.round else Continue("again")

    workflow.map(lambda ctx, item: 1 / item, over=items, name="each", retry=perdure.Retry(1))
    workflow.step(lambda ctx: ctx.wait("go") * 2_000, name="large")
    return workflow


def test_every_read_gives_a_follower_what_it_gives_the_owner(open_system, connect):
    owner, client = open_system(busy := busy_workflow()), connect()
    run = client.start("busy", id="r", account="acme")
    run.send("go", "x")
    eventually(lambda: run.info().closed_at)
    client.schedule("nightly", busy, "0 3 * * *", tz="Europe/Paris")
    client.gates.take("other", "operator", "why")
    client.purge("gone", details={"ticket": [1, 2]}).result()

    def view(system):
        run = system.run("r")
        history = [(e.kind, e.at, e.step, e.item, e.details) for e in run.history()]
        return [
            (run.info(), run.status, history, run.failures(), run.checkpoint()),
            (run.result("large"), run.resume_input("large"), list(run.stream())),
            (list(system.runs()), system.stats().runs, system.schedules()),
            (system.kv.get("key", account="acme"), list(system.kv.scan(account="acme"))),
            (system.gates.held(), system.gates.holders("other")),
            (system.purges.status("gone").info(), list(system.purges.jobs())),
        ]

    assert view(client) == view(owner)
    assert client.run("r").result("large") == "x" * 2_000


@pytest.fixture(params=["once", "twice"])
def delivery(request, monkeypatch):
    """Twice: each call's first answer is lost with its connection, so the call is sent again."""
    answer, lost = connection._answer, set()

    def lose_the_first(pending, kind, body):
        # A fence outlives this loss, but not the takeover that it stands for.
        if pending in lost or isinstance(pending.call, commands.AcceptToken):
            return answer(pending, kind, body)
        lost.add(pending)
        raise ConnectionResetError

    if request.param == "twice":
        monkeypatch.setattr(connection, "_answer", lose_the_first)


def test_every_change_can_be_made_by_a_follower(open_system, connect, tmp_path, delivery):
    owner, client = open_system(*flows.ALL), connect()
    first, second = client.start_many("ask", [1, 2], ids=["a", "b"])
    first.pause()
    assert owner.run("a").is_paused
    first.resume()
    first.send("answer", 7)
    assert (first.result(), second.cancel("no"), second.cancel("no")) == (7, True, False)
    second.wait()
    assert second.retry(id="c") == owner.run("c")
    second.delete()
    assert client.start("ask", checkpoint=first.checkpoint(), id="d").result() == 7
    counted = client.start("count", id="e")
    counted.send("word", "one")
    counted.send("word", "two")
    assert counted.result() == ["one", "two"]
    client.fences.accept("w", "a", owner.fences.issue("w", "a"))
    client.fences.revoke("w", "a", client.fences.issue("w", "a"))
    client.gates.take("acme", "me")
    assert client.gates.release("acme", "me")
    client.schedule("s", "ask", "0 0 1 1 *")
    client.unschedule("s")
    client.start("ask", account="gone")
    assert client.purge("gone").result().runs_erased == 1
    assert len(list(owner.purges.jobs())) == 1
    client.purges.stop()
    client.flush()
    client.compact()
    client.backup(tmp_path / "copy")
    assert [run.id for run in connect(tmp_path / "copy").runs()] == ["e", "d", "c", "a"]


def test_errors_reach_a_follower_as_what_they_are(system, connect):
    client = connect()
    run = client.start(flows.ask, 1, id="r")
    client.gates.take("acme", "me")
    mistakes = [
        lambda system: system.run("nothing"),
        lambda system: system.start("unknown"),
        lambda system: system.start("ask", id="r", account="other"),
        lambda system: system.start("ask", account="acme"),
        lambda system: system.run(run.id).result("no step"),
        lambda system: system.fences.accept("w", "a", 1),
    ]
    for mistake in mistakes:
        with pytest.raises(perdure.PerdureError) as own:
            mistake(system)
        with pytest.raises(perdure.PerdureError) as remote:
            mistake(client)
        assert (type(remote.value), str(remote.value)) == (type(own.value), str(own.value))
        assert vars(remote.value) == vars(own.value)


def test_a_value_at_the_limit_crosses_the_socket_both_ways(system, connect):
    run = connect().start(flows.ask, value := b"x" * (64 * 2**20))
    assert run.history()[0].value.load() == value


def test_a_call_too_large_for_the_socket_is_refused_by_its_sender(system, connect, monkeypatch):
    client = connect()
    monkeypatch.setattr(protocol, "LARGEST_CALL", 10_000)
    with pytest.raises(perdure.ValueTooLarge, match="limit is 10000"):
        client.start(flows.ask, b"x" * 10_000)
    assert list(client.runs()) == []


def test_only_the_first_of_two_systems_in_one_process_runs_steps(open_system):
    first, second = open_system(flows.double), open_system(flows.double)
    assert second.start(flows.double, 2).result() == 4
    assert len(first.stats().workers) == 1
    assert [t.name for t in threading.enumerate()].count("perdure-dispatcher") == 1
    first.close()
    assert second.start(flows.double, 3).result() == 6


def constant(name, value, **options):
    workflow = Workflow(name)
    workflow.step(lambda ctx: value, name="only", **options)
    return workflow


def test_a_second_system_in_the_owners_process_replaces_its_code(open_system):
    open_system(constant("cell", "old", executor="threads"))
    again = open_system(constant("cell", "new", executor="threads"))
    assert again.start("cell").result() == "new"


def test_a_follower_lends_the_code_that_the_owner_lacks(open_host, open_system):
    open_host()
    follower = open_system(constant("lent", 1))
    assert follower.start("lent").result() == 1
    assert follower.start(constant("lent", 2)).result() == 2


def test_code_that_was_lent_while_commits_failed_is_lent_again(system, open_system, monkeypatch):
    def commit(batch):
        raise perdure.StorageError("the disk is full")

    def is_accepted(call):
        with contextlib.suppress(perdure.StorageError):
            return [call()]

    with monkeypatch.context() as patch:
        patch.setattr(system._port._role.join.__self__.engine._store.backend, "commit", commit)
        assert not is_accepted(lambda: system.gates.take("acme", "me"))
        follower = open_system(flows.double)
    [run] = eventually(lambda: is_accepted(lambda: follower.start(flows.double, 2, id="r")))
    assert run.result(timeout=30) == 4


def test_a_follower_does_not_replace_the_owners_own_code(open_host, open_system):
    owner = open_host()
    impostor = Workflow("whose")
    impostor.step(lambda ctx: "the follower's", name="host_pid")
    assert open_system(impostor).start(impostor).result() == owner.pid


def test_code_is_lent_again_to_the_next_owner(open_host, open_system, directory, hosts):
    owner, follower = open_host(), open_system(constant("lent", 1))
    follower._port._role._config = None  # so that the other one wins
    heir = open_host()
    owner.kill()
    assert follower.start("whose").result() == heir.pid
    assert follower.start("lent").result(timeout=30) == 1


def test_lent_code_runs_in_workers_that_are_set_up_as_the_owner_says(open_host, open_system):
    open_host("""
        import os, sys
        from perdure import ActorSystem

        with ActorSystem(sys.argv[1], worker_init=lambda: os.environ.update(SET_UP_BY="owner")):
            print("open", flush=True)
            sys.stdin.read()
    """)
    lent = Workflow("lent")
    lent.step(lambda ctx: os.environ.get("SET_UP_BY"), name="only")
    assert open_system().start(lent).result() == "owner"


def test_a_lent_thread_step_is_blocked_until_its_own_process_owns(open_host, open_system):
    owner = open_host()
    run = open_system().start(constant("live", 1, executor="threads"))
    info = run.wait()
    assert info.status is RunStatus.BLOCKED
    assert "another process lent" in info.reason
    owner.stdin.close()
    assert run.result() == 1


def test_a_directory_with_a_long_path_can_be_shared(open_system, connect, tmp_path):
    path = tmp_path.joinpath(*["a long name é" * 10] * 4)
    open_system(flows.double, path=path)
    assert connect(path).start("double", 4).result() == 8
