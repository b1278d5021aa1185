"""A damaged store is refused, or blocks the one run that is hit. It never gives wrong data."""

import re
import shutil
import subprocess
import sys
import tracemalloc

import pytest

import perdure
from perdure import CorruptStore, StorageError
from tests.end_to_end.core.tools import ask, echo, result, settled, single
from tests.fixtures import format_1
from tests.support import DEADLINE

OPEN_EACH = """
    import sys, perdure

    for path in sys.argv[1:]:
        try:
            perdure.ActorSystem(path).close()
        except perdure.CorruptStore:
            print("refused")
"""


@pytest.fixture(params=["killed", "closed"])
def new_store(request, tmp_path):
    def new_store(name="state"):
        directory = format_1.unpack(tmp_path / name)
        if request.param == "closed":
            with perdure.connect(directory) as client:
                client.compact()  # so that no cut falls on free pages alone
                client.gates.take("acme", "operator")
        return directory

    return new_store


def test_a_changed_byte_is_refused_or_changes_nothing(hosts):
    sweep = hosts.launch(sys.executable, "-m", "tests.faults.damage", 120, stderr=subprocess.PIPE)
    output, changes = sweep.communicate(timeout=3 * DEADLINE)
    assert sweep.returncode == 0, changes[-3_000:]
    refused, harmless = map(int, re.findall(r"\d+", output))
    assert refused > 50 and harmless > 10


def test_a_file_that_is_cut_short_emptied_or_wiped_is_refused(new_store, hosts):
    cuts = [0, 1, 100, 4096, 4200, 8192, 8193, 20_480, 30_000]
    damages = [lambda content, cut=cut: content[:cut] for cut in cuts]
    damages += [lambda content: content[: len(content) // 2], lambda content: bytes(len(content))]
    directories = []
    for name in {"data.mdb", "journal"} & {file.name for file in new_store().iterdir()}:
        for damage in damages:
            directories.append(new_store(f"damaged {len(directories)}"))
            (directories[-1] / name).write_bytes(damage((directories[-1] / name).read_bytes()))
        directories.append(new_store(f"without {name}"))
        (directories[-1] / name).unlink()
    assert hosts.run(OPEN_EACH, *directories).split() == ["refused"] * len(directories)


@pytest.mark.parametrize(
    ("version", "words"), [("3\n", "has format 3.*upgrade perdure"), ("", "not hold a version")]
)
def test_a_store_of_another_format_is_refused_and_left_alone(
    new_store, open_system, version, words
):
    directory = new_store()
    (directory / "format").write_text(version)
    before = {file: file.read_bytes() for file in directory.iterdir()}
    with pytest.raises(CorruptStore, match=words):
        open_system()
    assert {file: file.read_bytes() for file in before} == before


@pytest.mark.parametrize("step", [-2, 2])
def test_a_changed_commit_number_cannot_bring_back_the_commit_before(new_store, open_system, step):
    """LMDB believes whichever of its two headers has the higher number, which has no checksum."""
    with (new_store() / "data.mdb").open("r+b") as file:
        content = file.read()
        older, newer = sorted([144, 4096 + 144], key=content.__getitem__)
        file.seek(place := newer if step < 0 else older)
        file.write(bytes([content[place] + step]))
    with pytest.raises(CorruptStore):
        open_system()


def test_a_header_that_names_another_kind_of_tree_or_a_vast_size_is_refused(new_store, hosts):
    places = {new_store(f"at {place}"): place for place in (44, 92, 141, 143)}
    for directory, place in places.items():
        content = bytearray((directory / "data.mdb").read_bytes())
        content[place] ^= 4
        content[4096 + place] ^= 4
        (directory / "data.mdb").write_bytes(content)
    assert hosts.run(OPEN_EACH, *places).split() == ["refused"] * len(places)


def change_in_place(directory, marker):
    with (directory / "data.mdb").open("r+b") as file:
        file.seek(file.read().index(marker) + len(marker) - 1)
        file.write(b"?")


def test_damage_under_a_live_host_blocks_the_one_run_that_it_hits(system, directory):
    runs = system.start_many(single(ask), ["before", "the victim", "after"])
    for run in runs:
        settled(run)
    system.compact()
    change_in_place(directory, b"the victim")

    with pytest.raises(CorruptStore):
        runs[1].send("answer")
    assert [run.id for run in system.runs(status="blocked")] == [runs[1].id]
    for run in runs[::2]:
        run.send("answer", "unharmed")
        assert result(run) == "unharmed"


def test_a_damaged_key_does_not_pass_for_an_absent_one(system, directory):
    def write(ctx):
        for key in ("a", "balance/1", "c"):
            ctx.effects.put(key, "value")

    result(system.start(single(write)))
    system.compact()
    change_in_place(directory, b"balance/1")

    for read in (lambda: system.kv.get("balance/1"), lambda: list(system.kv.scan("balance/1"))):
        with pytest.raises(CorruptStore):
            read()
    assert system.kv.get("c") == b"value"


def test_looking_up_an_absent_key_does_not_copy_a_large_neighbour(system):
    result(system.start(single(echo), bytes(4 * 2**20)))  # its value follows the last KV key
    tracemalloc.start()
    try:
        assert (system.kv.get("absent"), list(system.kv.scan())) == (None, [])
        _, most_in_use = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert most_in_use < 2**20


@pytest.mark.parametrize("has_a_log", [True, False])
def test_a_system_whose_directory_was_made_anew_leaves_the_new_store_alone(
    open_system, directory, has_a_log
):
    def files():
        return {file.name: file.is_file() and file.read_bytes() for file in directory.iterdir()}

    stale = open_system()
    if not has_a_log:
        stale.compact()
    shutil.rmtree(directory)
    open_system().gates.take("acme", "operator")
    before = files()

    for write in (lambda: stale.gates.take("other", "operator"), stale.compact):
        with pytest.raises(StorageError, match="deleted or moved"):
            write()
    stale.close()
    assert files() == before


def test_a_backup_into_the_store_by_way_of_a_link_is_refused(system, directory, tmp_path):
    (tmp_path / "link").symlink_to(directory)
    with pytest.raises(ValueError, match="inside the store"):
        system.backup(tmp_path / "link/inner")
    assert not (directory / "inner").exists()
