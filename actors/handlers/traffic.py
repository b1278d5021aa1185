"""Counts the runs that started and ended in each interval of a time, a bounded page at a time."""

from collections import Counter

from perdure.actors.protocol.queries import ReadTraffic, TrafficPage
from perdure.storage import attribute_index, blocks, run_index, traffic
from perdure.storage.attribute_index import FIRST_RUN, NO_RUN
from perdure.storage.schema.events import DECIDED, RunStatus
from perdure.storage.store import Store


def read_traffic(store: Store, query: ReadTraffic) -> TrafficPage:
    """It looks at every block, since a run of any age may have ended just now."""
    counts = Counter[tuple[str, int, RunStatus | None]]()
    numbers = range(FIRST_RUN, query.before or NO_RUN)
    summaries, before = blocks.read(store, store.traffic, traffic.fold, numbers)
    for summary in summaries.values():
        found = traffic.counts(summary, query.since, query.until, query.interval)
        for (workflow, outcome), at, runs in found:
            counts[workflow, int((at - query.since) // query.interval), outcome] += runs
    rows = [(*key, runs) for key, runs in counts.items()]
    return TrafficPage(rows, _unfinished(store) if query.before is None else None, before)


def _unfinished(store: Store) -> dict[str, int] | None:
    if attribute_index.indexed_from(store) > FIRST_RUN:
        return None
    return {
        workflow: sum(count for status, count in counts.items() if status not in DECIDED)
        for workflow, counts in run_index.count_by_workflow(store).items()
    }
