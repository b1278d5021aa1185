"""The backend contract, held against PostgreSQL. Some commits are folded, and some are not."""

import contextlib
import random

import pytest

from perdure import PostgresStore
from perdure.storage.backends.postgres import backend as backend_module
from perdure.storage.backends.postgres import page_cache, records
from perdure.storage.errors import LeaseLost
from tests.postgres.stores import take_over
from tests.storage.backends.places import PLACES, Place
from tests.storage.backends.test_contract import *  # noqa: F403
from tests.storage.backends.test_contract import everything


@pytest.fixture(params=["as it is", "always folding, with tiny pages"])
def place(request, postgres_url, monkeypatch):
    if request.param != "as it is":
        monkeypatch.setattr(backend_module, "FOLD_AT_BATCHES", 1)
        monkeypatch.setattr(page_cache, "MOST_BYTES", 20_000)
        monkeypatch.setattr(page_cache, "MOST_KEYS_PER_PAGE", 8)
        monkeypatch.setattr(records, "NEIGHBOURS", 2)
        monkeypatch.setattr(records, "FIRST_PAGE", 2)
    yield (place := Place(lambda: take_over(PostgresStore(postgres_url))))
    place.backend.close()


@pytest.fixture(params=["postgres", *PLACES[:2]])
def other(request, postgres_url, tmp_path):
    if request.param == "postgres":
        place = Place(lambda: take_over(PostgresStore(postgres_url, "other")))
    else:
        place = Place(request.param(tmp_path / "other"))
    yield place
    place.backend.close()


def test_large_and_small_values_come_through_the_cache_as_they_were_written(place):
    chance, model = random.Random(0), {}
    for turn in range(150):
        backend = place.reopen() if turn % 50 == 49 else place.backend
        keys = [b"k%03d" % chance.randrange(200) for _ in range(10)]
        batch = {key: chance.choice([None, b"", chance.randbytes(5000), key]) for key in keys}
        backend.commit(batch)
        model = {key: value for key, value in (model | batch).items() if value is not None}
        start, stop = sorted(b"k%03d" % chance.randrange(200) for _ in range(2))
        expected = sorted(pair for pair in model.items() if start <= pair[0] < stop)
        assert backend.get_many([start, stop]) == [model.get(start), model.get(stop)]
        assert list(backend.scan(start, stop, reverse=turn % 2)) == expected[:: 1 - turn % 2 * 2]


def test_an_owner_that_was_replaced_writes_nothing(postgres_url):
    store = PostgresStore(postgres_url)
    with contextlib.closing(take_over(store)) as old:
        old.commit({b"key": b"old"})
        with contextlib.closing(take_over(store)) as new:
            new.commit({b"key": b"new"})
            with pytest.raises(LeaseLost, match="taken the store over"):
                old.commit({b"key": b"late", b"other": b"late"})
    with contextlib.closing(take_over(store)) as last:
        assert everything(last) == [(b"key", b"new")]
