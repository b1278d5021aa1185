"""The write-ahead log. A copy of an open store's files is what a crash would leave."""

import contextlib
import random
import shutil

import pytest

from perdure import CorruptStore
from perdure.storage.backends.lmdb.backend import DirectoryBackend
from perdure.storage.backends.lmdb.directory import Directory
from perdure.storage.backends.lmdb.wal_file import BLOCK, SIZE


@pytest.fixture
def backend(directory):
    Directory(directory).create()
    with contextlib.closing(DirectoryBackend.open(Directory(directory))) as backend:
        backend.commit({b"first": b"in LMDB"})
        yield backend


@pytest.fixture
def crash(directory, tmp_path):
    def crash(change=lambda log: None):
        """What opens after a crash now, once `change` has had its way with the log."""
        left = tmp_path / "left"
        shutil.rmtree(left, ignore_errors=True)
        shutil.copytree(directory, left, ignore=shutil.ignore_patterns("reserve"))
        change(left / "journal")
        with contextlib.closing(DirectoryBackend.open(Directory(left))) as reopened:
            found = dict(reopened.scan(b"\x00", b"\xff"))
        assert not (left / "journal").exists()
        return found

    return crash


def overwrite(offset, data):
    def change(log):
        with log.open("r+b") as file:
            file.seek(offset)
            file.write(data)

    return change


def test_every_commit_survives_a_crash_generation_after_generation(backend, crash):
    rng, expected, written = random.Random(0), {b"first": b"in LMDB"}, 0
    for number in range(300):
        sizes = rng.choices([None, 0, 20, BLOCK, 9 * BLOCK, SIZE], [20, 5, 50, 10, 5, 0.3], k=3)
        batch = {bytes([rng.randrange(1, 30)]): s and rng.randbytes(s) for s in sizes}
        batch = {key: b"" if value == 0 else value for key, value in batch.items()}
        backend.commit(batch)
        written += sum(filter(None, sizes))
        expected = {k: v for k, v in (expected | batch).items() if v is not None}
        assert list(backend.scan(b"\x00", b"\xff", reverse=True)) == sorted(expected.items())[::-1]
        if number % 10 == 0:
            assert crash() == expected
    assert written > 4 * SIZE


def test_a_torn_last_write_is_dropped_and_the_rest_stands(backend, crash):
    backend.commit({b"second": b"whole"})
    backend.commit({b"third": b"x" * BLOCK})
    torn = overwrite(2 * BLOCK, bytes(2 * BLOCK))  # its second block, and the mark that follows
    assert crash(torn) == {b"first": b"in LMDB", b"second": b"whole"}


@pytest.mark.parametrize("frame", [0, 1])
@pytest.mark.parametrize("place", [0, 4, 7, 8, 15])
def test_a_changed_byte_is_not_taken_for_a_torn_write(backend, crash, directory, frame, place):
    backend.commit({b"second": b"acknowledged"})
    backend.commit({b"third": b"acknowledged"})
    offset = frame * BLOCK + place
    changed = (directory / "journal").read_bytes()[offset] ^ 0x10
    with pytest.raises(CorruptStore, match="journal does not match its checksum"):
        crash(overwrite(offset, bytes([changed])))


@pytest.mark.parametrize("change", [lambda file: file.unlink(), lambda file: file.write_bytes(b"")])
def test_a_log_that_is_needed_and_gone_is_damage(backend, crash, change):
    backend.commit({b"second": b"acknowledged"})
    with pytest.raises(CorruptStore, match="journal is missing"):
        crash(change)
