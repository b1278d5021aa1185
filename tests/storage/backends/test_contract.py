"""What the engine relies on, held against every backend in `places.PLACES`."""

import random

import pytest

from perdure import CorruptStore
from perdure.storage.copy import RECORDS_PER_BATCH, LiveCopy
from perdure.storage.schema.events import RunPaused
from perdure.storage.store import Store
from tests.storage.backends.places import PLACES, Place


@pytest.fixture(params=PLACES)
def place(request, tmp_path):
    yield (place := Place(request.param(tmp_path / "place")))
    place.backend.close()


@pytest.fixture(params=PLACES)
def other(request, tmp_path):
    yield (place := Place(request.param(tmp_path / "other")))
    place.backend.close()


@pytest.fixture
def backend(place):
    return place.backend


def everything(backend):
    return list(backend.scan(b"\x00", b"\xff"))


def random_key(chance):
    return bytes(
        chance.choices(b"\x01a\xfe", k=1) + chance.choices(b"\x00a\xff", k=chance.randrange(4))
    )


def test_a_new_backend_is_empty(backend):
    assert backend.get(b"key") is None
    assert (backend.get_many([b"key"]), backend.get_many([])) == ([None], [])
    assert everything(backend) == list(backend.scan(b"\x00", b"\xff", reverse=True)) == []


def test_an_empty_value_is_not_an_absent_one(backend):
    backend.commit({b"empty": b"", b"never there": None})
    backend.commit({})
    assert everything(backend) == [(b"empty", b"")]
    assert backend.get(b"empty") == b""


def test_a_scan_includes_its_start_and_not_its_stop(backend):
    backend.commit(dict.fromkeys([b"d", b"b", b"a", b"c"], b"v"))
    assert [key for key, _ in backend.scan(b"b", b"d")] == [b"b", b"c"]
    assert [key for key, _ in backend.scan(b"b", b"d", reverse=True)] == [b"c", b"b"]
    assert list(backend.scan(b"d", b"b")) == list(backend.scan(b"d", b"b", reverse=True)) == []


def test_reads_may_come_in_the_middle_of_a_scan(backend):
    records = {bytes([n]): bytes([n]) for n in range(1, 9)}
    backend.commit(records)
    seen = [(backend.get(key), len(everything(backend))) for key, _ in backend.scan(b"\1", b"\xff")]
    assert seen == [(value, 8) for value in records.values()]


def test_the_longest_key_and_a_large_value_outlast_a_reopening(place):
    records = {b"k" * 511: b"long", b"large": bytes(range(256)) * 8192}
    place.backend.commit(records)
    assert dict(everything(place.reopen())) == records


@pytest.mark.parametrize("seed", range(3))
def test_a_backend_behaves_as_a_sorted_dict(place, seed):
    chance, model = random.Random(seed), {}
    for turn in range(60):
        backend = place.reopen() if turn % 20 == 19 else place.backend
        batch = {random_key(chance): chance.choice([None, chance.randbytes(3)]) for _ in range(6)}
        backend.commit(batch)
        model = {key: value for key, value in (model | batch).items() if value is not None}
        for _ in range(5):
            start, stop = random_key(chance), random_key(chance)
            expected = sorted(pair for pair in model.items() if start <= pair[0] < stop)
            assert backend.get(start) == model.get(start)
            assert list(backend.scan(start, stop)) == expected
            assert list(backend.scan(start, stop, reverse=True)) == expected[::-1]
            assert backend.get_many([stop, start, stop]) == [*map(model.get, [stop, start, stop])]
            limit = chance.randrange(5)
            assert list(backend.scan(start, stop, limit=limit)) == expected[:limit]
            assert (
                list(backend.scan(start, stop, reverse=True, limit=limit)) == expected[::-1][:limit]
            )


def test_staged_writes_show_to_their_store_alone_until_they_commit(backend):
    store, committed = Store(backend), Store(backend)
    store.kv.put(b"a", b"1")
    store.kv.put(b"b", b"2")
    store.commit()
    store.kv.delete(b"a")
    store.kv.put(b"c", b"3")
    assert list(store.kv.scan()) == [(b"b", b"2"), (b"c", b"3")]
    assert list(committed.kv.scan()) == [(b"a", b"1"), (b"b", b"2")]
    store.commit()
    assert list(committed.kv.scan(reverse=True)) == [(b"c", b"3"), (b"b", b"2")]


