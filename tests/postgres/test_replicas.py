"""Several systems on one store: steps on all of them, takeovers, and rolling deploys."""

import asyncio
import os
import signal
import subprocess
import threading
import time

import psycopg
import pytest

from perdure import (
    ActorSystem,
    CorruptStore,
    PostgresStore,
    Queue,
    Retry,
    StorageError,
    ThreadExecutor,
    Workflow,
    activity,
    connect,
    current,
    workflow,
)
from perdure._host.cluster import remote, replica
from tests.postgres import flows
from tests.postgres.flows import collect, double, hold, query
from tests.postgres.proxy import Proxy
from tests.postgres.servers import database_of
from tests.support import DEADLINE, eventually


@pytest.fixture
def directory(postgres_url):
    return postgres_url


@pytest.fixture
def open_host(hosts, postgres_url):
    def open_host(lease=2):
        host = hosts.start(flows.HOST, postgres_url, lease, stdin=subprocess.PIPE)
        assert host.stdout.readline() == "open\n"
        return host

    return open_host


def kinds_in(run):
    return [event.kind for event in run.history()]


def test_steps_run_on_every_replica_with_its_own_workers(open_host, postgres_url, signals):
    pids = {open_host(lease=20).pid for _ in range(3)}
    with connect(postgres_url) as client:
        runs = [client.start(hold.bind(signals, "began")) for _ in range(4)]
        assert set(map(int, signals.wait("began", 3))) == pids
        eventually(lambda: [each.steps for each in client.stats().workers] == [1, 1, 1])
        assert signals.count("began") == 3
        signals.set("go")
        assert {run.result(timeout=DEADLINE) for run in runs} == pids


def test_a_queue_limits_all_replicas_together(open_system, signals):
    @activity(queue=Queue("narrow", concurrency=3), executor="two")
    def narrow(signals):
        signals.set("began")
        signals.wait("go")

    @activity(executor="two")
    def wide(): ...

    systems = [open_system(narrow, wide, executors={"two": ThreadExecutor(2)}) for _ in range(2)]
    runs = [system.start(narrow, signals) for system in systems * 3]
    signals.wait("began", 3)
    systems[0].start(wide).result(timeout=DEADLINE)  # it came later, and took the fourth thread
    assert signals.count("began") == 3
    signals.set("go")
    assert [run.result(timeout=DEADLINE) for run in runs] == [None] * 6


def test_a_close_hands_over_at_once_and_waits_go_on(open_system, postgres_url):
    store = PostgresStore(postgres_url, lease=1000)
    first, second = open_system(collect, path=store), open_system(collect, path=store)
    run = second.start(collect, 2)
    run.send("item", "a")
    first.close()
    run.send("item", "b")
    assert run.result(timeout=DEADLINE) == ["a", "b"]


def test_the_owners_death_costs_a_crash_only_to_its_own_steps(open_host, open_system, signals):
    owner = open_host(lease=3)
    system = open_system(*flows.ALL, workers=1)
    runs = []
    for count in (1, 2):
        runs.append(system.start(hold.bind(signals, "began")))
        signals.wait("began", count)
        eventually(lambda: "step_started" in kinds_in(runs[-1]))
    assert signals.values("began") == [str(owner.pid), str(os.getpid())]
    owner.kill()
    signals.wait("began", 3)
    signals.set("go")
    assert runs[1].result(timeout=DEADLINE) == os.getpid()
    assert runs[0].wait(DEADLINE).status == "failed"
    assert "host died" in runs[0].failures()[0].error.message


def test_a_replicas_death_costs_its_steps_a_crash(open_host, postgres_url, signals):
    _, other = open_host(lease=3), open_host(lease=3)
    with connect(postgres_url) as client:
        runs = []
        for count in (1, 2):
            runs.append(client.start(hold.bind(signals, "began")))
            signals.wait("began", count)
            eventually(lambda: "step_started" in kinds_in(runs[-1]))
        other.kill()
        assert runs[1].wait(DEADLINE).status == "failed"
        assert "was lost" in runs[1].failures()[0].error.message
        assert runs[0].status == "running" and signals.count("began") == 2


