"""Compaction takes deleted bytes out of the files; a backup is a store of its own."""

import signal
import stat
from concurrent.futures import ThreadPoolExecutor

import pytest

from perdure import Continue, PerdureError, Retry
from tests.end_to_end.core.tools import HOUR, Quick, ask, reaches, result, settled, single
from tests.end_to_end.purge.tools import KEEP, contents, done, populate
from tests.stores import files_holding, size
from tests.support import DEADLINE, eventually

PLACES = ["input", "result", "sent", "unread", "error", "note", "reason", "state", "key", "value"]
PLACES += ["id", "send", "serial", "cron", "memo", "emitted", "child", "item", "signal"]


def leave_traces(system, account, padding):
    """Put `<account>:<place>` in every place where a run can leave its data."""

    def mark(place, padded=True):
        return f"{account}:{place}" + "." * padding * padded

    def busy(ctx):
        ctx.progress(note=mark("note"))
        ctx.emit(mark("emitted"))
        ctx.once("memo", mark, "memo")
        ctx.spawn(KEEP, mark("child"))
        ctx.effects.put(mark("key", False), mark("value"))
        return [mark("item"), mark("result"), ask(ctx)]

    def broken(ctx):
        raise RuntimeError(mark("error"))

    wf = Quick()
    wf.step(busy)
    wf.map(lambda ctx, item: item, name="each", over=busy, executor="threads")
    wf.step(broken, retry=Retry(delay=HOUR))
    wf.step(lambda ctx: Continue(mark("state"), 0 if ctx.round < 150 else HOUR), name="loop")
    system.register(KEEP)
    names = {"id": f"{mark('id', False)}{padding}", "serial_key": f"{mark('serial', 0)}{padding}"}
    run = system.start(wf, mark("input"), account=account, **names)
    run.send("answer", mark("sent"), id=mark("send", False))
    run.send(mark("signal", False), mark("unread"))
    for step, status in [("each", "completed"), ("broken", "retrying")]:
        reaches(run, step, status)
    eventually(lambda: run.info().steps["loop"].round == 151)
    system.start(single(ask, "asks"), account=account).cancel(mark("reason"))
    system.schedule(names["id"], KEEP, "0 0 1 1 *", input=mark("cron"), account=account)


@pytest.mark.parametrize("with_the_purge", [True, False])
def test_after_compaction_no_file_holds_a_purged_byte(system, directory, with_the_purge):
    for padding in (0, 5_000):  # small values are stored inline, and large ones apart
        leave_traces(system, "gone", padding)
        leave_traces(system, "kept", padding)
    done(system.purge("gone", compact=with_the_purge))
    if not with_the_purge:
        system.compact()
    assert files_holding(directory, "gone:") == []
    assert [place for place in PLACES if not files_holding(directory, f"kept:{place}")] == []
    system.close()
    assert files_holding(directory, "gone:") == []


def test_compaction_also_drops_deleted_runs_and_gives_back_the_space(system, directory):
    run = system.start(single(lambda ctx: None), "deleted input " * 300_000)
    settled(run)
    run.delete()
    system.compact()
    assert (files_holding(directory, "deleted input"), size(directory) < 200_000) == ([], True)


def transfer(ctx):
    """Moves 1 between the keyspace's two ends, so that a copy that is not consistent shows."""
    for key, change in [("!first", -1), ("~last", 1)]:
        ctx.effects.put(key, str(int(ctx.kv.get(key) or 0) + change))
    ctx.effects.put(f"round/{ctx.round}", "")
    return Continue()


def fill(ctx):
    for number in range(20_000):
        ctx.effects.put(f"filler/{number}", "x")


@pytest.fixture
def busy_store(open_system):
    """A store that takes many batches to copy, and a run that keeps writing to it."""
    system = open_system()
    result(system.start(single(fill, "fill")))
    system.start(single(transfer, "transfer"), id="transfer")
    eventually(lambda: system.kv.get("~last"))
    return system


def transfers(system):
    """How many transfers the store holds, by four counts that must agree."""
    run = system.run("transfer")
    run.pause()
    rounds = settled(run).steps["only"].round
    assert (int(system.kv.get("!first")), int(system.kv.get("~last"))) == (-rounds, rounds)
    assert len(list(system.kv.scan("round/"))) == rounds
    assert len(list(system.kv.scan("filler/"))) == 20_000
    return rounds


def test_compactions_and_backups_at_once_lose_no_commit(busy_store, open_system, tmp_path):
    before = int(busy_store.kv.get("~last"))
    with ThreadPoolExecutor(3) as pool:
        calls = [(busy_store.compact,), (busy_store.backup, tmp_path / "b"), (busy_store.compact,)]
        for future in [pool.submit(*call) for call in calls]:
            future.result(DEADLINE)
    after = transfers(busy_store)
    busy_store.close()
    assert before <= transfers(open_system(path=tmp_path / "b")) <= after
    assert before < transfers(open_system()) == after


@pytest.mark.parametrize("lag", [0, 0.03, 0.2])
def test_compaction_survives_a_kill(busy_store, open_system, hosts, directory, lag):
    before = transfers(busy_store)
    busy_store.close()
    source = """
        import os, pathlib, sys, threading, time
        from perdure import ActorSystem

        def kill():
            while not pathlib.Path(sys.argv[1], "draft.mdb").exists():
                time.sleep(0.001)
            time.sleep(float(sys.argv[2]))
            os.kill(os.getpid(), 9)

        system = ActorSystem(sys.argv[1])
        threading.Thread(target=kill).start()
        while True:
            system.compact()
    """
    assert hosts.start(source, directory, lag).wait(DEADLINE) == -signal.SIGKILL
    assert transfers(open_system()) == before
    assert files_holding(directory, "filler/") == ["data.mdb"]


def test_a_backup_is_private_and_goes_on_from_where_it_was_taken(system, open_system, tmp_path):
    wf, path = single(ask), tmp_path / "backups" / "monday"
    populate(system, "acme")
    settled(system.start(wf, id="r"))
    system.gates.take("locked", "operator")
    system.backup(path)
    assert not [p for p in (path, *path.iterdir()) if stat.S_IMODE(p.stat().st_mode) & 0o077]
    done(system.purge("acme", compact=True))
    copy = open_system(wf, path=path)
    copy.run("r").send("answer", "in the copy")
    assert (result(copy.run("r")), system.run("r").status) == ("in the copy", "waiting")
    assert (contents(copy, "acme"), list(copy.gates.held())) == ((1, 1), ["locked"])


def test_a_backup_made_after_a_purge_holds_none_of_it(system, tmp_path):
    populate(system, "gone", 20)
    populate(system, "kept")
    done(system.purge("gone"))
    system.backup(tmp_path / "backup")
    assert files_holding(tmp_path / "backup", "gone-") == []
    assert files_holding(tmp_path / "backup", "data of kept-0") != []


@pytest.mark.parametrize("target", ["state", "full", "full/file", "full/file/below", "state/inner"])
def test_a_backup_overwrites_nothing_and_stays_out_of_the_store(system, tmp_path, target):
    (tmp_path / "full").mkdir()
    (tmp_path / "full" / "file").write_text("precious")
    populate(system, "acme")
    with pytest.raises((ValueError, PerdureError), match=target.split("/")[0]):
        system.backup(tmp_path / target)
    assert [path.read_text() for path in (tmp_path / "full").iterdir()] == ["precious"]
    system.compact()
    assert contents(system, "acme") == (1, 1)
