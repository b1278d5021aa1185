"""Lists and counts the runs that match a filter, looking at a bounded number for each query."""

import collections
from collections.abc import Iterable, Iterator
from itertools import takewhile
from typing import TypeVar

from perdure.actors.accounts import unlocked_space
from perdure.actors.protocol.errors import NotMigrated
from perdure.actors.protocol.queries import ListRuns, RunCount, RunPage, Tally
from perdure.actors.protocol.views import microseconds, moment
from perdure.storage import attribute_index, run_index, time_index
from perdure.storage.attribute_index import FIRST_RUN, NO_RUN
from perdure.storage.schema.events import RunStatus
from perdure.storage.schema.records import RunRecord, ScheduleRecord
from perdure.storage.store import Counter, Store
from perdure.storage.table import u64

RUNS_PER_PAGE = 256
RUNS_PER_COUNT = 1_024

Owned = TypeVar("Owned", RunRecord, ScheduleRecord)


def list_runs(store: Store, query: ListRuns, limit: int = RUNS_PER_PAGE) -> RunPage:
    """Looks at up to `limit` runs, so a page may be empty without being the last."""
    space = unlocked_space(store, query.account)
    if space is None:
        return RunPage([], None)
    part, is_indexed = _newest_part(store, query)
    numbers = _within_times(store, query, part) if is_indexed else part
    # Any one index lists all the matches. The one that reaches furthest back has the fewest others.
    candidates = min(
        (
            list(takewhile(numbers.__contains__, listed))
            for listed in _indexes(store, query, space, numbers.stop, limit, is_indexed)
        ),
        key=lambda found: (found[-1], 0) if len(found) == limit else (0, len(found)),
    )
    records = store.runs.require_many([u64(number) for number in candidates])
    if not is_indexed:
        records = [attribute_index.complete(store, record) for record in records]
    before = candidates[-1] if len(candidates) == limit else part.start
    matches = visible(store, (record for record in records if _matches(query, record)))
    return RunPage(matches, before if before > query.after + 1 else None)


def count_runs(store: Store, query: ListRuns) -> RunCount:
    """By status and account there are running totals. Other filters are counted page by page."""
    if query != ListRuns(query.status, None, query.account, None):
        page = list_runs(store, query, RUNS_PER_COUNT)
        return RunCount(len(page.records), page.before)

    def total(space: int | None) -> int:
        counts = run_index.count_by_status(store, space)
        return sum(counts.values()) if query.status is None else counts[query.status]

    if query.account is not None:
        space = unlocked_space(store, query.account)
        return RunCount(0 if space is None else total(space), None)
    locked = store.accounts.require_many(list(store.gated.stored_keys()))
    return RunCount(total(None) - sum(total(account.space) for account in locked), None)


def tally_runs(store: Store, query: ListRuns) -> Tally:
    """By account, or by workflow, there are running totals. Other filters go page by page."""
    locked = list(store.gated.stored_keys())
    if query == ListRuns(None, None, query.account, None):
        if query.account is not None:
            space = unlocked_space(store, query.account)
            return Tally({} if space is None else run_index.count_by_status(store, space), None)
        counts = collections.Counter(run_index.count_by_status(store))
        for account in store.accounts.require_many(locked):
            counts.subtract(run_index.count_by_status(store, account.space))
        return Tally(dict(counts), None)
    if query.workflow is not None and query == ListRuns(None, query.workflow, None, None):
        hides_runs = locked or any(store.erased.stored_keys(limit=1))
        if not hides_runs and attribute_index.indexed_from(store) == FIRST_RUN:
            totals = store.workflow_counts.get(query.workflow.encode()) or {}
            return Tally({RunStatus(status): count for status, count in totals.items()}, None)
    page = list_runs(store, query, RUNS_PER_COUNT)
    return Tally(dict(collections.Counter(record.status for record in page.records)), page.before)


def visible(store: Store, records: Iterable[Owned]) -> list[Owned]:
    """Leaves out those whose account is locked or has been purged since."""
    found = list(records)
    names = list({record.account for record in found if record.account is not None})
    accounts = store.accounts.require_many([name.encode() for name in names])
    spaces = {n: a.space for n, a in zip(names, accounts, strict=True) if not a.holders}
    return [r for r in found if r.account is None or spaces.get(r.account) == r.space]


def _newest_part(store: Store, query: ListRuns) -> tuple[range, bool]:
    """The newest numbers left that can be searched in one way, and whether they are indexed."""
    start, stop = query.after + 1, NO_RUN if query.before is None else query.before
    by_time = query.since is not None or query.until is not None
    if not (by_time or query.tags or query.parent or query.retry_of):
        return range(start, stop), True  # as far as this query needs
    indexed_from = attribute_index.indexed_from(store)
    if query.retry_of is not None and indexed_from > FIRST_RUN:
        raise NotMigrated.for_("finding a run's retries")
    stop = min(stop, (store.counters.get(Counter.RUN.value) or 0) + 1)
    if stop <= indexed_from:
        return range(start, stop), False
    sorted_from = time_index.start_of_stretch(store, stop) if by_time else start
    return range(max(start, indexed_from, sorted_from), stop), True


def _within_times(store: Store, query: ListRuns, numbers: range) -> range:
    def first_from(time: int | None, default: int) -> int:
        if time is None:
            return default
        return time_index.first_that(store, numbers, lambda record: _created(record) >= time)

    return range(first_from(query.since, numbers.start), first_from(query.until, numbers.stop))


def _indexes(
    store: Store, query: ListRuns, space: int, before: int, limit: int, is_indexed: bool
) -> list[Iterator[int]]:
    """A scan of each index that bears on the query, newest first."""
    attributes = attribute_index.prefixes(query.tags, query.parent, query.retry_of)
    places = [(store.by_attribute, prefix) for prefix in attributes if is_indexed]
    if query.account is not None:
        places.append((store.by_space, u64(space)))
    if query.workflow is not None:
        places.append((store.by_workflow, run_index.workflow_prefix(query.workflow)))
    scans = [run_index.numbers_under(*place, before=before, limit=limit) for place in places]
    if query.status is not None or not scans:
        statuses = list(RunStatus) if query.status is None else [query.status]
        scans.append(run_index.numbers_with_status(store, statuses, before=before, limit=limit))
    return scans


def _matches(query: ListRuns, record: RunRecord) -> bool:
    return (
        query.status in (None, record.status)
        and query.workflow in (None, record.workflow)
        and query.account in (None, record.account)
        and query.parent in (None, record.parent)
        and query.retry_of in (None, record.retry_of)
        and (not query.tags or query.tags.items() <= (record.tags or {}).items())
        and (query.since is None or _created(record) >= query.since)
        and (query.until is None or _created(record) < query.until)
    )


def _created(record: RunRecord) -> int:
    """Rounded as `RunInfo.created_at` is, so that a run's own time is a bound that finds it."""
    return microseconds(moment(record.created_at))