def test_a_frozen_owner_is_replaced_and_follows_once_it_thaws(open_host, open_system, signals):
    frozen = open_host()
    system = open_system(*flows.ALL, workers=1)
    run = system.start(collect, 1)
    frozen.send_signal(signal.SIGSTOP)
    run.send("item", "a")
    assert run.result(timeout=DEADLINE) == ["a"]
    frozen.send_signal(signal.SIGCONT)
    for _ in range(2):
        system.start(hold.bind(signals, "began"))
    assert set(map(int, signals.wait("began", 2))) == {frozen.pid, os.getpid()}


@pytest.mark.parametrize("is_pooled", [False, True])
def test_calls_wait_out_a_restart_of_the_database(open_system, postgres, postgres_url, is_pooled):
    url = postgres.pooled(postgres_url) if is_pooled else postgres_url
    systems = [open_system(collect, path=url) for _ in range(2)]
    run = systems[1].start(collect, 2)
    for system, mode in zip(systems, ["fast", "immediate"], strict=True):
        postgres.restart(mode)
        system.run(run.id).send("item", mode)
    assert run.result(timeout=DEADLINE) == ["fast", "immediate"]


def test_a_long_outage_fails_calls_and_then_passes(
    open_system, postgres, postgres_url, monkeypatch
):
    system = open_system(double, path=PostgresStore(postgres_url, lease=1))
    with monkeypatch.context() as patch:
        patch.setattr(replica, "SILENCE_TIMEOUT", 0)
        postgres.stop()
        try:
            with pytest.raises(StorageError, match="not known to have happened") as raised:
                system.start(double, 1, id="a")
        finally:
            postgres.start()
    assert postgres.password not in str(raised.value)
    assert system.start(double, 1, id="a").result(timeout=DEADLINE) == 2


@pytest.mark.parametrize("how", [{}, {"late": 0.3}])
def test_a_commit_whose_answer_is_lost_happens_once(open_system, postgres, postgres_url, how):
    with Proxy((postgres.host, postgres.port)) as proxy:
        url = postgres.url(database_of(postgres_url), port=proxy.port)
        with open_system(collect, path=url) as system:
            run = system.start(collect, 2)
            run.wait(DEADLINE)
            loss = proxy.lose(b"commit_batch", **how)
            run.send("item", "a")
            assert loss.done.wait(DEADLINE)
            run.send("item", "b")
    assert open_system(collect).run(run.id).result(timeout=DEADLINE) == ["a", "b"]


def test_a_close_in_the_middle_of_a_heartbeat_is_no_outage(
    open_system, postgres, postgres_url, caplog, monkeypatch
):
    monkeypatch.setattr(replica, "LONGEST_HEARTBEAT", 0.0)
    with Proxy((postgres.host, postgres.port), delay=0.02) as proxy:
        system = open_system(path=postgres.url(database_of(postgres_url), port=proxy.port))
        assert not list(system.runs())
        system.close()
    assert caplog.messages == []


def test_a_system_that_finds_a_commit_missing_stops(system, postgres_url):
    system.start(double, 1).result(timeout=DEADLINE)
    query(postgres_url, "DELETE FROM perdure.batches WHERE number > 1")
    with pytest.raises(CorruptStore, match="lost commits"):
        system.start(double, 2)
    with pytest.raises(CorruptStore):
        system.count()


def test_a_system_that_may_not_read_its_records_says_so_and_stops(postgres, postgres_url):
    ActorSystem(postgres_url).close()
    postgres.admin("REVOKE SELECT ON perdure.records FROM app", database=database_of(postgres_url))
    with pytest.raises(StorageError, match="permission denied for table records"):
        ActorSystem(postgres_url)


