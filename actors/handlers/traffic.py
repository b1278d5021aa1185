"""Counts the runs that started and ended in each interval of a time, a bounded page at a time."""

from collections import Counter

from perdure.actors.protocol.queries import ReadTraffic, TrafficCursor, TrafficPage
from perdure.storage import attribute_index, run_index
from perdure.storage.attribute_index import FIRST_RUN, NO_RUN
from perdure.storage.schema.events import DECIDED, RunStatus
from perdure.storage.schema.records import RunRecord
from perdure.storage.store import Store
from perdure.storage.table import instant, last_number, u64

RUNS_PER_PAGE = 1_024


def read_traffic(store: Store, query: ReadTraffic) -> TrafficPage:
    """The runs that were created in the time come first, then the older ones that closed in it."""
    counts = Counter[tuple[str, int, RunStatus | None]]()

    def count(run: RunRecord, at: float | None, outcome: RunStatus | None) -> None:
        if at is not None and query.since <= at <= query.until:
            counts[run.workflow, int((at - query.since) // query.interval), outcome] += 1

    cursor = query.cursor or TrafficCursor(NO_RUN)
    following: TrafficCursor | None
    if cursor.closed is None:
        found = store.runs.scan(after=u64(cursor.oldest), reverse=True, limit=RUNS_PER_PAGE)
        runs = [run for _, run in found]
        for run in runs:
            count(run, run.created_at, None)
            if run.status in DECIDED:
                count(run, run.closed_at or query.until, run.status)
        is_last = len(runs) < RUNS_PER_PAGE or runs[-1].created_at < query.since
        oldest = runs[-1].number if runs else cursor.oldest
        following = TrafficCursor(oldest, instant(query.since) if is_last else None)
    else:
        keys = [key for key, _ in store.closed.scan(after=cursor.closed, limit=RUNS_PER_PAGE)]
        older = [key[-8:] for key in keys if last_number(key) < cursor.oldest]
        for run in store.runs.require_many(older):
            count(run, run.closed_at, run.status)
        following = TrafficCursor(cursor.oldest, keys[-1]) if len(keys) == RUNS_PER_PAGE else None
    rows = [(*key, runs) for key, runs in counts.items()]
    return TrafficPage(rows, _unfinished(store) if query.cursor is None else None, following)


def _unfinished(store: Store) -> dict[str, int] | None:
    if attribute_index.indexed_from(store) > FIRST_RUN:
        return None
    return {
        workflow: sum(count for status, count in counts.items() if status not in DECIDED)
        for workflow, counts in run_index.count_by_workflow(store).items()
    }
