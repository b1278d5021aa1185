"""Work on many records takes few round trips, and fetches little more than it uses."""

from concurrent.futures import Future

import pytest

from perdure.actors.core.clock import SystemClock
from perdure.actors.engine import Engine
from perdure.actors.handlers.listing import RUNS_PER_PAGE
from perdure.actors.protocol import commands, queries
from perdure.actors.protocol.options import Options
from perdure.storage import run_index
from perdure.storage.backends.memory import MemoryBackend
from perdure.storage.copy import RECORDS_PER_BATCH, LiveCopy
from perdure.storage.schema.events import RunStatus
from perdure.storage.schema.records import Account, RunRecord
from perdure.storage.store import Store
from tests.storage.backends.places import CountingBackend, StaleScan

RUNS = 6 * RUNS_PER_PAGE


@pytest.fixture
def backend():
    """Closed runs. Half belong to one account, and each of the others to one of its own."""
    store = Store(inner := MemoryBackend())
    for number in range(1, RUNS + 1):
        account, space = ("acme", 1) if number % 2 else (f"account {number}", number)
        store.accounts.put(account.encode(), Account(space))
        record = RunRecord(
            number,
            f"r{number}",
            "w",
            account,
            space,
            0.0,
            RunStatus.COMPLETED,
            False,
            closed_at=1.0,
        )
        run_index.add_run(store, record)
    store.commit()
    return CountingBackend(inner)


@pytest.fixture
def ask(backend):
    engine = Engine(backend, SystemClock(), {}, Options(passive=True))

    def turn_until(reply):
        for _ in range(100):
            if not reply.done():
                engine.turn()
        return reply.result(0)

    def ask(call):
        backend.round_trips = backend.records_fetched = 0
        engine.call(call, reply := Future())
        return turn_until(reply)

    engine.open([], opened := Future())
    turn_until(opened)
    ask(queries.ReadStats())  # the background jobs' first reads are no query's
    return ask


@pytest.mark.parametrize(
    ("filters", "scans"),
    [
        ({}, 2 * len(RunStatus)),
        ({"status": RunStatus.COMPLETED}, 2),
        ({"workflow": "w"}, 1),
        ({"account": "acme"}, 1),
    ],
)
def test_a_page_of_runs_takes_a_scan_of_each_index_and_three_reads(backend, ask, filters, scans):
    unfiltered = dict.fromkeys(["status", "workflow", "account", "before"])
    page = ask(queries.ListRuns(**unfiltered | filters))
    assert len(page.records) == RUNS_PER_PAGE
    assert backend.round_trips <= scans + 3
    assert backend.records_fetched <= 3 * RUNS_PER_PAGE


def test_a_copy_takes_a_read_and_a_write_for_each_batch(backend):
    records = list(backend.scan(b"\x00", b"\xff"))
    batches, backend.round_trips = len(records) // RECORDS_PER_BATCH + 1, 0
    target = CountingBackend(MemoryBackend())
    copy = LiveCopy(backend, target.begin_rewrite())
    while not copy.advance():
        pass
    assert batches > 3 and backend.round_trips <= 2 * batches
    assert target.round_trips == batches + 1
    assert list(target.scan(b"\x00", b"\xff")) == records


def test_the_engine_compacts_without_using_a_scan_after_a_write(backend, ask):
    ask(commands.CopyStore(None))
    assert 0 < backend.round_trips < 30


def test_a_scan_that_outlives_a_commit_is_caught(backend):
    scan = backend.scan(b"\x00", b"\xff")
    next(scan)
    backend.commit({})
    with pytest.raises(StaleScan):
        next(scan)
