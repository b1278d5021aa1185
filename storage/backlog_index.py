"""The backlog: the ready steps of runs that are not loaded, in the order in which they go.

A *line* holds the steps of one route and one account. Its keys sort by priority, and then by age.
"""

from collections.abc import Iterator
from functools import lru_cache
from hashlib import blake2b

from perdure.storage.schema.records import BacklogPlace, Route, RouteRecord, RunRecord
from perdure.storage.store import Store
from perdure.storage.table import encode, u64

# The parts of a key in the table `backlog`. The run's number comes last.
ROUTE, SPACE, LINE, RANK, ORDER = slice(8), slice(8, 16), slice(16), slice(16, 24), slice(24, 32)
END_OF_LINE = b"\xff" * 25
HIGHEST_PRIORITY = 2**63 - 1


@lru_cache(1024)
def route_key(route: Route) -> bytes:
    """Fields that are added to `Route` must leave the keys of stored routes as they are."""
    fields = route.workflow, route.code, route.function, route.alone, route.in_own_queue
    return blake2b(encode((*fields, route.queue)), digest_size=8).digest()


def key_of(record: RunRecord, place: BacklogPlace) -> bytes:
    line = route_key(place.route) + u64(record.space)
    return line + u64(HIGHEST_PRIORITY - place.priority) + u64(place.order) + u64(record.number)


def priority_in(key: bytes) -> int:
    return HIGHEST_PRIORITY - int.from_bytes(key[RANK])


def set_entries(store: Store, record: RunRecord, *, present: bool) -> None:
    """Write or delete the entries of a run's places, and count their steps."""
    for place in record.backlog:
        key = key_of(record, place)
        route = key[ROUTE]
        store.backlog.put(key, (record.account or "") if present else None)
        store.backlog_ages.put(route + key[ORDER.start :], present or None)
        counted = store.routes.get(route)
        steps = (counted.steps if counted else 0) + len(place.nodes) * (1 if present else -1)
        store.routes.put(route, RouteRecord(place.route, steps) if steps > 0 else None)


def keys_from(store: Store, key: bytes, limit: int) -> list[bytes]:
    """The keys of one line, from `key` on."""
    before = (int.from_bytes(key) - 1).to_bytes(len(key))
    return [found for found, _ in store.backlog.scan(key[LINE], after=before, limit=limit)]


def first_of_each_line(store: Store) -> Iterator[tuple[bytes, str]]:
    """Keys, each with its account. Each is read by itself, so there may be commits between two."""
    after = None
    while (first := next(store.backlog.scan(after=after, limit=1), None)) is not None:
        yield first
        after = first[0][LINE] + END_OF_LINE


def order_at_end(store: Store, route: bytes, *, newest: bool) -> int:
    """The order of a route's oldest step, or of its newest."""
    entries = store.backlog_ages.scan(route, reverse=newest, limit=1)
    return next((int.from_bytes(key[8:16]) for key, _ in entries), 0)