def test_an_inbox_that_cannot_be_emptied_stops_the_system(system, postgres, postgres_url):
    postgres.admin("REVOKE DELETE ON perdure.inbox FROM app", database=database_of(postgres_url))
    with psycopg.connect(postgres_url) as connection:
        run = system.start(double, 1, within=connection)
    with pytest.raises(StorageError, match="permission denied for table inbox"):
        run.result(timeout=DEADLINE)


def test_an_owner_that_gets_no_connection_for_folding_says_why(
    open_system, postgres, postgres_url, monkeypatch, caplog
):
    monkeypatch.setattr("perdure.storage.backends.postgres.backend.FOLD_AT_BATCHES", 3)
    limit = f"ALTER DATABASE {database_of(postgres_url)} CONNECTION LIMIT "
    system = open_system(path=PostgresStore(postgres_url, lease=1))
    postgres.admin(limit + "2")
    runs = [system.start(double, number) for number in range(4)]
    eventually(lambda: "too many connections" in caplog.text)
    postgres.admin(limit + "-1")
    assert [run.result(timeout=DEADLINE) for run in runs] == [0, 2, 4, 6]


def test_a_replica_that_closes_is_heard_out_before_it_is_missed(
    open_system, postgres_url, signals, monkeypatch
):
    @activity(executor="own", retry=Retry(attempts=1, crashes=1))
    def finish(signals):
        signals.set("began")
        signals.wait("go")
        return "done"

    def exchange(self):
        if self is slow and gone.is_set():
            self._heartbeat()  # which no longer lists the other, whose last messages are unread
        elif self is slow and held.is_set():
            return
        real(self)

    store = PostgresStore(postgres_url, lease=1)
    owner = open_system(path=store)
    slow, real = owner._port._role, replica.Replica._exchange
    held, gone = threading.Event(), threading.Event()
    monkeypatch.setattr(replica.Replica, "_exchange", exchange)
    other = open_system(finish, path=store, executors={"own": ThreadExecutor(1)})
    run = other.start(finish, signals)
    eventually(lambda: "step_started" in kinds_in(run))
    eventually(lambda: time.monotonic() - slow._in_touch_since > 1)
    held.set()
    signals.set("go")
    other.close()
    gone.set()
    assert owner.run(run.id).result(timeout=DEADLINE) == "done"


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_what_a_closing_replica_cuts_short_is_not_an_outcome(open_system, signals, kind):
    def plain(ctx):
        signals.set("began")
        eventually(lambda: ctx.cancelled or signals.count("began") > 1)
        return "partial" if ctx.cancelled else "whole"

    async def awaits(ctx):
        signals.set("began")
        await asyncio.sleep(0 if signals.count("began") > 1 else DEADLINE)
        return "whole"

    built, once = Workflow("cut"), Retry(attempts=1, crashes=1)
    built.step(plain if kind == "plain" else awaits, executor="threads", retry=once)
    owner, follower = open_system(), open_system(built)
    run = owner.start("cut")
    signals.wait("began")
    follower.close(0)
    open_system(built)
    assert run.result(timeout=DEADLINE) == "whole"


def test_a_start_by_name_goes_back_to_the_graph_of_those_that_stay(open_system):
    def version(*names):
        built = Workflow("rolled")
        for place, name in enumerate(names):
            built.step(flows.name_of_step, name=name, after=names[:place], executor="threads")
        return built

    old, new = open_system(version("a", "b")), open_system(version("b", "a"))
    assert old.start("rolled").result(timeout=DEADLINE) == "a"
    new.close()
    eventually(lambda: old.start("rolled").result(timeout=DEADLINE) == "b")


def test_a_large_value_passes_through_another_replica(open_system):
    owner, other = open_system(), open_system(double)
    for system in (owner, other):
        value = os.urandom(3 * 2**20)
        assert system.start("double", value).result(timeout=DEADLINE) == 2 * value