def test_limits_and_batched_reads_see_staged_writes(backend):
    store = Store(backend)
    for key in (b"a", b"b", b"c", b"d", b"e"):
        store.kv.put(key, b"stored")
    store.commit()
    store.kv.delete(b"a")
    store.kv.delete(b"b")
    store.kv.put(b"f", b"staged")
    assert [key for key, _ in store.kv.scan(limit=2)] == [b"c", b"d"]
    assert [key for key, _ in store.kv.scan(reverse=True, limit=2)] == [b"f", b"e"]
    assert list(store.kv.stored_keys(limit=2)) == [b"a", b"b"]
    assert store.kv.require_many([b"f", b"c"]) == [b"staged", b"stored"]
    for missing in (b"a", b"z"):
        with pytest.raises(CorruptStore, match="missing"):
            store.kv.require_many([b"c", missing])


def test_a_roll_back_drops_only_what_came_after_its_mark(backend):
    store = Store(backend)
    store.kv.put(b"a", b"kept")
    mark = store.mark()
    store.kv.put(b"a", b"dropped")
    store.kv.put(b"b", b"dropped")
    store.roll_back(mark)
    assert list(store.kv.scan()) == [(b"a", b"kept")]
    store.commit()
    assert list(Store(backend).kv.scan()) == [(b"a", b"kept")]


@pytest.mark.parametrize("is_sealed", [False, True])
def test_a_roll_back_drops_only_the_events_that_came_after_its_mark(backend, is_sealed):
    store, (first, dropped, last) = Store(backend), map(RunPaused, (1.0, 2.0, 3.0))
    store.log.append(b"old", first)
    mark = store.mark()
    store.log.append(b"old", dropped)
    store.log.append(b"new", dropped)
    if is_sealed:
        store.log.seal()
    store.roll_back(mark)
    store.log.append(b"old", last)
    assert (store.log.get(b"old"), store.log.get(b"new")) == ([first, last], None)
    store.commit()
    assert list(Store(backend).log.scan()) == [(b"old", [first, last])]


@pytest.mark.parametrize("is_sealed", [False, True])
def test_a_roll_back_takes_back_only_the_counting_that_came_after_its_mark(backend, is_sealed):
    store = Store(backend)
    store.counts.move(b"a", None, "running")
    store.commit()
    store.counts.move(b"a", None, "running")
    mark = store.mark()
    store.counts.move(b"a", "running", "failed")
    store.counts.move(b"b", None, "running")
    if is_sealed:
        store.counts.seal()
    store.roll_back(mark)
    store.counts.move(b"a", "running", "completed")
    expected = [(b"a", {"running": 1, "completed": 1})]
    assert list(store.counts.scan()) == expected
    store.commit()
    assert list(Store(backend).counts.scan()) == expected


def test_a_compaction_keeps_the_commits_made_while_it_ran(place):
    store = Store(place.backend)
    keys = [n.to_bytes(4) for n in range(RECORDS_PER_BATCH + 10)]
    for key in keys:
        store.kv.put(key, b"old")
    store.commit()
    store.copy = LiveCopy(place.backend, place.backend.begin_rewrite())
    assert not store.copy.advance()
    for key, value in {keys[0]: None, keys[1]: b"new", keys[-2]: b"new", keys[-1]: None}.items():
        store.kv.put(key, value)
    store.commit()
    before = everything(place.backend)
    assert store.copy.advance()
    assert everything(place.backend) == everything(place.reopen()) == before


def test_an_abandoned_copy_changes_nothing(place):
    place.backend.commit({b"key": b"value"})
    copy = place.backend.begin_rewrite()
    copy.commit({b"other": b"value"})
    copy.abandon()
    assert everything(place.reopen()) == [(b"key", b"value")]


def test_a_spent_reserve_comes_back_where_there_is_room(backend):
    backend.spend_reserve()
    backend.commit({b"key": b"value"})
    assert backend.has_room() and backend.get(b"key") == b"value"


def test_the_format_starts_at_1_only_rises_and_shows_in_no_scan(place):
    assert place.backend.format_version == place.reopen().format_version == 1
    for version in (2, 2, 1):
        place.backend.upgrade_format(version)
        assert place.backend.format_version == place.reopen().format_version == 2
    assert everything(place.backend) == []


@pytest.mark.parametrize("version", [1, 2])
def test_any_backend_is_copied_to_any_other_with_the_format_it_has_by_then(place, other, version):
    place.backend.commit({b"key": b"value"})
    other.backend.commit({b"replaced": b"value"})
    copy = LiveCopy(place.backend, other.backend.begin_rewrite())
    place.backend.upgrade_format(version)
    assert everything(other.backend) == [(b"replaced", b"value")]
    assert copy.advance()
    assert everything(other.backend) == everything(other.reopen()) == [(b"key", b"value")]
    assert other.backend.format_version == version


def test_a_compaction_keeps_a_format_that_was_raised_while_it_ran(place):
    copy = LiveCopy(place.backend, place.backend.begin_rewrite())
    place.backend.upgrade_format(2)
    assert copy.advance()
    assert place.backend.format_version == place.reopen().format_version == 2
