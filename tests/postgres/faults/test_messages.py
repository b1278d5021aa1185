"""Messages between replicas, through a crash of the database."""

import contextlib

import pytest
from msgspec.msgpack import encode

from perdure import PostgresStore, StorageError
from perdure._host.cluster.database import ReplicaDatabase
from perdure._host.cluster.wire import Chunk
from perdure.storage.backends.postgres import schema


def test_a_message_is_not_taken_for_one_that_had_its_id_before_a_crash(postgres, postgres_url):
    store = PostgresStore(postgres_url, lease=60)
    sender, reader = (ReplicaDatabase(store, name, lambda: None) for name in ("sender", "reader"))

    def pass_on(data):
        with contextlib.closing(sender.connection):
            sender.send("reader", encode(Chunk("sender", 1, 1, 0, data)))
            sender.exchange(0)
        return [chunk.data for chunk in reader.exchange(0).chunks]

    with contextlib.closing(reader.connection):
        schema.find_or_create(store, reader.connection)
        postgres.admin("CHECKPOINT")
        assert pass_on(b"before") == [b"before"]
        postgres.restart("immediate")
        with pytest.raises(StorageError):
            reader.exchange(0)
        assert pass_on(b"after") == [b"after"]