@activity
def open_inside(url):
    with ActorSystem(url, [double]) as inner:
        return inner.start(double, 4).result(timeout=DEADLINE), len(inner._port.replicas())


def test_a_system_that_is_opened_in_a_worker_runs_no_steps(open_system, postgres_url):
    run = open_system(double).start(open_inside, postgres_url)
    assert run.result(timeout=2 * DEADLINE) == (8, 1)


# Rolling deploys. Each version's activity says which version ran it.


def version(label, *, is_patched=False, argument=1):
    @activity(name="mark")
    def mark(number):
        return label

    @workflow(name="order", executor="threads")
    def old():
        return [mark(argument), current().wait("go"), mark(2)]

    @workflow(name="order", executor="threads")
    def new():
        extra = [mark(0)] if current().patched("extra") else []
        return [*extra, mark(argument), current().wait("go"), mark(2)]

    return new if is_patched else old


def test_a_step_is_blocked_until_a_replica_has_its_code_and_its_executor(open_system, postgres_url):
    @activity(executor="gpu")
    def render():
        return "rendered"

    open_system(render)
    with connect(postgres_url) as client:
        runs = [client.start(double, 2), client.start(render)]
        assert [run.wait(DEADLINE).status for run in runs] == ["blocked"] * 2
        other = open_system(double, render, executors={"gpu": ThreadExecutor()})
        assert [run.result(timeout=DEADLINE) for run in runs] == [4, "rendered"]
        other.close()
        assert client.start(double, 2).wait(DEADLINE).status == "blocked"


def test_a_run_with_a_patch_goes_only_to_a_replica_that_has_it(open_system):
    with open_system(version("new", is_patched=True)) as system:
        assert system.start("order", id="a").wait(DEADLINE).status == "waiting"
    owner = open_system(version("old"))
    open_system(version("new", is_patched=True))
    owner.run("a").send("go", "sent")
    assert owner.run("a").result(timeout=DEADLINE) == ["new", "new", "sent", "new"]
    assert "step_lost" not in kinds_in(owner.run("a"))


def test_a_replica_whose_code_does_not_match_gives_the_step_back(open_system):
    with open_system(version("first", argument=7)) as system:
        for run_id in "ab":
            assert system.start("order", id=run_id).wait(DEADLINE).status == "waiting"
    owner, _ = open_system(version("owner")), open_system(version("other", argument=8))
    owner.run("a").send("go", "sent")
    eventually(lambda: owner.run("a").status == "blocked")
    assert "mark" in owner.run("a").info().reason
    open_system(version("fitting", argument=7))
    owner.run("b").send("go", "sent")
    for run_id in "ab":
        assert owner.run(run_id).result(timeout=DEADLINE) == ["first", "sent", "fitting"]


def test_replicas_are_replaced_one_by_one_under_load(open_system, postgres_url, signals):
    @activity(executor="threads")
    def work(number):
        signals.set("done", number)
        time.sleep(0.02)
        return number

    systems, runs = [open_system(work), open_system(work)], []
    with connect(postgres_url) as client:
        for _ in range(4):
            runs += client.start_many(work, range(len(runs), len(runs) + 100))
            systems.append(open_system(work))
            systems.pop(0).close(DEADLINE)
        assert [run.result(timeout=DEADLINE) for run in runs] == list(range(400))
    assert sorted(map(int, signals.values("done"))) == list(range(400))


def test_short_steps_on_a_follower_are_named_and_widen_its_window(open_system, monkeypatch):
    begun, note_begun = [], remote.Window.note_begun
    monkeypatch.setattr(remote.Window, "note_begun", lambda *a: begun.append(a) or note_begun(*a))
    owner, job = open_system(), Workflow.sequence("job", [lambda ctx: None])
    owner.stats()
    runs = open_system(job).start_many(job, range(100))
    steps = [step for run in runs for step in run.wait(DEADLINE).steps.values()]
    assert all(" on " in step.worker for step in steps)
    assert len({token for _, token in begun}) == len(runs)
