"""Backups, compaction, and the damage that verify must find."""

import contextlib
import tempfile

import pytest
from msgspec.structs import replace

from perdure import Client, Continue, Workflow
from perdure.storage.schema import events
from perdure.storage.table import u64
from tests.runtime.cli.flows import echo, failing, orders
from tests.stores import files_holding, tables
from tests.support import eventually

MARKER = "a value to look for " * 100
FIRST = u64(1)


@pytest.fixture(autouse=True)
def no_copy_is_left(tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(scratch))
    yield
    assert not list(scratch.glob("perdure-verify-*"))


@pytest.fixture
def filled(host):
    (run := host.start(orders, MARKER, id="first")).wait()
    run.pause()
    run.resume()
    host.start(failing, id="second", account="acme").wait()


@contextlib.contextmanager
def tampering(directory):
    """Changes that keep every checksum right, as a fault in the engine would."""
    with tables(directory) as store:
        yield store
        store.commit()


def test_a_backup_opens_as_a_store_and_overwrites_nothing(cli, filled, hand_over, tmp_path):
    hand_over()
    assert cli("backup", tmp_path / "copy", "--json").data == {"path": str(tmp_path / "copy")}
    assert cli("show", "first", "--dir", tmp_path / "copy", "--json").data["status"] == "waiting"
    assert cli("backup", tmp_path / "copy").is_error(2, "not empty")
    assert cli("backup", __file__).is_error(2, "is a file")
    assert cli("backup", f"{__file__}/below").code in (2, 5)


def test_compact_removes_deleted_bytes(cli, host, hand_over, directory):
    (run := host.start(echo, MARKER * 100)).wait()
    run.delete()
    hand_over()
    sizes = cli("compact", "--json").data
    assert sizes["bytes_after"] < sizes["bytes_before"]
    assert files_holding(directory, MARKER[:40]) == []


def test_verify_passes_a_sound_store(cli, filled, hand_over):
    hand_over()
    assert cli("verify").out.startswith("the store is sound: 2 runs, ")
    assert cli("verify", "--json").data["problems"] == []


def test_verify_finds_a_changed_byte_that_nothing_has_read(cli, filled, hand_over, directory):
    hand_over()
    assert cli("compact").code == 0  # so that the record has left the journal
    with open(directory / "data.mdb", "r+b") as file:
        file.seek(file.read().index(MARKER.encode()))
        file.write(b"A")
    found = cli("verify")
    assert found.is_error(6, "1 problem")
    assert "checksum" in found.out and str(directory) in found.out


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[: len(content) // 2],
        lambda content: b"",
        lambda content: content[:-4096] + b"\xff" * 4096,
    ],
    ids=["cut short", "emptied", "last page overwritten"],
)
def test_verify_finds_a_broken_file_and_leaves_it_alone(cli, host, filled, directory, damage):
    host.compact()  # so that every page is in use
    host.close()
    damaged = damage((directory / "data.mdb").read_bytes())
    (directory / "data.mdb").write_bytes(damaged)
    assert cli("verify").is_error(6, "damaged")
    assert cli("ls").is_error(6, "damaged")
    assert (directory / "data.mdb").read_bytes() == damaged


def lose_the_last_record(store):
    store.log.delete(max(store.log.stored_keys(FIRST)))


@pytest.mark.parametrize(
    ("tamper", "words"),
    [
        (lambda store: store.log.delete(FIRST + u64(0)), "lost its beginning"),
        (lambda store: store.log.delete(FIRST + u64(1)), "has a gap"),
        (lose_the_last_record, "recorded as waiting, but its log leaves it paused"),
        (lambda store: store.log.put(FIRST + u64(1), [events.StepWoke(0, 99)]), "does not replay"),
        (lambda store: store.log.put(FIRST + u64(1), "no events"), "does not decode"),
        (lambda store: store.blobs.delete(min(store.blobs.stored_keys(FIRST))), "is missing"),
        (lambda store: store.ids.delete(b"first"), "cannot be found by its id"),
    ],
)
def test_verify_names_the_run_that_is_damaged(cli, host, filled, directory, tamper, words):
    host.close()
    with tampering(directory) as store:
        tamper(store)
    found = cli("verify")
    assert found.is_error(6, "1 problem") and words in found.line("run 'first': ")


def test_verify_finds_a_lost_run_and_a_record_that_does_not_decode(cli, host, filled, directory):
    host.close()
    with tampering(directory) as store:
        store.runs.delete(FIRST)
    assert cli("verify").out == "the counts by status do not match the runs\n"
    with tampering(directory) as store:
        store.schedules.put(b"nightly", "no schedule")
    assert "does not decode" in cli("verify").out


def test_verify_compares_a_snapshot_with_its_log(cli, host, directory):
    def count(ctx):
        return Continue(None) if ctx.round < 200 else ctx.wait("never")

    loop = Workflow("loop")
    loop.step(count, executor="threads")
    host.start(loop).wait()
    host.close()
    assert cli("verify").code == 0
    with tampering(directory) as store:
        store.snapshots.put(FIRST, replace(store.snapshots.require(FIRST), records=1))
    assert "snapshot does not agree" in cli("verify").out


def test_a_damaged_log_hides_no_other_run(cli, host, filled, directory, open_system):
    host.close()
    with tampering(directory) as store:
        store.log.delete(FIRST + u64(0))
    open_system(orders)
    assert "lost its beginning" in cli("ls").line("first") and cli("ls").line("second")
    assert "lost its beginning" in cli("verify").line("run 'first'")
    assert cli("show", "first").is_error(6, "lost its beginning")
    assert cli("resume", "first").code == 6  # and from now on the run shows as blocked
    eventually(lambda: cli("ls", "--status", "blocked", "--json").rows)
    assert "cannot be rebuilt" in cli("show", "first").line("Why")


def test_verify_never_passes_a_copy_that_did_not_arrive(cli, filled, monkeypatch):
    monkeypatch.setattr(Client, "backup", lambda *_: None)  # as when the host has a /tmp of its own
    assert cli("verify").is_error(5, "TMPDIR")
